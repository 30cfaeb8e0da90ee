//! Completion channels. libibverbs makes and ends them without asking the provider, so they are
//! reached through the loader's stand-ins for `ioctl` and `close`.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::os::fd::RawFd;
use std::sync::Arc;

use nix::errno::Errno;
use uhca_verbs::ibv_comp_channel;

use super::context::Context;
use crate::client::events::{EventQueue, QueueId};
use crate::process::fork::lock;

thread_local! {
    /// The channel of the CQ that this thread last armed, its context's `cmd_fd`, and the CQ's shards.
    static LAST_ARMED: Cell<Option<(QueueId, RawFd, u32)>> = const { Cell::new(None) };
}

pub fn note_armed(channel: &EventQueue, cmd_fd: RawFd, shards: u32) {
    LAST_ARMED.set(channel.id().ok().map(|id| (id, cmd_fd, shards)));
}

/// Lets a thread that is about to block on the channel behind `fd` do its CQ's work for a moment.
pub fn before_blocking(fd: RawFd, id: QueueId) -> Option<()> {
    let (_, cmd_fd, shards) =
        LAST_ARMED.get().filter(|&(armed, _, shards)| armed == id && shards.is_power_of_two())?;
    let queue = EventQueue::behind(fd).filter(|queue| queue.is_empty())?;
    // SAFETY: the call only reads the flags of a descriptor.
    if unsafe { libc::fcntl(fd, libc::F_GETFL) } & libc::O_NONBLOCK != 0 {
        return None;
    }
    // Another thread may be closing the context, and waits while it is held here.
    let context = Context::with_cmd_fd(cmd_fd).filter(|it| !it.session.is_inherited())?;
    let shard = context.owned().ok()?.adapter.shards.select(shards).next()?;
    shard.spin_for_event(|| !queue.is_empty());
    Some(())
}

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
