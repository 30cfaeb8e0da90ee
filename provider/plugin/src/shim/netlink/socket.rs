//! The socket that a program gets for RDMA netlink.
//!
//! It is a Unix datagram socket that is connected to itself. A request is answered as it is sent, as
//! the kernel does, and the replies are put into the socket. So waiting, peeking and closing are the
//! real calls, and no thread or second descriptor stands behind it.

#![allow(unsafe_code)]

use std::collections::{BTreeMap, VecDeque};
use std::ffi::c_int;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicU64, Ordering};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::socket::{MsgFlags, UnixAddr, bind, connect, getpeername, getsockname, recv};

use super::message::{self, messages};
use super::{kernel, monitor, nldev};
use crate::client;
use crate::process::boundary::errno_of;
use crate::process::fork::{Global, Identity, identity};
use crate::shim::loader::listing::DeviceDescription;

/// A bit for each descriptor up to the kernel's default `nr_open`, set if it may be such a socket.
/// The library does not see it closed, so the next call on that number clears the bit.
static MARKED: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];
/// An entry is replaced when a later socket gets its number.
static STATES: Global<BTreeMap<RawFd, State>> = Global::new(BTreeMap::new());

#[derive(Default)]
struct State {
    identity: Option<Identity>,
    port: u32,
    /// This counts the joins and leaves of the group of notifications, so it is odd for a member.
    membership: u64,
    /// These replies have found no room in the socket yet.
    unsent: VecDeque<Vec<u8>>,
    has_lost_notifications: bool,
    listed: Vec<DeviceDescription>,
}

#[inline(always)]
fn mark_of(fd: RawFd) -> Option<(&'static AtomicU64, u64)> {
    Some((MARKED.get(fd as usize / 64)?, 1 << (fd % 64)))
}

#[inline(always)]
pub fn may_be_ours(fd: RawFd) -> bool {
    mark_of(fd).map_or(fd >= 0, |(word, bit)| word.load(Ordering::Relaxed) & bit != 0)
}

fn unmark(fd: RawFd) {
    mark_of(fd).map(|(word, bit)| word.fetch_and(!bit, Ordering::Relaxed));
}

/// Gives a socket's own name, without a call of the export.
fn own_name(fd: RawFd) -> Option<UnixAddr> {
    use nix::sys::socket::SockaddrLike;
    // SAFETY: the kernel writes at most `len` bytes, and zeros are a valid address.
    unsafe {
        let mut name: libc::sockaddr_un = std::mem::zeroed();
        let mut len = size_of_val(&name) as libc::socklen_t;
        Errno::result(libc::syscall(libc::SYS_getsockname, fd, &raw mut name, &raw mut len))
            .ok()?;
        UnixAddr::from_raw((&raw const name).cast(), Some(len))
    }
}

/// Puts a datagram into the socket if it has room, without a call of the export.
fn deliver(socket: BorrowedFd, datagram: &[u8]) -> bool {
    let (fd, flags) = (socket.as_raw_fd(), libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL);
    // SAFETY: the buffer has that length, and there is no address.
    unsafe {
        libc::syscall(libc::SYS_sendto, fd, datagram.as_ptr(), datagram.len(), flags, 0usize, 0)
            >= 0
    }
}

#[derive(Clone, Copy)]
pub struct Socket<'a>(BorrowedFd<'a>);

