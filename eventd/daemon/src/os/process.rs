//! The process at the other end of a socket.

use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};

use nix::errno::Errno;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use nix::sys::socket::{getsockopt, sockopt};
use nix::unistd::Gid;

/// A file descriptor that becomes readable when the process that connected has ended, if the
/// kernel offers one.
pub fn peer_pidfd(socket: &impl AsFd) -> Option<OwnedFd> {
    // SO_PEERPIDFD (Linux 6.5) cannot name the wrong process, and crosses PID namespaces.
    getsockopt(socket, sockopt::PeerPidfd).ok().or_else(|| {
        let pid = getsockopt(socket, sockopt::PeerCredentials).ok()?.pid();
        pidfd_open(pid)
    })
}

/// Whether there is surely no such process, or only its zombie.
pub fn has_ended(pid: libc::pid_t) -> bool {
    use nix::poll::{PollFd, PollFlags, poll};
    let is_zombie =
        |fd: OwnedFd| poll(&mut [PollFd::new(fd.as_fd(), PollFlags::POLLIN)], 0u8) == Ok(1);
    let is_gone =
        || nix::sys::signal::kill(nix::unistd::Pid::from_raw(pid), None) == Err(Errno::ESRCH);
    pid > 0 && pidfd_open(pid).map_or_else(is_gone, is_zombie)
}

#[allow(unsafe_code)]
fn pidfd_open(pid: libc::pid_t) -> Option<OwnedFd> {
    // SAFETY: the call takes two integers and touches no memory.
    let fd = unsafe { libc::syscall(libc::SYS_pidfd_open, pid, 0) };
    // SAFETY: the kernel has just opened it, and nothing else knows it.
    (fd >= 0).then(|| unsafe { OwnedFd::from_raw_fd(fd as RawFd) })
}

/// The supplementary groups of the process when it connected; none if the kernel does not tell.
#[allow(unsafe_code)]
pub fn peer_groups(socket: &impl AsFd) -> Vec<Gid> {
    let fd = socket.as_fd().as_raw_fd();
    let mut groups: Vec<libc::gid_t> = Vec::new();
    loop {
        let mut bytes = size_of_val(&groups[..]) as libc::socklen_t;
        let room = groups.as_mut_ptr().cast();
        // SAFETY: the kernel writes at most `bytes` bytes, which `groups` has.
        let result = Errno::result(unsafe {
            libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERGROUPS, room, &raw mut bytes)
        });
        let count = bytes as usize / size_of::<libc::gid_t>();
        match result {
            Ok(_) => return groups.into_iter().take(count).map(Gid::from_raw).collect(),
            Err(Errno::ERANGE) if count > groups.len() => groups.resize(count, 0),
            Err(_) => return Vec::new(),
        }
    }
}

/// Makes a signal end a wait in the kernel, and do nothing else.
#[allow(unsafe_code)]
pub fn let_interrupt(signal: Signal) -> nix::Result<()> {
    extern "C" fn nothing(_: libc::c_int) {}
    let action = SigAction::new(SigHandler::Handler(nothing), SaFlags::SA_RESTART, SigSet::empty());
    // SAFETY: the handler does nothing.
    unsafe { sigaction(signal, &action) }.map(drop)
}

/// glibc keeps freed memory below the top of its heap until it is asked.
#[allow(unsafe_code)]
pub fn return_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call touches only memory that is free.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// What the messages that the peer of a Unix socket has yet to read take in the kernel.
#[allow(unsafe_code)]
pub fn unread_bytes(socket: std::os::fd::BorrowedFd) -> usize {
    nix::ioctl_read_bad!(siocoutq, nix::libc::TIOCOUTQ, nix::libc::c_int);
    let mut bytes = 0;
    // SAFETY: the kernel writes one int.
    let _ = unsafe { siocoutq(socket.as_raw_fd(), &raw mut bytes) };
    // A message that is being freed counts as one byte while the sender is woken.
    if bytes > 1 { bytes as usize } else { 0 }
}

/// Gives the name of a process's command, which is empty if the daemon cannot see it.
pub fn comm(pid: u32) -> Vec<u8> {
    let mut name = std::fs::read(format!("/proc/{pid}/comm")).unwrap_or_default();
    name.pop_if(|last| *last == b'\n');
    name
}
