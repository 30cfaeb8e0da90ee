//! Keeps an event thread from blocking for ever on an event that `poll` has announced to it.
//!
//! Destroying an id takes back its unread events. If that comes between another thread's `poll` and
//! its blocking read, and the channel has no other id, nothing ends the read. `rping` has this race
//! since rdma-core 59. So the last id waits for such a thread to read first, which to the program
//! is no different from a slow call.

#![allow(unsafe_code)]

use std::os::fd::RawFd;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use uhca_control::cm::Handle;

use super::{EventChannel, Ids};
use crate::process::fork::lock;

/// This bounds the wait for a thread that lives on but reads no more.
const LONGEST_WAIT: Duration = Duration::from_secs(1);

thread_local! {
    static LIFE: Arc<()> = Arc::default();
}

/// Tells a thread from others, and whether it has ended.
fn this_thread() -> Weak<()> {
    LIFE.try_with(Arc::downgrade).unwrap_or_default()
}

/// Who reads a channel.
pub struct ReaderWatch {
    fd: RawFd,
    /// The thread that opened the channel does not count as an event thread: it may have set up a
    /// synchronous id and handed it on.
    opener: Weak<()>,
    /// The last thread to read. This is `None` once a read has come ahead of its event: that
    /// program does not poll.
    reader: Mutex<Option<Weak<()>>>,
    has_read: Condvar,
}

impl ReaderWatch {
    pub fn new(fd: RawFd) -> Self {
        let reader = Mutex::new(Some(Weak::new()));
        Self { fd, opener: this_thread(), reader, has_read: Condvar::new() }
    }

    pub fn begins_read(&self, is_event_waiting: bool) {
        let mut reader = lock(&self.reader);
        *reader = (reader.is_some() && is_event_waiting).then(this_thread);
    }

    pub fn ends_read(&self) {
        self.has_read.notify_all();
    }

    fn could_block(&self) -> bool {
        let is_event_thread = |reader: &Weak<()>| {
            reader.strong_count() > 0
                && !reader.ptr_eq(&self.opener)
                && !reader.ptr_eq(&this_thread())
        };
        lock(&self.reader).as_ref().is_some_and(is_event_thread)
            // SAFETY: no memory is involved.
            && unsafe { libc::fcntl(self.fd, libc::F_GETFL) } & libc::O_NONBLOCK == 0
    }
}

impl EventChannel {
    /// Locks the ids at a time when `handle` can be destroyed.
    pub(super) fn await_reader(&self, handle: Handle) -> MutexGuard<'_, Ids> {
        let would_strand = |ids: &mut Ids| {
            ids.all.get(&handle).is_some_and(|id| !id.waiting.is_empty())
                && self.watch.could_block()
                && self.own_ids(ids).all(|own| own == handle)
        };
        let ids = lock(&self.owner.ids);
        let waited = self.watch.has_read.wait_timeout_while(ids, LONGEST_WAIT, would_strand);
        waited.unwrap_or_else(PoisonError::into_inner).0
    }
}
