//! What a file descriptor from another process is.
//!
//! No question here reaches the file's own file system, which its sender may serve and never answer.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use nix::fcntl::{FcntlArg, OFlag, fcntl, open};
use nix::sys::socket::{AddressFamily, SockaddrLike, SockaddrStorage, getsockname};
use nix::sys::stat::{Mode, fchmod};
use nix::sys::statfs::{TMPFS_MAGIC, fstatfs};

/// Whether it is shared memory on which no access can fault. Huge pages are not: their owner can
/// punch a hole that the kernel has no page to fill.
pub fn is_sealed_memory(fd: BorrowedFd) -> bool {
    fcntl(fd, FcntlArg::F_GET_SEALS).is_ok_and(|seals| seals & libc::F_SEAL_SHRINK != 0)
        && fstatfs(fd).is_ok_and(|system| system.filesystem_type() == TMPFS_MAGIC)
}

pub fn is_unix_socket(fd: BorrowedFd) -> bool {
    getsockname::<SockaddrStorage>(fd.as_raw_fd())
        .is_ok_and(|address| address.family() == Some(AddressFamily::Unix))
}

pub fn is_writable_pipe(fd: BorrowedFd) -> bool {
    fcntl(fd, FcntlArg::F_GETPIPE_SZ).is_ok()
        && fcntl(fd, FcntlArg::F_GETFL).is_ok_and(|it| it & libc::O_ACCMODE != libc::O_RDONLY)
}

/// Lets another user [`reopen_pipe`]. A pipe has no name, so only one who is handed it can.
pub fn allow_reopening(pipe: impl AsFd) -> nix::Result<()> {
    fchmod(pipe, Mode::from_bits_truncate(0o622))
}

/// A non-blocking write end whose flags are the caller's alone. Check [`is_writable_pipe`] first.
pub fn reopen_pipe(pipe: BorrowedFd) -> io::Result<File> {
    let flags = OFlag::O_WRONLY | OFlag::O_NONBLOCK | OFlag::O_CLOEXEC;
    Ok(open(format!("/proc/self/fd/{}", pipe.as_raw_fd()).as_str(), flags, Mode::empty())?.into())
}
