//! One client's connection.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::rc::Rc;
use std::sync::Arc;

use nix::errno::Errno;
use nix::sys::socket::{Shutdown, getsockopt, shutdown, sockopt};
use nix::unistd::{Gid, Uid, geteuid};
use uhca_control::admin::EventReport;
use uhca_control::cm::Handle;
use uhca_control::device::DeviceId;
use uhca_control::fabric::NodeId;
use uhca_control::message::{ContextId, Notice, Reply, Request};
use uhca_control::version;
use uhca_ipc::channel::Channel;
use uhca_ipc::owner::OVERFLOW_UID;

use crate::client_fd::{ClientFd, Closer};
use crate::in_flight::{InFlight, Leftovers};
use crate::process;
use crate::refusal::{Refusal, Result};
use crate::shares::{Account, Claim, Resource, Shares};
use crate::watch::{Wake, Watched, Watcher};

/// Notices that may wait for one client, beyond those that its socket holds.
const MAX_NOTICES: usize = 1024;
/// A peer that dies ends all its connections at once, and none of those events may be lost.
const MAX_CM_EVENTS: usize = 1 << 20;
/// A monitor prints more slowly than a manager sweeps. This holds a sweep of several hundred nodes.
const MAX_MADS: usize = 1 << 16;
/// A connection's socket, its pidfd, and its socket for notices.
const FILES: usize = 3;

/// Never given out twice.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnectionId(pub u64);

pub struct Connection {
    pub channel: Watched<Channel<ClientFd>>,
    /// Whether the client's version stamp has arrived.
    greeted: bool,
    pub user: User,
    /// 0 if the client is in a namespace that the daemon cannot see.
    pub pid: u32,
    pub closer: Arc<Closer>,
    /// The primary and supplementary groups that the client had when it connected.
    pub groups: Vec<Gid>,
    pub account: Account,
    pub contexts: HashMap<ContextId, DeviceId>,
    /// One for each context.
    pub event_sockets: Vec<Claim>,
    pub cm_ids: HashMap<Handle, Claim>,
    /// Whether it serves a context on one of the kernel's devices, and so has no objects of uhca's.
    pub adopted: bool,
    /// The HCA that it is on, which is then one of the loaded fabric.
    pub node: Option<NodeId>,
    pub notices: Option<Notices>,
    /// A provider's: for peers of its own user, and for all others.
    pub doorbells: Option<([OwnedFd; 2], Claim)>,
    /// For a monitor: how many reports it has missed since the last that it got.
    pub missed_reports: Option<u64>,
    /// A forked child may keep the socket open when the client itself is gone.
    _process: Option<Watched<OwnedFd>>,
    files: Rc<Claim>,
    in_flight: InFlight,
}

impl Connection {
    pub fn new(
        id: ConnectionId,
        socket: OwnedFd,
        watcher: &Watcher,
        shares: &Shares,
    ) -> io::Result<Self> {
        let credentials = getsockopt(&socket, sockopt::PeerCredentials)?;
        let user = User(credentials.uid().into());
        let (closer, account) = (shares.closer(user), shares.account(user));
        let socket = Channel::on(ClientFd::new(socket, &closer));
        socket.try_send(&version::STAMP, &[])?;
        let files = account.claim(Resource::Files, FILES).map_err(|refusal| {
            // The client takes it for the reply to its first request.
            let _ = socket.try_send(&Reply::from(refusal), &[]);
            let _ = shutdown(socket.as_fd().as_raw_fd(), Shutdown::Both);
            io::Error::from(Errno::EMFILE)
        })?;
        let mut groups = process::peer_groups(&socket);
        groups.push(credentials.gid().into());
        let process = process::peer_pidfd(&socket)
            .map(|pidfd| watcher.watch(pidfd, Wake::ClientDied(id)))
            .transpose()?;
        let channel = watcher.watch(socket, Wake::Request(id))?;
        let contexts = HashMap::new();
        Ok(Self {
            channel,
            greeted: false,
            user,
            pid: credentials.pid() as u32,
            closer,
            groups,
            account,
            contexts,
            event_sockets: Vec::new(),
            cm_ids: HashMap::new(),
            adopted: false,
            node: None,
            notices: None,
            doorbells: None,
            missed_reports: None,
            _process: process,
            files: Rc::new(files),
            in_flight: InFlight::default(),
        })
    }

    pub fn receive(&mut self) -> io::Result<(Request, Vec<ClientFd>)> {
        let wrap = |fd| ClientFd::new(fd, &self.closer);
        if !self.greeted {
            version::check(self.channel.try_receive_as(wrap)?.0).map_err(io::Error::other)?;
            self.greeted = true;
        }
        self.channel.try_receive_as(wrap)
    }

