//! Files that the daemon has sent and a client has yet to take.
//!
//! The kernel counts them against the daemon's limit on open files, and past it lets the daemon send
//! none to anybody. So they stay on a user's share, even when their connection has ended.

use std::os::fd::{AsFd, BorrowedFd};
use std::rc::Rc;
use std::time::{Duration, Instant};

use crate::client_fd::ClientFd;
use crate::process::unread_bytes;
use crate::shares::Claim;

const LOOK_INTERVAL: Duration = Duration::from_secs(1);

/// Those in one socket.
#[derive(Default)]
pub struct InFlight(Vec<Rc<Claim>>);

impl InFlight {
    pub fn add(&mut self, claim: Rc<Claim>) {
        self.0.extend(claim.is_counted().then_some(claim));
    }

    /// Forgets them if the socket has been read to its end, and says whether any is left.
    pub fn settle(&mut self, socket: BorrowedFd) -> bool {
        if !self.0.is_empty() && unread_bytes(socket) == 0 {
            self.0.clear();
        }
        !self.0.is_empty()
    }
}

/// Those in the sockets of connections that have ended.
#[derive(Default)]
pub struct Leftovers {
    sockets: Vec<(ClientFd, InFlight)>,
    pub next_look: Option<Instant>,
}

impl Leftovers {
    pub fn keep(&mut self, socket: &ClientFd, mut files: InFlight) {
        if files.settle(socket.as_fd()) {
            self.sockets.extend(socket.try_clone().ok().map(|socket| (socket, files)));
            self.next_look.get_or_insert(Instant::now() + LOOK_INTERVAL);
        }
    }

    pub fn expire(&mut self, now: Instant) {
        if self.next_look.is_some_and(|time| time <= now) {
            self.sockets.retain_mut(|(socket, files)| files.settle(socket.as_fd()));
            self.next_look = (!self.sockets.is_empty()).then_some(now + LOOK_INTERVAL);
        }
    }
}
