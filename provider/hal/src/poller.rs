//! How a queue has the progress thread woken.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use nix::sys::epoll::{Epoll, EpollEvent, EpollFlags};

/// One owner's share of an epoll set. An event's data has the owner in its upper half, and the
/// owner's token in the lower.
#[derive(Debug, Clone)]
pub struct Poller {
    epoll: Arc<Epoll>,
    owner: u32,
}

impl Poller {
    pub fn new(epoll: Arc<Epoll>, owner: u32) -> Self {
        Self { epoll, owner }
    }

    /// The owner and the token of an event.
    pub fn split(event: &EpollEvent) -> (u32, u32) {
        ((event.data() >> 32) as u32, event.data() as u32)
    }

    /// Reports `fd` for as long as it is readable.
    pub fn watch(&self, fd: impl AsFd, token: u32) -> io::Result<()> {
        Ok(self.epoll.add(fd, self.event(EpollFlags::EPOLLIN, token))?)
    }

    /// Reports `fd` once, when it is writable.
    pub fn watch_for_room(&self, fd: impl AsFd, token: u32) {
        let mut event = self.event(EpollFlags::EPOLLOUT | EpollFlags::EPOLLONESHOT, token);
        // If both calls fail, the sender's timer tries again.
        let _ = self.epoll.modify(&fd, &mut event).or_else(|_| self.epoll.add(&fd, event));
    }

    fn event(&self, flags: EpollFlags, token: u32) -> EpollEvent {
        EpollEvent::new(flags, u64::from(self.owner) << 32 | u64::from(token))
    }

    /// Closing `fd` would not do: a forked child may hold it too.
    pub fn unwatch(&self, fd: impl AsFd) {
        let _ = self.epoll.delete(fd);
    }
}
