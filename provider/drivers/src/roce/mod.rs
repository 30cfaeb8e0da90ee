//! The queue for all peers that are not on this daemon: RoCE v2 through UDP sockets.
//!
//! It sends through sockets of its own, and receives through sockets that the daemon has bound to
//! RoCE's port and steers this endpoint's QP numbers to. For a user whom it does not trust with such
//! a socket, the daemon relays what arrives there.

mod receive;
mod send;
mod sys;

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Instant;

use nix::sys::socket::{getsockopt, sockopt};
use slab::Slab;
use uhca_ipc::udp;
use uhca_wire::Header;
use uhca_wire::roce::Verifier;

use self::send::{MAX_SEGMENTS, Sender};
use self::sys::Inbox;
use uhca_hal::{Arrival, Memory, Poller, Port, Queue, Route, RouteLimits, TxError};

/// The poller's token for a send socket that has room again. Every other token is a listener's
/// index.
const ROOM_TO_SEND: u32 = 1 << 30;
const MAX_BURST: usize = 64 * 1024;
/// Polling a socket is a system call. After so many empty polls, about a millisecond's worth, the
/// socket is left to the progress thread, so that a wire that is silent costs shared memory
/// nothing.
const IDLE_POLLS: u32 = 4096;
/// The buffer of a socket under the usual `net.core.rmem_max`, which Linux doubles.
const USUAL_BUFFER: usize = 2 * 208 * 1024;
/// Linux charges a socket at least this for a datagram.
const LEAST_CHARGE: usize = 512;

struct Listener {
    socket: OwnedFd,
    is_relayed: bool,
    /// Whether the relay has ended.
    has_hung_up: bool,
    port: Port,
    /// How many more times the socket is polled while nothing comes.
    polls_left: u32,
    is_watched: bool,
    /// The size of the socket's buffer.
    buffer: usize,
    /// At most so many bytes of the backlog that was last marked are unread.
    backlog: usize,
}

impl Listener {
    /// The poller watches a socket whenever the caller does not.
    fn update_watch(&mut self, index: usize, armed: bool, poller: &Poller) {
        let wanted = (armed || self.polls_left == 0) && !self.has_hung_up;
        if wanted && !self.is_watched {
            self.is_watched = poller.watch(&self.socket, index as u32).is_ok();
            self.polls_left += u32::from(!self.is_watched);
        } else if !wanted && std::mem::take(&mut self.is_watched) {
            poller.unwatch(&self.socket);
        }
    }
}

/// How a [`Roce`] behaves.
#[derive(Debug, Clone, Copy)]
pub struct Settings {
    /// The port that packets go to and come to.
    pub udp_port: u16,
    /// Whether this host's own members of a multicast group get what is sent to it.
    pub loops_multicast: bool,
    /// Whether to let the kernel cut up and join datagrams, where it can.
    pub offloads: bool,
}

pub struct Roce {
    settings: Settings,
    sender: Sender,
    listeners: Slab<Listener>,
    inbox: Option<Inbox>,
    verifier: Verifier,
    started: Instant,
    poller: Poller,
    armed: bool,
    /// The buffer size of the last socket that came from the daemon.
    receive_buffer: usize,
    /// A port of this endpoint, while the endpoint has pending ACKs.
    port_with_acks: Option<Port>,
}

impl Roce {
    pub fn new(settings: Settings, poller: Poller) -> Self {
        let sender = Sender::new(settings.udp_port, settings.loops_multicast, settings.offloads);
        Self {
            settings,
            sender,
            listeners: Slab::new(),
            inbox: None,
            verifier: Verifier::default(),
            started: Instant::now(),
            poller,
            armed: false,
            receive_buffer: USUAL_BUFFER,
            port_with_acks: None,
        }
    }

    /// Receives through a bound UDP socket, and counts what is wrong there against `port`.
    /// Returns the number for [`Self::stop_listening`].
    pub fn listen(&mut self, socket: OwnedFd, ipv6: bool, port: Port) -> io::Result<usize> {
        udp::ask_for_headers(&socket, ipv6, self.settings.offloads)?;
        self.add_listener(socket, false, port)
    }

    /// As [`Self::listen`], on a socket that gets each datagram behind a [`udp::RecvMeta`].
    pub fn listen_to_relay(&mut self, socket: OwnedFd, port: Port) -> io::Result<usize> {
        self.add_listener(socket, true, port)
    }

