//! Files that the daemon has sent and a client has yet to take.
//!
//! The kernel counts them against the daemon's limit on open files, and past it lets the daemon send
//! none to anybody. So they stay on a user's share, even when their connection has ended.

use std::os::fd::{AsFd, BorrowedFd};
use std::rc::Rc;
use std::time::{Duration, Instant};

use crate::os::client_fd::ClientFd;
use crate::os::process::unread_bytes;
use crate::quota::Claim;

const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// The claims for the files that lie in one socket.
#[derive(Default)]
pub struct InFlight(Vec<Rc<Claim>>);

impl InFlight {
    pub fn add(&mut self, claim: Rc<Claim>) {
        self.0.extend(claim.is_counted().then_some(claim));
    }

    /// Drops the claims if the socket has been read to its end, and says whether any is left.
    pub fn any_unread(&mut self, socket: BorrowedFd) -> bool {
        if !self.0.is_empty() && unread_bytes(socket) == 0 {
            self.0.clear();
        }
        !self.0.is_empty()
    }
}

/// The sockets of connections that have ended, while files lie in them.
#[derive(Default)]
pub struct ClosedSockets {
    sockets: Vec<(ClientFd, InFlight)>,
    pub next_check: Option<Instant>,
}

impl ClosedSockets {
    pub fn keep(&mut self, socket: &ClientFd, mut files: InFlight) {
        if files.any_unread(socket.as_fd()) {
            self.sockets.extend(socket.try_clone().ok().map(|socket| (socket, files)));
            self.next_check.get_or_insert(Instant::now() + CHECK_INTERVAL);
        }
    }

    pub fn expire(&mut self, now: Instant) {
        if self.next_check.is_some_and(|time| time <= now) {
            self.sockets.retain_mut(|(socket, files)| files.any_unread(socket.as_fd()));
            self.next_check = (!self.sockets.is_empty()).then_some(now + CHECK_INTERVAL);
        }
    }
}
