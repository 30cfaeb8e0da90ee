//! Contexts of adopted kernel devices; docs/internals/loading.md has the outline.
//!
//! The device keeps its own provider, so all is done where libibverbs meets the kernel. The
//! kernel's `async_fd` is swapped for an [`EventQueue`]: the daemon writes port events into it, and
//! a [`relay`] adds the kernel's other events.

pub mod commands;
mod monitor;
mod objects;
mod relay;

use std::collections::BTreeMap;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;

use uhca_ipc::client::Error;

use self::monitor::PortMonitor;
pub use self::monitor::is_daemon_there;
use self::relay::{Relay, Running};
use crate::client::events::EventQueue;
use crate::process::fork::Global;

/// The contexts by their `cmd_fd`.
static CONTEXTS: Global<BTreeMap<RawFd, Running>> = Global::new(BTreeMap::new());

/// Takes over the event file that the kernel has just made for a context, if its device is adopted.
fn take_over(cmd_fd: BorrowedFd, async_fd: BorrowedFd) -> Result<(), Error> {
    let device = monitor::KernelDevice::behind(cmd_fd)?;
    let (queue, end) = EventQueue::for_context()?;
    let (monitor, subscription) = PortMonitor::open(device, queue.writer()?.as_fd())?;
    let running = Relay::start(async_fd, (monitor, subscription), queue, end)?;
    let replaced = CONTEXTS.with(|contexts| contexts.insert(cmd_fd.as_raw_fd(), running));
    drop(replaced);
    Ok(())
}

fn relay_of(cmd_fd: RawFd) -> Option<Arc<Relay>> {
    CONTEXTS.with(|contexts| contexts.get(&cmd_fd).map(Running::relay))
}

/// Ends the context behind `fd`, if there is one, since `fd` is about to be closed.
pub fn close(fd: RawFd) {
    let running = CONTEXTS.with(|contexts| contexts.remove(&fd));
    drop(running);
}

/// The kernel counts an event as reported once the relay has read it, so the destruction of an
/// object waits for the acknowledgement of events that the program has never seen. This drops and
/// acknowledges those of the object that `condition` belongs to, and says whether there were any.
///
/// # Safety
/// The caller must hold the mutex that goes with `condition`.
#[allow(unsafe_code)]
pub unsafe fn acknowledge_unread(condition: *mut libc::pthread_cond_t) -> bool {
    let relays: Vec<_> = CONTEXTS.with(|contexts| contexts.values().map(Running::relay).collect());
    let is_its =
        |event: &_| objects::EventCounter::of(event).is_some_and(|it| it.condition == condition);
    let unread: Vec<_> = relays.iter().flat_map(|relay| relay.discard(is_its)).collect();
    for object in unread.iter().filter_map(objects::EventCounter::of) {
        // SAFETY: the object is the live one that is being destroyed, and its mutex is held.
        unsafe { object.completed.write(object.completed.read().wrapping_add(1)) };
    }
    !unread.is_empty()
}