    fn add_listener(&mut self, socket: OwnedFd, is_relayed: bool, port: Port) -> io::Result<usize> {
        if self.inbox.is_none() {
            self.inbox = Some(Inbox::new()?);
        }
        let buffer = getsockopt(&socket, sockopt::RcvBuf)?;
        self.receive_buffer = buffer;
        let index = self.listeners.vacant_key();
        self.poller.watch(&socket, index as u32)?;
        Ok(self.listeners.insert(Listener {
            socket,
            is_relayed,
            has_hung_up: false,
            port,
            polls_left: 0,
            is_watched: true,
            buffer,
            backlog: 0,
        }))
    }

    #[inline(always)]
    pub fn is_listening(&self) -> bool {
        !self.listeners.is_empty()
    }

    pub fn stop_listening(&mut self, index: usize) {
        if let Some(listener) = self.listeners.try_remove(index) {
            self.poller.unwatch(&listener.socket);
        }
    }

    /// Spoils the ICRC of the packet that has just been taken.
    pub fn corrupt_last(&mut self) {
        self.sender.corrupt_last();
    }

    /// As [`Queue::transmit`], for an address of this host: no netdev leads there.
    pub fn transmit_locally(
        &mut self,
        route: &Route,
        header: &Header,
        payload: &[Memory],
    ) -> Result<(), TxError> {
        let is_scoped =
            matches!(route.path.dgid.ip(), std::net::IpAddr::V6(ip) if ip.is_unicast_link_local());
        self.sender.push(route, if is_scoped { route.port.ifindex() } else { 0 }, header, payload)
    }
}

impl Queue for Roce {
    #[inline]
    fn route_limits(&mut self, route: &mut Route) -> RouteLimits {
        RouteLimits {
            burst: MAX_BURST.min(MAX_SEGMENTS * route.mtu.bytes()),
            lossy: true,
            receive_buffer: Some(self.receive_buffer),
        }
    }

    fn transmit(
        &mut self,
        route: &mut Route,
        header: &Header,
        payload: &[Memory],
    ) -> Result<(), TxError> {
        self.sender.push(route, route.port.ifindex(), header, payload)
    }

    #[inline(always)]
    fn flush(&mut self) {
        if !self.sender.is_empty()
            && let Some(socket) = self.sender.flush()
        {
            self.poller.watch_for_room(socket, ROOM_TO_SEND);
        } else if let Some(port) = self.port_with_acks.take() {
            port.pending_acks().truncate(0);
        }
    }

    #[inline]
    fn receive(&mut self, deliver: &mut impl FnMut(&Arrival)) -> bool {
        let mut any = false;
        for (index, listener) in
            self.listeners.iter_mut().filter(|(_, listener)| listener.polls_left > 0)
        {
            let Some(inbox) = &mut self.inbox else { break };
            if inbox.receive(listener.socket.as_fd(), listener.is_relayed) {
                any = true;
                listener.polls_left = IDLE_POLLS;
                let at = (&listener.port, self.settings.udp_port);
                self.verifier.now = self.started.elapsed();
                receive::unpack(inbox.datagrams(), at, &mut self.verifier, deliver);
                if listener.backlog > 0 {
                    let read = inbox.datagrams().map(|it| it.bytes.len().max(LEAST_CHARGE)).sum();
                    listener.backlog = listener.backlog.saturating_sub(read);
                }
                if inbox.has_hung_up() {
                    listener.has_hung_up = true;
                    listener.polls_left = 0;
                    listener.backlog = 0;
                }
                if self.port_with_acks.is_none() && listener.port.pending_acks().count() > 0 {
                    self.port_with_acks = Some(listener.port.clone());
                }
            } else {
                listener.backlog = 0;
                listener.polls_left -= 1;
            }
            listener.update_watch(index, self.armed, &self.poller);
        }
        any
    }

    fn mark_backlog(&mut self) {
        for (_, listener) in &mut self.listeners {
            listener.polls_left = listener.polls_left.max(1);
            listener.backlog = listener.buffer;
        }
    }

    fn has_backlog(&self) -> bool {
        self.listeners.iter().any(|(_, listener)| listener.backlog > 0)
    }

    fn arm(&mut self, wake: bool) {
        self.armed = wake;
        self.listeners
            .iter_mut()
            .for_each(|(index, listener)| listener.update_watch(index, wake, &self.poller));
    }

    fn woken(&mut self, token: u32) {
        if token == ROOM_TO_SEND {
            self.flush();
        } else if let Some(listener) = self.listeners.get_mut(token as usize) {
            listener.polls_left = listener.polls_left.max(1);
        }
    }
}
