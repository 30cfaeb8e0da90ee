//! The daemon's end of a context's `async_fd`.

use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::rc::Rc;

use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, send};

use super::subscribers::EventSink;
use crate::os::client_fd::ClientFd;
use crate::os::process;
use crate::os::watch::{Wake, Watched, Watcher};

/// The kernel charges a socket less than this for one record.
const RECORD_CHARGE: usize = 1500;

/// This is no pipe, because the reader of a pipe can hold its lock for as long as it likes.
pub struct EventSocket {
    socket: Rc<ClientFd>,
    watcher: Watcher,
    wake: Wake,
    /// The loop waits for room only while the socket is full,
    /// or each read of the program would wake the daemon.
    room: Option<Watched<Rc<ClientFd>>>,
}

impl EventSocket {
    pub fn new(socket: ClientFd, watcher: &Watcher, wake: Wake) -> Self {
        Self { socket: Rc::new(socket), watcher: watcher.clone(), wake, room: None }
    }
}

impl Write for EventSocket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
        let sent = send(self.socket.as_fd().as_raw_fd(), bytes, flags);
        if sent != Err(Errno::EAGAIN) {
            self.room = None;
        } else if self.room.is_none() {
            self.room = Some(self.watcher.watch(self.socket.clone(), self.wake)?);
        }
        Ok(sent?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl EventSink for EventSocket {
    fn has_at_most(&self, records: usize) -> bool {
        process::unread_bytes(self.socket.as_fd()) <= records * RECORD_CHARGE
    }
}
