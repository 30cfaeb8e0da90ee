//! One client's connection.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use nix::errno::Errno;
use nix::sys::socket::{getsockopt, sockopt};
use nix::unistd::{Gid, Uid, geteuid};
use uhca_control::admin::EventReport;
use uhca_control::device::DeviceId;
use uhca_control::fabric::NodeId;
use uhca_control::message::{ContextId, Notice};
use uhca_control::version;
use uhca_ipc::channel::Channel;

use crate::process;
use crate::refusal::{Refusal, Result};
use crate::watch::{Wake, Watched, Watcher};

/// Notices that may wait for one client, beyond those that its socket holds.
const MAX_NOTICES: usize = 1024;
/// A peer that dies ends all its connections at once, and none of those events may be lost.
const MAX_CM_EVENTS: usize = 1 << 20;
/// A monitor prints more slowly than a manager sweeps. This holds a sweep of several hundred nodes.
const MAX_MADS: usize = 1 << 16;
/// What every user that the daemon's user namespace does not map appears as.
const OVERFLOW_UID: Uid = Uid::from_raw(65534);

/// Never given out twice.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnectionId(pub u64);

pub struct Connection {
    pub channel: Watched<Channel>,
    /// Whether the client's version stamp has arrived.
    pub greeted: bool,
    pub user: User,
    /// The primary and supplementary groups that the client had when it connected.
    pub groups: Vec<Gid>,
    pub contexts: HashMap<ContextId, DeviceId>,
    /// Whether it serves a context on one of the kernel's devices, and so has no objects of uhca's.
    pub adopted: bool,
    /// The HCA that it is on, which is then one of the loaded fabric.
    pub node: Option<NodeId>,
    pub notices: Option<Notices>,
    /// For a monitor: how many reports it has missed since the last that it got.
    pub missed_reports: Option<u64>,
    /// A forked child may keep the socket open when the client itself is gone.
    _process: Option<Watched<OwnedFd>>,
}

impl Connection {
    pub fn new(id: ConnectionId, socket: OwnedFd, watcher: &Watcher) -> io::Result<Self> {
        let credentials = getsockopt(&socket, sockopt::PeerCredentials)?;
        let user = User(credentials.uid().into());
        let mut groups = process::peer_groups(&socket);
        groups.push(credentials.gid().into());
        let process = process::peer_pidfd(&socket)
            .map(|pidfd| watcher.watch(pidfd, Wake::ClientDied(id)))
            .transpose()?;
        let channel = watcher.watch(Channel::from(socket), Wake::Request(id))?;
        channel.try_send(&version::STAMP, &[])?;
        let contexts = HashMap::new();
        Ok(Self {
            channel,
            greeted: false,
            user,
            groups,
            contexts,
            adopted: false,
            node: None,
            notices: None,
            missed_reports: None,
            _process: process,
        })
    }

    /// Passes a report on, if this is a monitor.
    pub fn report(&mut self, report: &EventReport) {
        if let (Some(missed), Some(notices)) = (&mut self.missed_reports, &mut self.notices) {
            let notice = Notice::Event(EventReport { missed: *missed, ..report.clone() });
            *missed = if notices.send(notice, Vec::new()).is_ok() { 0 } else { *missed + 1 };
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub struct User(Uid);

impl User {
    pub fn id(self) -> u32 {
        self.0.as_raw()
    }

    /// Whether the user may do and see all, whatever the configuration says.
    pub fn is_admin(self) -> bool {
        self.0.is_root() || self.0 == geteuid()
    }

    pub fn is_same_as(self, other: Self) -> bool {
        self.0 == other.0 && (self.0 != OVERFLOW_UID || self.is_admin())
    }
}

/// The socket for what a client is told unasked, and the notices that it has no room for yet.
pub struct Notices {
    channel: Watched<Channel>,
    waiting: VecDeque<(Notice, Vec<OwnedFd>)>,
}

impl Notices {
    pub fn new(channel: Watched<Channel>) -> Self {
        Self { channel, waiting: VecDeque::new() }
    }

    /// Whether the client's socket is full.
    pub fn is_backed_up(&self) -> bool {
        !self.waiting.is_empty()
    }

    pub fn send(&mut self, notice: Notice, fds: Vec<OwnedFd>) -> Result<()> {
        let most = match notice {
            Notice::Cm(_) => MAX_CM_EVENTS,
            Notice::Mad { .. } => MAX_MADS,
            _ => MAX_NOTICES,
        };
        if self.waiting.len() >= most {
            let reason = format!("the peer has left over {most} notices unread; try later");
            return Err(Refusal::new(Errno::EAGAIN, reason));
        }
        self.waiting.push_back((notice, fds));
        self.flush().map_err(|error| match error.kind() {
            io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset => {
                Refusal::new(Errno::ENOENT, "the peer has gone")
            }
            _ => Refusal::failed("reach the peer")(error),
        })
    }

    /// Sends what fits. After an error nothing waits any more: the file descriptors are closed,
    /// which tells those who sent them.
    pub fn flush(&mut self) -> io::Result<()> {
        while let Some((notice, fds)) = self.waiting.front() {
            let fds: Vec<_> = fds.iter().map(AsFd::as_fd).collect();
            match self.channel.try_send(notice, &fds) {
                Ok(()) => drop(self.waiting.pop_front()),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) => {
                    self.waiting.clear();
                    return Err(error);
                }
            }
        }
        Ok(())
    }
}
