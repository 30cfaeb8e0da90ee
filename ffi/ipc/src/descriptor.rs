//! What a file descriptor from another process is.
//!
//! No question here reaches the file's own file system, which its sender may serve and never answer.

use std::os::fd::{AsRawFd, BorrowedFd};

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
