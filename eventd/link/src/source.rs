//! Follows the network interfaces through rtnetlink.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use netlink_sys::protocols::NETLINK_ROUTE;
use netlink_sys::{Socket, SocketAddr};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::netdev::{Change, Netdevs, Update};
use crate::rtnetlink::{Query, messages};

pub(crate) const GROUPS: i32 =
    libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR;
/// This has room for a burst of some thousand changes, where the system's limit allows it.
const SOCKET_BUFFER: i32 = 4 << 20;
pub(crate) const DATAGRAM: usize = 64 << 10;
/// How often a dump is taken again because something changed meanwhile.
const DUMP_ATTEMPTS: usize = 4;

/// The interfaces of the namespace that it was opened in. Call [`Self::drain`] when it is readable.
pub struct Source {
    socket: Arc<Socket>,
    /// The socket's address.
    port: u32,
    buffer: Vec<u8>,
    netdevs: Netdevs,
    /// Notifications were lost, so only a dump can tell the truth.
    stale: bool,
    /// Whether a dump is being taken. Notifications stay in the socket meanwhile.
    is_dumping: bool,
    /// The dumps that something has spoiled since the last good one.
    attempts: usize,
}

impl Source {
    /// This waits for the RTNL lock, which no other method does.
    pub fn open() -> io::Result<Self> {
        // Subscribed before the first dump, so that no change falls between the two.
        let mut socket = Socket::new(NETLINK_ROUTE)?;
        socket.set_rx_buf_sz(SOCKET_BUFFER)?;
        socket.bind(&SocketAddr::new(0, GROUPS as u32))?;
        socket.set_non_blocking(true)?;
        let mut address = SocketAddr::new(0, 0);
        socket.get_address(&mut address)?;
        let port = address.port_number();
        let buffer = Vec::with_capacity(DATAGRAM);
        let mut source = Self {
            socket: Arc::new(socket),
            port,
            buffer,
            netdevs: Netdevs::default(),
            stale: true,
            is_dumping: false,
            attempts: 0,
        };
        while source.begin_dump() {
            source.end_dump(Dump::take(), &mut |_| {})?;
        }
        Ok(source)
    }

    pub fn netdevs(&self) -> &Netdevs {
        &self.netdevs
    }

    /// Reports every change that the kernel has announced, in order. After an error, call it again
    /// without waiting for the socket.
    pub fn drain(&mut self, report: &mut impl FnMut(Change)) -> io::Result<()> {
        if self.is_dumping { Ok(()) } else { self.read_notifications(report) }
    }

    /// Whether notifications have been lost, and no dump has made up for them yet.
    pub fn is_stale(&self) -> bool {
        self.stale
    }

    /// Whether the caller must take a [`Dump`] now, and give it to [`Self::end_dump`].
    pub fn begin_dump(&mut self) -> bool {
        self.is_dumping = self.stale;
        self.stale
    }

    pub fn end_dump(
        &mut self,
        dump: io::Result<Dump>,
        report: &mut impl FnMut(Change),
    ) -> io::Result<()> {
        self.is_dumping = false;
        self.attempts += 1;
        let Dump { netdevs, is_whole } = dump?;
        let last = self.attempts >= DUMP_ATTEMPTS;
        // A notification that waits now may be older than the dump, and would undo it briefly.
        if is_whole && (last || !self.has_notifications()) {
            self.netdevs.replace(netdevs, report);
            self.stale = false;
            self.attempts = 0;
        } else if last {
            return Err(io::Error::other("the interfaces change too fast to be listed"));
        }
        self.read_notifications(report)
    }

    pub fn querier(&self) -> LinkQuerier {
        LinkQuerier(self.socket.clone())
    }

    fn has_notifications(&self) -> bool {
        // The error of an overrun is given only once, and a read with MSG_PEEK would take it.
        poll(&mut [PollFd::new(self.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) != Ok(0)
    }

    fn read_notifications(&mut self, report: &mut impl FnMut(Change)) -> io::Result<()> {
        loop {
            match receive(&self.socket, &mut self.buffer) {
                Ok(()) => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(()),
                // What is queued is older than what was lost, so it still applies.
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => self.stale = true,
                Err(error) => return Err(error),
            }
            for message in messages(&self.buffer) {
                let update = match message.update() {
                    Some(Update::Link(link)) if message.is_for(self.port) => Update::Answer(link),
                    Some(update) => update,
                    None => continue,
                };
                self.netdevs.apply(update).map(&mut *report);
            }
        }
    }
}

/// Puts questions on a source's socket, from any thread. Each waits for the RTNL lock.
pub struct LinkQuerier(Arc<Socket>);

impl LinkQuerier {
    /// Asks for the state of one link, which the next [`Source::drain`] reports. That includes a
    /// change of carrier, which the kernel may otherwise keep to itself for a second.
    pub fn ask(&self, ifindex: u32) -> io::Result<()> {
        self.0.send(&Query::Link(ifindex).encode(), 0).map(drop)
    }
}

impl AsFd for Source {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// Reads the kernel's next datagram. One that does not fit counts as an overrun.
pub(crate) fn receive(socket: &Socket, buffer: &mut Vec<u8>) -> io::Result<()> {
    loop {
        buffer.clear();
        match socket.recv_from(buffer, libc::MSG_TRUNC) {
            Ok((_, sender)) if sender.port_number() != 0 => {}
            Ok((len, _)) if len > buffer.len() => {
                buffer.clear();
                buffer.reserve(len);
                return Err(io::Error::from_raw_os_error(libc::ENOBUFS));
            }
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            result => return result.map(drop),
        }
    }
}

/// All interfaces, as the kernel has listed them.
pub struct Dump {
    netdevs: Netdevs,
    /// This is false if a change may have made the kernel skip one.
    is_whole: bool,
}

impl Dump {
    /// This waits for the RTNL lock.
    pub fn take() -> io::Result<Self> {
        let socket = Socket::new(NETLINK_ROUTE)?;
        let mut buffer = Vec::with_capacity(DATAGRAM);
        let mut netdevs = Netdevs::default();
        let mut is_whole = true;
        for query in [Query::AllLinks, Query::AllAddresses] {
            socket.send(&query.encode(), 0)?;
            'answer: loop {
                receive(&socket, &mut buffer)?;
                for message in messages(&buffer) {
                    is_whole &= !message.is_interrupted();
                    if let Some(outcome) = message.outcome() {
                        break 'answer outcome?;
                    }
                    message.update().and_then(|update| netdevs.apply(update));
                }
            }
        }
        Ok(Self { netdevs, is_whole })
    }
}