    /// The socket is full only if the client has stopped reading its replies.
    pub fn reply(&mut self, reply: &Reply, file: Option<OwnedFd>) -> io::Result<()> {
        let is_behind = self.in_flight.settle(self.channel.as_fd());
        if file.is_some() && is_behind {
            let claim = self.account.claim(Resource::Files, 1).map_err(|_| Errno::EMFILE)?;
            self.in_flight.add(claim.into());
        } else if file.is_some() {
            // A client that reads its replies has one at a time, which the connection's claim covers.
            self.in_flight.add(self.files.clone());
        }
        self.channel.try_send(reply, file.as_ref().map(AsFd::as_fd).as_slice())
    }

    pub fn close(self, leftovers: &mut Leftovers) {
        let _ = shutdown(self.channel.as_fd().as_raw_fd(), Shutdown::Both);
        leftovers.keep(self.channel.socket(), self.in_flight);
        if let Some(Notices { channel, in_flight, .. }) = self.notices {
            leftovers.keep(channel.socket(), in_flight);
        }
    }

    /// Passes a report on, if this is a monitor.
    pub fn report(&mut self, report: &EventReport) {
        if let (Some(missed), Some(notices)) = (&mut self.missed_reports, &mut self.notices) {
            let notice = Notice::Event(EventReport { missed: *missed, ..report.clone() });
            *missed = if notices.send(notice).is_ok() { 0 } else { *missed + 1 };
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub struct User(Uid);

impl User {
    pub fn with_id(id: u32) -> Self {
        Self(Uid::from_raw(id))
    }

    pub fn id(self) -> u32 {
        self.0.as_raw()
    }

    /// Whether the user may do and see all, whatever the configuration says.
    pub fn is_admin(self) -> bool {
        self.0.is_root() || self.0 == geteuid()
    }

    pub fn is_same_as(self, other: Self) -> bool {
        self.0 == other.0 && (self.id() != OVERFLOW_UID || self.is_admin())
    }
}

/// The socket for what a client is told unasked, and the notices that it has no room for yet.
pub struct Notices {
    channel: Watched<Channel<ClientFd>>,
    account: Account,
    in_flight: InFlight,
    waiting: VecDeque<(Notice, Claim)>,
}

impl Notices {
    pub fn new(channel: Watched<Channel<ClientFd>>, account: Account) -> Self {
        Self { channel, account, in_flight: InFlight::default(), waiting: VecDeque::new() }
    }

    /// How many have not gone into the socket yet.
    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    pub fn send(&mut self, notice: Notice) -> Result<()> {
        let claim = self.account.claim(Resource::Notices, 1)?;
        let most = match notice {
            Notice::Cm(..) => MAX_CM_EVENTS,
            Notice::Mad { .. } => MAX_MADS,
            _ => MAX_NOTICES,
        };
        if self.waiting.len() >= most {
            let reason = format!("the peer has left over {most} notices unread; try later");
            return Err(Refusal::new(Errno::EAGAIN, reason));
        }
        self.waiting.push_back((notice, claim));
        self.flush().map_err(unreachable_peer)
    }

    /// Sends another client's files, which count as that one's until they are taken. They never
    /// wait in the daemon, where its end would lose them.
    pub fn pass_on(&mut self, notice: Notice, fds: &[BorrowedFd], from: &Account) -> Result<()> {
        let claim = from.claim(Resource::Files, fds.len())?;
        self.flush().map_err(unreachable_peer)?;
        self.channel.try_send(&notice, fds).map_err(unreachable_peer)?;
        self.in_flight.add(claim.into());
        Ok(())
    }

    /// Sends what fits. After an error nothing waits any more.
    pub fn flush(&mut self) -> io::Result<()> {
        self.in_flight.settle(self.channel.as_fd());
        while let Some((notice, _)) = self.waiting.front() {
            match self.channel.try_send(notice, &[]) {
                Ok(()) => drop(self.waiting.pop_front()),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) => {
                    self.waiting.clear();
                    return Err(error);
                }
            }
        }
        if self.waiting.is_empty() {
            self.waiting.shrink_to(1);
        }
        Ok(())
    }
}

fn unreachable_peer(error: io::Error) -> Refusal {
    match error.kind() {
        io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset => {
            Refusal::new(Errno::ENOENT, "the peer has gone")
        }
        io::ErrorKind::WouldBlock => {
            Refusal::new(Errno::EAGAIN, "the process does not read its notices")
        }
        _ => Refusal::failed("reach the peer")(error),
    }
}
