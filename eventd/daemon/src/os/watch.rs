//! What the event loop waits for.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, AsRawFd};
use std::rc::Rc;

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use uhca_control::message::ContextId;
use uhca_control::umad::FileId;
use uhca_pages::device::DeviceId;

use crate::peer::ConnectionId;

/// What it means when a file descriptor is ready.
#[derive(Debug, Clone, Copy)]
pub enum Wake {
    Signal,
    Netlink,
    BarrierPassed,
    Uevent,
    /// A worker thread has finished a job.
    Worker,
    /// The thread of a driver's device has something to report.
    Driver,
    StandbyEnded,
    /// An IP interface over an HCA may have changed.
    Interface,
    Listener,
    /// The daemon's own socket on RoCE's UDP port has packets.
    Qp1 {
        ifindex: u32,
        ipv6: bool,
    },
    Request(ConnectionId),
    ClientDied(ConnectionId),
    LeaseEnded(ConnectionId),
    RoomForNotices(ConnectionId),
    RoomForEvents(DeviceId, ConnectionId, ContextId),
    Mads(FileId),
    RoomForMads(FileId),
}

/// Registers file descriptors. Tokens are never reused, so a late event finds nothing.
#[derive(Clone)]
pub struct Watcher(Rc<RefCell<Table>>);

struct Table {
    registry: Registry,
    wakes: HashMap<Token, Wake>,
    next: usize,
}

impl Watcher {
    pub fn new(registry: Registry) -> Self {
        Self(Rc::new(RefCell::new(Table { registry, wakes: HashMap::new(), next: 0 })))
    }

    /// No loop polls this watcher.
    #[cfg(test)]
    pub fn unpolled() -> Self {
        Self::new(mio::Poll::new().unwrap().registry().try_clone().unwrap())
    }

    pub fn watch<T: AsFd>(&self, inner: T, wake: Wake) -> io::Result<Watched<T>> {
        let interest = match wake {
            Wake::RoomForNotices(..) | Wake::RoomForEvents(..) | Wake::RoomForMads(_) => {
                Interest::WRITABLE
            }
            _ => Interest::READABLE,
        };
        let mut table = self.0.borrow_mut();
        let token = Token(table.next);
        table.next += 1;
        table.registry.register(&mut SourceFd(&inner.as_fd().as_raw_fd()), token, interest)?;
        table.wakes.insert(token, wake);
        Ok(Watched { inner, token, interest, watcher: self.clone() })
    }

    pub fn meaning(&self, token: Token) -> Option<Wake> {
        self.0.borrow().wakes.get(&token).copied()
    }
}

/// A file descriptor that the loop waits for until it is dropped. Closing it would not be enough,
/// since epoll keeps a file for as long as any process has it open.
pub struct Watched<T: AsFd> {
    inner: T,
    token: Token,
    interest: Interest,
    watcher: Watcher,
}

impl<T: AsFd> Watched<T> {
    /// Wakes the loop again if the file is still ready, for a handler that leaves work undone.
    pub fn rearm(&self) -> io::Result<()> {
        let table = self.watcher.0.borrow();
        let fd = self.inner.as_fd().as_raw_fd();
        table.registry.reregister(&mut SourceFd(&fd), self.token, self.interest)
    }

    /// A socket that is watched for room wakes the loop whenever its peer reads, so this pauses that.
    pub fn watch_for_room(&mut self, is_wanted: bool) -> io::Result<()> {
        // mio has no empty interest, and such a socket has no urgent data.
        let interest = if is_wanted { Interest::WRITABLE } else { Interest::PRIORITY };
        if std::mem::replace(&mut self.interest, interest) == interest {
            Ok(())
        } else {
            self.rearm()
        }
    }
}

impl<T: AsFd> Drop for Watched<T> {
    fn drop(&mut self) {
        let mut table = self.watcher.0.borrow_mut();
        let _ = table.registry.deregister(&mut SourceFd(&self.inner.as_fd().as_raw_fd()));
        table.wakes.remove(&self.token);
    }
}

impl<T: AsFd> Deref for Watched<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.inner
    }
}

impl<T: AsFd> DerefMut for Watched<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.inner
    }
}
