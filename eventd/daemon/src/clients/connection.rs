//! One client's connection.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::rc::Rc;
use std::sync::Arc;

use nix::errno::Errno;
use nix::sys::socket::{AddressFamily, Shutdown, UnixCredentials, shutdown};
use nix::unistd::Gid;
use uhca_control::message::{ContextId, Notice, Reply, Request};
use uhca_ipc::channel::Channel;
use uhca_pages::device::DeviceId;
use uhca_pages::version;

use super::in_flight::{ClosedSockets, InFlight};
use crate::caller::{AdminGroup, Caller};
use crate::os::client_fd::{ClientFd, Closer, exactly};
use crate::os::process;
use crate::os::watch::{Wake, Watched, Watcher};
use crate::peer::{ConnectionId, User};
use crate::quota::{Account, Claim, Resource};
use crate::refusal::{Refusal, Result};

const MAX_CONTEXTS: usize = 65_536;
/// Notices that may wait for one client, beyond those that its socket holds.
const MAX_NOTICES: usize = 1024;
/// A peer that dies ends all its connections at once, and none of those events may be lost.
const MAX_CM_EVENTS: usize = 1 << 20;
/// A monitor prints more slowly than a manager sweeps. This holds a sweep of several hundred nodes.
const MAX_MADS: usize = 1 << 16;
/// A connection's socket, its pidfd, and its socket for notices.
const FILES: usize = 3;

/// A reply, and the file that goes with it.
pub type Answer = (Reply, Option<OwnedFd>);

/// A provider has one doorbell for peers of its own user, and one for all others.
pub struct Doorbells {
    pub own_user: OwnedFd,
    pub other_users: OwnedFd,
    _claim: Claim,
}

pub struct Connection {
    id: ConnectionId,
    pub channel: Watched<Channel<ClientFd>>,
    /// Whether the client's version stamp has arrived.
    greeted: bool,
    pub user: User,
    /// This is 0 if the client is in a namespace that the daemon cannot see.
    pub pid: u32,
    pub closer: Arc<Closer>,
    /// The primary and supplementary groups that the client had when it connected.
    groups: Vec<Gid>,
    pub account: Account,
    /// Each context has a device, and a claim for its event socket.
    contexts: HashMap<ContextId, (DeviceId, Claim)>,
    /// Whether the connection serves a context on one of the kernel's devices, and so has no objects of uhca's.
    pub adopted: bool,
    pub notices: Option<Notices>,
    pub doorbells: Option<Doorbells>,
    /// A monitor has this count of the reports that it has missed since the last that it got.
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
        credentials: UnixCredentials,
        closer: Arc<Closer>,
        account: Account,
        watcher: &Watcher,
    ) -> io::Result<Self> {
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
        Ok(Self {
            id,
            channel,
            greeted: false,
            user: User::with_id(credentials.uid()),
            pid: credentials.pid() as u32,
            closer,
            groups,
            account,
            contexts: HashMap::new(),
            adopted: false,
            notices: None,
            doorbells: None,
            missed_reports: None,
            _process: process,
            files: Rc::new(files),
            in_flight: InFlight::default(),
        })
    }

    pub fn caller(&self, admin_group: Option<Rc<AdminGroup>>) -> Caller {
        let is_member = admin_group.as_ref().is_some_and(|group| group.is_among(&self.groups));
        Caller {
            id: self.id,
            user: self.user,
            pid: self.pid,
            account: self.account.clone(),
            is_trusted: self.user.is_admin() || is_member,
            admin_group,
        }
    }

    /// Takes the socket for notices and a provider's doorbells. A client attaches again if it had
    /// no file descriptor or memory for the page in the reply.
    pub fn attach(&mut self, mut fds: Vec<ClientFd>, watcher: &Watcher) -> Result<()> {
        let doorbells = (fds.len() > 1).then(|| exactly(fds.split_off(1))).transpose()?;
        let [socket] = exactly(fds)?;
        let socket = socket.socket(AddressFamily::Unix)?;
        let doorbells = match doorbells {
            Some([own_user, other_users]) => Some(Doorbells {
                _claim: self.account.claim(Resource::Files, 2)?,
                own_user: own_user.sealed_memory()?,
                other_users: other_users.sealed_memory()?,
            }),
            None => None,
        };
        let channel = (watcher.watch(Channel::on(socket), Wake::RoomForNotices(self.id)))
            .map_err(Refusal::failed("watch the socket for notices"))?;
        self.notices = Some(Notices::new(channel, self.account.clone()));
        self.doorbells = doorbells;
        Ok(())
    }

    pub fn contexts(&self) -> impl Iterator<Item = (ContextId, DeviceId)> {
        self.contexts.iter().map(|(context, (device, _))| (*context, *device))
    }

    pub fn has_contexts(&self) -> bool {
        !self.contexts.is_empty()
    }

    /// Checks that the context can be opened, and returns the claim for [`Self::add_context`].
    pub fn reserve_context(&self, context: ContextId) -> Result<Claim> {
        if self.contexts.contains_key(&context) {
            return Err(Refusal::new(Errno::EEXIST, "that context is open already"));
        }
        if self.contexts.len() >= MAX_CONTEXTS {
            let reason = format!("a process can open {MAX_CONTEXTS} contexts; close some");
            return Err(Refusal::new(Errno::EMFILE, reason));
        }
        self.account.claim(Resource::Files, 1)
    }

    pub fn add_context(&mut self, context: ContextId, device: DeviceId, claim: Claim) {
        self.contexts.insert(context, (device, claim));
    }

    pub fn remove_context(&mut self, context: ContextId) -> Result<DeviceId> {
        let device = self.contexts.remove(&context).map(|(device, _)| device);
        device.ok_or_else(|| Refusal::new(Errno::ENOENT, "that context is not open"))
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
    pub fn reply(&mut self, reply: &Reply, files: &[OwnedFd]) -> io::Result<()> {
        let is_behind = self.in_flight.any_unread(self.channel.as_fd());
        if !files.is_empty() && is_behind {
            let claim =
                self.account.claim(Resource::Files, files.len()).map_err(|_| Errno::EMFILE)?;
            self.in_flight.add(claim.into());
        } else if !files.is_empty() {
            // A client that reads its replies has one at a time, which the connection's claim covers.
            self.in_flight.add(self.files.clone());
        }
        self.channel.try_send(reply, &files.iter().map(AsFd::as_fd).collect::<Vec<_>>())
    }

    pub fn close(self, closed: &mut ClosedSockets) {
        let _ = shutdown(self.channel.as_fd().as_raw_fd(), Shutdown::Both);
        closed.keep(self.channel.socket(), self.in_flight);
        if let Some(Notices { channel, in_flight, .. }) = self.notices {
            closed.keep(channel.socket(), in_flight);
        }
    }

    /// Passes a report on, if this is a monitor. `notice` is told how many it has missed.
    pub fn report(&mut self, notice: impl FnOnce(u64) -> Notice) {
        if let (Some(missed), Some(notices)) = (&mut self.missed_reports, &mut self.notices) {
            *missed = if notices.send(notice(*missed)).is_ok() { 0 } else { *missed + 1 };
        }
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

    /// Returns how many notices have not gone into the socket yet.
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
        self.channel.watch_for_room(true).map_err(unreachable_peer)
    }

    /// Sends what fits. After an error nothing waits any more.
    pub fn flush(&mut self) -> io::Result<()> {
        let has_unread_files = self.in_flight.any_unread(self.channel.as_fd());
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
        self.channel.watch_for_room(has_unread_files || !self.waiting.is_empty())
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
