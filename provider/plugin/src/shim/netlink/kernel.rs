//! The kernel's own RDMA netlink.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::io::IoSlice;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, NetlinkAddr, bind, recv, sendmsg};

use super::message::{Message, messages};
use crate::process::next::Next;

pub static SOCKET: Next = Next::new("socket\0");

/// The kernel makes no datagram of a dump larger than this.
const DATAGRAM: usize = 32 << 10;

/// libc's `socket`.
pub fn socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int {
    type Real = extern "C" fn(c_int, c_int, c_int) -> c_int;
    // SAFETY: the address is null, or that of `socket`.
    match unsafe { std::mem::transmute::<*mut c_void, Option<Real>>(SOCKET.get()) } {
        Some(real) => real(domain, kind, protocol),
        None => {
            Errno::ENOSYS.set();
            -1
        }
    }
}

pub fn open(flags: c_int) -> Result<OwnedFd, Errno> {
    let fd = Errno::result(socket(libc::AF_NETLINK, libc::SOCK_RAW | flags, libc::NETLINK_RDMA))?;
    // SAFETY: the descriptor is new.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

/// The kernel's replies to a request, or `None` if it has no RDMA netlink for this process.
pub fn ask(request: Message) -> Result<Option<Vec<Vec<u8>>>, Errno> {
    let socket = match open(libc::SOCK_CLOEXEC) {
        Ok(socket) => socket,
        Err(errno @ (Errno::EMFILE | Errno::ENFILE | Errno::ENOMEM)) => return Err(errno),
        Err(_) => return Ok(None),
    };
    // Port 0 is the kernel's, and binding to it picks a free one.
    let kernel = NetlinkAddr::new(0, 0);
    bind(socket.as_raw_fd(), &kernel)?;
    sendmsg(socket.as_raw_fd(), &[IoSlice::new(request.0)], &[], MsgFlags::empty(), Some(&kernel))?;
    // The kernel answers within the send, and goes on with a dump within each receive.
    take_waiting(&socket).map(Some)
}

/// The messages that wait in a socket.
pub fn take_waiting(socket: &OwnedFd) -> Result<Vec<Vec<u8>>, Errno> {
    let mut buffer = vec![0; DATAGRAM];
    let mut found = Vec::new();
    loop {
        match recv(socket.as_raw_fd(), &mut buffer, MsgFlags::MSG_DONTWAIT) {
            Ok(len) => found.extend(messages(&buffer[..len]).map(|message| message.0.to_vec())),
            Err(Errno::EAGAIN) => return Ok(found),
            Err(errno) => return Err(errno),
        }
    }
}
