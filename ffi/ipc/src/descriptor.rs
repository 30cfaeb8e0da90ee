//! What a file descriptor from another process is.
//!
//! No question here reaches the file's own file system, which its sender may serve and never answer.

use std::os::fd::{AsRawFd, BorrowedFd};

use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::socket::AddressFamily;
use nix::sys::statfs::{TMPFS_MAGIC, fstatfs};

/// Whether it is shared memory on which no access can fault. Huge pages are not: their owner can
/// punch a hole that the kernel has no page to fill.
pub fn is_sealed_memory(fd: BorrowedFd) -> bool {
    fcntl(fd, FcntlArg::F_GET_SEALS).is_ok_and(|seals| seals & libc::F_SEAL_SHRINK != 0)
        && fstatfs(fd).is_ok_and(|system| system.filesystem_type() == TMPFS_MAGIC)
}

/// The family of a socket. Unlike `getsockname`, this takes no lock that the sender could hold.
#[allow(unsafe_code)]
pub fn socket_family(fd: BorrowedFd) -> Option<AddressFamily> {
    let (mut family, mut len) = (0i32, size_of::<i32>() as libc::socklen_t);
    // SAFETY: the kernel writes at most `len` bytes.
    let result = unsafe {
        let family = (&raw mut family).cast();
        libc::getsockopt(fd.as_raw_fd(), libc::SOL_SOCKET, libc::SO_DOMAIN, family, &mut len)
    };
    (result == 0).then(|| AddressFamily::from_i32(family).unwrap_or(AddressFamily::Unspec))
}