impl Socket<'_> {
    /// `flags` are those that the type of a `socket` call may have.
    pub fn open(flags: c_int) -> Result<RawFd, Errno> {
        let fd = Errno::result(kernel::socket(libc::AF_UNIX, libc::SOCK_DGRAM | flags, 0))?;
        // SAFETY: the descriptor is new.
        let socket = unsafe { OwnedFd::from_raw_fd(fd) };
        unmark(fd);
        bind(fd, &UnixAddr::new_unnamed())?;
        connect(fd, &getsockname::<UnixAddr>(fd)?)?;
        // Until now another process could send to it.
        while recv(fd, &mut [], MsgFlags::MSG_DONTWAIT).is_ok() {}
        let state = State { identity: identity(fd), port: std::process::id(), ..State::default() };
        STATES.with(|all| all.insert(fd, state));
        mark_of(fd).map(|(word, bit)| word.fetch_or(bit, Ordering::Relaxed));
        Ok(socket.into_raw_fd())
    }

    /// For any other descriptor this takes no lock, since the caller may be a signal handler.
    pub fn behind(fd: BorrowedFd<'_>) -> Option<Socket<'_>> {
        let name = own_name(fd.as_raw_fd()).filter(|name| name.as_abstract().is_some());
        let number = fd.as_raw_fd();
        let is_known = || {
            STATES.with(|all| all.get(&number).is_some_and(|it| it.identity == identity(number)))
        };
        if name.is_some() && name == getpeername(number).ok() && is_known() {
            return Some(Socket(fd));
        }
        unmark(number);
        None
    }

    fn with<R>(self, action: impl FnOnce(&mut State) -> R) -> R {
        STATES.with(|all| action(all.entry(self.0.as_raw_fd()).or_default()))
    }

    /// Gives the port id, and the groups as a mask.
    pub fn address(self) -> (u32, u32) {
        self.with(|it| (it.port, if it.membership % 2 == 1 { monitor::GROUP_BIT } else { 0 }))
    }

    pub fn bind(self, port: u32, groups: u32) -> Result<(), Errno> {
        if port != 0 {
            self.with(|state| state.port = port);
        }
        self.set_member(groups != 0)
    }

    /// Joins or leaves the group of notifications.
    pub fn set_member(self, is_member: bool) -> Result<(), Errno> {
        let (membership, known) = self.with(|state| (state.membership, state.identity));
        if is_member == (membership % 2 == 1) {
            return Ok(());
        }
        let fd = self.0.as_raw_fd();
        let own = self.0.try_clone_to_owned().map_err(|error| errno_of(&error))?;
        self.with(|state| state.membership = membership + 1);
        let pass_on = move |news: Vec<Vec<u8>>| {
            STATES.with(|all| {
                let state = all.get_mut(&fd).filter(|it| it.membership == membership + 1);
                let Some(state) = state.filter(|_| identity(fd) == known) else { return false };
                for notification in news {
                    state.has_lost_notifications |= !deliver(own.as_fd(), &notification);
                }
                true
            })
        };
        if is_member && let Err(error) = monitor::start(pass_on) {
            self.with(|state| state.membership = membership);
            return Err(client::report(error));
        }
        Ok(())
    }

    /// Puts a socket of the kernel under this number. The groups of iwpmd and ibacm are for the
    /// kernel's requests to them, which concern no device of uhca.
    pub fn hand_to_kernel(self) -> Result<(), Errno> {
        let is_blocking = fcntl(self.0, FcntlArg::F_GETFL)? & OFlag::O_NONBLOCK.bits() == 0;
        let real =
            kernel::open(libc::SOCK_CLOEXEC | if is_blocking { 0 } else { libc::SOCK_NONBLOCK })?;
        let flags = if fcntl(self.0, FcntlArg::F_GETFD)? == 0 { 0 } else { libc::O_CLOEXEC };
        // SAFETY: both are open, and the number stays the program's.
        Errno::result(unsafe { libc::dup3(real.as_raw_fd(), self.0.as_raw_fd(), flags) }).map(drop)
    }

    pub fn send(self, datagram: &[u8]) {
        let mut listed = self.with(|state| std::mem::take(&mut state.listed));
        let answers = messages(datagram).flat_map(|request| nldev::answer(request, &mut listed));
        let mut replies: Vec<_> = answers.collect();
        self.with(|state| {
            replies.iter_mut().for_each(|reply| message::set_port(reply, state.port));
            state.unsent.extend(replies);
            state.listed = listed;
        });
        self.refill();
    }

    /// Fails once after notifications have found the socket full.
    pub fn check_overrun(self) -> Result<(), Errno> {
        let has_lost = self.with(|state| std::mem::take(&mut state.has_lost_notifications));
        if has_lost { Err(Errno::ENOBUFS) } else { Ok(()) }
    }

    /// Moves replies into the socket while it has room.
    pub fn refill(self) {
        self.with(|state| {
            while state.unsent.front().is_some_and(|reply| deliver(self.0, reply)) {
                state.unsent.pop_front();
            }
        });
    }
}
