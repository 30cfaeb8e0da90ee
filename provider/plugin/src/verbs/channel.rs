//! Completion channels. libibverbs makes and ends them without asking the provider, so they are
//! reached through the loader's stand-ins for `ioctl` and `close`.

#![allow(unsafe_code)]

use std::os::fd::RawFd;
use std::sync::Arc;

use nix::errno::Errno;
use uhca_verbs::ibv_comp_channel;

use super::context::Context;
use crate::client::events::EventQueue;
use crate::process::fork::lock;

/// Makes a channel, and returns the file descriptor for the program.
pub fn create(context: &Context) -> Result<RawFd, Errno> {
    // The thread for notices, which starts with the data path, wakes the channel's readers if the device is deleted.
    let owned = context.data_path()?;
    let (queue, end) = EventQueue::new()?;
    let mut channels = lock(&owned.channels);
    channels.retain(|channel| channel.strong_count() > 0);
    channels.push(Arc::downgrade(&queue));
    Ok(queue.publish(end))
}

/// The queue behind a channel. There is none for null, or for another provider's channel.
///
/// # Safety
/// `channel` must be null or a live channel.
pub unsafe fn queue(channel: *mut ibv_comp_channel) -> Option<Arc<EventQueue>> {
    // SAFETY: the caller promises that a channel that is not null is live. The field never changes.
    (!channel.is_null()).then(|| unsafe { (*channel).fd }).and_then(EventQueue::behind)
}
