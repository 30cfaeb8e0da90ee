//! What a file descriptor from another process is, and a socket that is surely the kernel's.
//!
//! No question here reaches the file's own file system, which its sender may serve and never answer.

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use nix::sys::socket::AddressFamily;

/// The family of a socket. Unlike `getsockname`, this takes no lock that the sender could hold.
#[allow(unsafe_code)]
pub fn socket_family(fd: BorrowedFd) -> Option<AddressFamily> {
    let mut family = 0i32;
    let mut len = size_of::<i32>() as libc::socklen_t;
    // SAFETY: the kernel writes at most `len` bytes.
    let result = unsafe {
        let family = (&raw mut family).cast();
        libc::getsockopt(fd.as_raw_fd(), libc::SOL_SOCKET, libc::SO_DOMAIN, family, &mut len)
    };
    (result == 0).then(|| AddressFamily::from_i32(family).unwrap_or(AddressFamily::Unspec))
}

/// Opens a netlink socket without libc, whose `socket` shows uhca's devices too under `uhca run`.
#[allow(unsafe_code)]
pub fn kernel_netlink(protocol: libc::c_int) -> std::io::Result<OwnedFd> {
    let kind = libc::SOCK_RAW | libc::SOCK_CLOEXEC;
    // SAFETY: the call takes only numbers, and a descriptor that it returns is new.
    unsafe {
        let fd = libc::syscall(libc::SYS_socket, libc::AF_NETLINK, kind, protocol);
        Ok(OwnedFd::from_raw_fd(nix::errno::Errno::result(fd)? as libc::c_int))
    }
}
