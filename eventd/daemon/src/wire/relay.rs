//! Passes RoCE packets on to a user who may not have a socket of the UDP port.
//!
//! Whoever has one of those can connect it, or take the steering program away, and so get the
//! packets of other users. Each relay is a thread, so that a full or slow one holds up nobody else.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{
    AddressFamily, MsgFlags, Shutdown, SockFlag, SockType, sendmsg, shutdown, socketpair,
};
use uhca_ipc::udp::{self, MAX_DATAGRAM, RecvMeta};
use zerocopy::{FromZeros, IntoBytes};

use crate::quota::Claim;

/// Every socket of the UDP port asks for this size, which the system's limit usually cuts down.
pub const RECEIVE_BUFFER: i32 = 4 << 20;

/// The thread ends when this is dropped, or when the client closes its socket.
pub struct Relay {
    socket: Arc<OwnedFd>,
    thread: Option<JoinHandle<nix::Result<()>>>,
    _claims: [Claim; 2],
}

impl Relay {
    /// Returns the relay and the socket from which the client reads.
    pub fn start(udp: OwnedFd, ipv6: bool, _claims: [Claim; 2]) -> io::Result<(Self, OwnedFd)> {
        udp::ask_for_headers(&udp, ipv6, true)?;
        let flags = SockFlag::SOCK_CLOEXEC;
        let (near, far) = socketpair(AddressFamily::Unix, SockType::SeqPacket, None, flags)?;
        // The client can then put nothing into it whose close would wait.
        shutdown(near.as_raw_fd(), Shutdown::Read)?;
        // The client sizes its window by this, which is the UDP socket's.
        udp::set(&far, libc::SOL_SOCKET, libc::SO_RCVBUF, RECEIVE_BUFFER)?;
        let socket = Arc::new(near);
        let own = socket.clone();
        let thread =
            thread::Builder::new().name("relay".into()).spawn(move || pass_on(&udp, &own))?;
        Ok((Self { socket, thread: Some(thread), _claims }, far))
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        let _ = shutdown(self.socket.as_raw_fd(), Shutdown::Both);
        // A thread that lived on would keep the UDP port open, and take the next user's packets.
        // The shutdown has ended its `poll` and its `sendmsg`, so no client can prolong this wait.
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

fn pass_on(udp: &OwnedFd, client: &OwnedFd) -> nix::Result<()> {
    let mut meta = RecvMeta::new_zeroed();
    let mut bytes = vec![0; MAX_DATAGRAM];
    loop {
        let mut fds = [
            PollFd::new(udp.as_fd(), PollFlags::POLLIN),
            PollFd::new(client.as_fd(), PollFlags::empty()),
        ];
        let _ = poll(&mut fds, PollTimeout::NONE);
        if fds[1].any() != Some(false) {
            return Ok(());
        }
        while let Ok(len) = meta.receive(udp, &mut bytes) {
            let parts = [meta.as_bytes(), &bytes[..len]].map(IoSlice::new);
            match sendmsg::<()>(client.as_raw_fd(), &parts, &[], MsgFlags::MSG_NOSIGNAL, None) {
                // The packet is lost, as it would be in a full socket.
                Err(Errno::ENOBUFS | Errno::ENOMEM) => {}
                sent => drop(sent?),
            }
        }
    }
}
