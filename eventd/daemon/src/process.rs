//! The process at the other end of a socket.

use std::os::fd::{AsFd, FromRawFd, OwnedFd, RawFd};

use nix::sys::socket::{getsockopt, sockopt};

/// A file descriptor that becomes readable when the process that connected has ended, if the
/// kernel offers one.
pub fn peer_pidfd(socket: &impl AsFd) -> Option<OwnedFd> {
    // SO_PEERPIDFD (Linux 6.5) cannot name the wrong process, and crosses PID namespaces.
    getsockopt(socket, sockopt::PeerPidfd).ok().or_else(|| {
        let pid = getsockopt(socket, sockopt::PeerCredentials).ok()?.pid();
        pidfd_open(pid)
    })
}

#[allow(unsafe_code)]
fn pidfd_open(pid: libc::pid_t) -> Option<OwnedFd> {
    // SAFETY: the call takes two integers and touches no memory.
    let fd = unsafe { libc::syscall(libc::SYS_pidfd_open, pid, 0) };
    // SAFETY: the kernel has just opened it, and nothing else knows it.
    (fd >= 0).then(|| unsafe { OwnedFd::from_raw_fd(fd as RawFd) })
}

/// How much a client has yet to read from its pipe.
#[allow(unsafe_code)]
pub fn unread_bytes(pipe: std::os::fd::BorrowedFd) -> usize {
    nix::ioctl_read_bad!(fionread, nix::libc::FIONREAD, nix::libc::c_int);
    let mut bytes = 0;
    // SAFETY: the kernel writes one int.
    let _ = unsafe { fionread(std::os::fd::AsRawFd::as_raw_fd(&pipe), &raw mut bytes) };
    bytes as usize
}
