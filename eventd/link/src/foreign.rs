//! One netdev of another network namespace, seen through rtnetlink sockets that were made there.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{
    AddressFamily, MsgFlags, NetlinkAddr, SockFlag, SockProtocol, SockType, bind, recv, send,
    socket,
};

use crate::netdev::{Netdev, Netdevs};
use crate::rtnetlink::{Query, messages};
use crate::source::{DATAGRAM, GROUPS};

/// Bounds the work that the process which made the sockets can cause in one call.
const MAX_DATAGRAMS: usize = 1024;

/// The sockets for a [`ForeignNetdev`] of the caller's namespace: one for news, one for questions.
pub fn sockets() -> io::Result<[OwnedFd; 2]> {
    let open = |groups| -> io::Result<OwnedFd> {
        let family = AddressFamily::Netlink;
        let protocol = SockProtocol::NetlinkRoute;
        let socket = socket(family, SockType::Raw, SockFlag::SOCK_CLOEXEC, protocol)?;
        bind(socket.as_raw_fd(), &NetlinkAddr::new(0, groups))?;
        Ok(socket)
    };
    Ok([open(GROUPS as u32)?, open(0)?])
}

/// Its file descriptor is readable when the netdev may have changed.
pub struct ForeignNetdev {
    news: OwnedFd,
    questions: OwnedFd,
    ifindex: u32,
}

impl ForeignNetdev {
    pub fn new([news, questions]: [OwnedFd; 2], ifindex: u32) -> Self {
        Self { news, questions, ifindex }
    }

    /// Whether anything has changed in the namespace since the last read.
    pub fn has_news(&self) -> bool {
        poll(&mut [PollFd::new(self.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) != Ok(0)
    }

    /// The netdev as it is now, with its addresses. A change that meets the reading leaves news.
    /// This waits for the RTNL lock.
    pub fn read(&self) -> io::Result<Netdev> {
        discard(&self.news);
        discard(&self.questions);
        let socket = self.questions.as_raw_fd();
        let mut buffer = vec![0; DATAGRAM];
        let mut netdevs = Netdevs::default();
        for query in [Query::Link(self.ifindex), Query::AllAddresses] {
            send(socket, &query.encode(), MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL)?;
            // The kernel makes each part of its answer before the call that reads it returns.
            for _ in 0..MAX_DATAGRAMS {
                let len = match recv(socket, &mut buffer, MsgFlags::MSG_DONTWAIT) {
                    Err(Errno::EAGAIN) => break,
                    result => result?,
                };
                for message in messages(&buffer[..len]) {
                    message.outcome().transpose()?;
                    message.update().and_then(|update| netdevs.apply(update));
                }
            }
        }
        Ok(netdevs.by_index(self.ifindex).cloned().ok_or(Errno::ENODEV)?)
    }
}

impl AsFd for ForeignNetdev {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.news.as_fd()
    }
}

fn discard(socket: &OwnedFd) {
    let take = || recv(socket.as_raw_fd(), &mut [0], MsgFlags::MSG_DONTWAIT);
    (0..MAX_DATAGRAMS).take_while(|_| matches!(take(), Ok(_) | Err(Errno::ENOBUFS))).for_each(drop)
}
