//! The daemon's side of the control protocol.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use uhca_control::device::{DeviceId, DeviceInfo};
use uhca_control::directory::EndpointId;
use uhca_control::message::{ContextId, Notice, Peer, Reply, Request};
use uhca_control::version;
use uhca_ipc::channel::Channel;
use uhca_ipc::descriptor;
use uhca_link::queue::EventQueue;
use uhca_link::route::Hop;
use uhca_wire::{DEFAULT_HOP_LIMIT, Gid};

use crate::connection::{Connection, ConnectionId, Notices, User};
use crate::refusal::{Refusal, Result};
use crate::server::Daemon;
use crate::shares::Resource;
use crate::watch::Wake;

/// Requests of one client that are served before the others get a turn.
const TURN: usize = 16;
const MAX_CONTEXTS: usize = 65_536;

/// A reply, and the page that goes with it.
pub(crate) type Answer = (Reply, Option<OwnedFd>);

/// The route's hop limit, if its first hop has answered.
fn find_neighbour(ifindex: u32, sgid: Gid, dgid: Gid, solicit: bool) -> Result<Option<u8>> {
    let hop = Hop::toward(dgid.ip(), Some(sgid.ip()), ifindex).map_err(|error| {
        let errno = error.raw_os_error().map_or(Errno::ENETUNREACH, Errno::from_raw);
        Refusal::new(errno, format!("no route leads to {}: {error}", dgid.ip()))
    })?;
    let is_resolved = hop.is_resolved();
    if solicit && !is_resolved {
        hop.solicit();
    }
    Ok(is_resolved.then(|| hop.hop_limit().unwrap_or(DEFAULT_HOP_LIMIT)))
}

impl Daemon {
    fn has_gid(&self, gid: [u8; 16]) -> bool {
        let mut ports = self.devices.iter().flat_map(|device| device.ports());
        ports.any(|port| port.gids().any(|(_, own)| own == gid))
    }

    /// Answers the requests that wait. An error means that the connection is over.
    pub(crate) fn serve(&mut self, id: ConnectionId) -> io::Result<()> {
        for _ in 0..TURN {
            let answer = match receive(self.connection(id)) {
                Ok((request, fds)) => self.answer(id, request, fds),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(()),
                Err(error) if error.raw_os_error() == Some(libc::EMFILE) => {
                    Err(Refusal::failed("open more files")(error))
                }
                Err(error) => return Err(error),
            };
            // Before the reply, so that a release is complete when it is confirmed.
            self.close_dismissed();
            if !self.connections.contains_key(&id) {
                return Ok(());
            }
            self.publish_changes();
            // Before the reply, so that a call's own event is on its way when the call returns.
            self.run_cm();
            self.save_state();
            let (reply, page) = answer.unwrap_or_else(|refusal| (refusal.into(), None));
            self.connection(id).reply(&reply, page)?;
        }
        self.connection(id).channel.rearm()
    }

    pub(crate) fn connection(&mut self, id: ConnectionId) -> &mut Connection {
        self.connections.get_mut(&id).expect("a connection outlives the registration of its socket")
    }

    /// Brings a device up to date with every link change that was made before now.
    pub(crate) fn refresh(&mut self, device: DeviceId) {
        if let Err(error) = self.devices.ask_about(device) {
            tracing::warn!("cannot ask for the state of a link: {error}");
        }
        self.follow_links();
        self.refresh_hca(device);
        self.devices.consult_drivers(|it, _| it.info.id == device);
    }

    fn answer(&mut self, id: ConnectionId, request: Request, fds: Vec<OwnedFd>) -> Result<Answer> {
        let reply = match request {
            Request::ListDevices => {
                Reply::Devices(self.devices.iter().map(|device| device.info.clone()).collect())
            }
            Request::OpenContext { context, device } => {
                let [pipe] = exactly(fds)?;
                self.devices.get_mut(device)?;
                return Ok((Reply::Done, Some(self.open_context(id, context, device, pipe)?)));
            }
            Request::CloseContext { context } => {
                let unknown = || Refusal::new(Errno::ENOENT, "that context is not open");
                let device = self.connection(id).contexts.remove(&context).ok_or_else(unknown)?;
                self.connection(id).pipes.pop();
                self.devices.close_context(device, (id, context));
                Reply::Done
            }
            Request::Attach => return Ok((Reply::Done, Some(self.attach(id, fds)?))),
            Request::AddEndpoint { endpoint } => {
                let [counters] = exactly(fds)?;
                if self.connection(id).doorbells.is_none() {
                    return Err(Refusal::new(Errno::EPROTO, "the connection is not attached"));
                }
                self.endpoints.add((id, &self.connections[&id]), endpoint, counters.as_fd())?;
                self.follow_flows_of(id);
                Reply::Done
            }
            Request::AllocateBlock { endpoint } => {
                let block = self.endpoints.allocate_block(id, endpoint)?;
                self.steer();
                Reply::Block(block)
            }
            Request::Link { from, to } => return self.link(id, from, to, exactly(fds)?),
            Request::SetMembership { endpoint, group, member } => {
                self.endpoints.set_membership(id, endpoint, group, member)?;
                Reply::Done
            }
            Request::ListMembers { group, sender } => Reply::Members(self.members(&group, sender)),
            Request::AskForInventory { connection } => {
                let [socket] = exactly(fds)?;
                self.ask_for_inventory(id, ConnectionId(connection), unix_socket(socket)?)?;
                Reply::Done
            }
            Request::Locate { gid } => Reply::Local(self.has_gid(gid)),
            Request::FindNeighbour { dgid, .. } if self.has_gid(dgid) => {
                Reply::Neighbour(Some(DEFAULT_HOP_LIMIT))
            }
            Request::FindNeighbour { ifindex, sgid, dgid, solicit } => {
                Reply::Neighbour(find_neighbour(ifindex, Gid(sgid), Gid(dgid), solicit)?)
            }
            Request::Listen { endpoint, what } => {
                return Ok((Reply::Done, Some(self.listen(id, endpoint, what)?)));
            }
            Request::ForceWire => {
                self.force_wire(id, true);
                Reply::Done
            }
            Request::OpenAdopted { name } => {
                let [pipe] = exactly(fds)?;
                return self.open_adopted(id, &name, pipe);
            }
            Request::Refresh => {
                let open: BTreeSet<_> = self.connection(id).contexts.values().copied().collect();
                open.into_iter().for_each(|device| self.refresh(device));
                Reply::Done
            }
            Request::LoadFabric => {
                let [parcel] = exactly(fds)?;
                self.load_fabric(id, parcel)?;
                Reply::Done
            }
            Request::DescribeFabric => return Ok((Reply::Done, Some(self.describe_fabric()?))),
            Request::UseNode { node } => Reply::Node(self.use_node(id, &node)?),
            Request::Umad(request) => {
                return self
                    .call_umad(id, request, fds)
                    .map(|(reply, fd)| (Reply::Umad(reply), fd));
            }
            Request::AddInterface(interface) => {
                self.add_interface(id, interface, exactly(fds)?)?;
                Reply::Done
            }
            Request::Restart(request) => return self.welcome_back(id, request, fds),
            Request::Cm(request) => Reply::Cm(self.call_cm_within_share(id, request)?),
            Request::Admin(request) => Reply::Admin(self.administer(id, request)?),
        };
        Ok((reply, None))
    }

    fn open_adopted(&mut self, id: ConnectionId, name: &str, pipe: OwnedFd) -> Result<Answer> {
        // Every program that opens any kernel device asks, so a refusal must cost nothing.
        self.devices.follow_uevents();
        self.devices.find_adopted(name)?;
        self.devices.rescan();
        let (device, kernel) = self.devices.find_adopted(name)?;
        let (DeviceInfo { id: device, ports, .. }, followed) =
            (device.info.clone(), kernel.followed());
        if kernel.index.is_none() || followed.is_empty() {
            let reason = format!("{name} is absent, or has no port with a netdev");
            return Err(Refusal::new(Errno::ENODEV, reason));
        }
        if !self.connection(id).contexts.is_empty() {
            let reason = "a context on an adopted device needs a connection of its own";
            return Err(Refusal::new(Errno::EPROTO, reason));
        }
        let page = self.open_context(id, ContextId(0), device, pipe)?;
        self.connection(id).adopted = true;
        Ok((Reply::Adopted { ports, followed }, Some(page)))
    }

    pub(crate) fn open_context(
        &mut self,
        id: ConnectionId,
        context: ContextId,
        device: DeviceId,
        pipe: OwnedFd,
    ) -> Result<OwnedFd> {
        let open = &self.connection(id).contexts;
        if open.contains_key(&context) {
            return Err(Refusal::new(Errno::EEXIST, "that context is open already"));
        }
        if open.len() >= MAX_CONTEXTS {
            let reason = format!("a process can open {MAX_CONTEXTS} contexts; close some");
            return Err(Refusal::new(Errno::EMFILE, reason));
        }
        let claim = self.connection(id).account.claim(Resource::Files, 1)?;
        let pipe = own_end(pipe, self.connection(id).user)?;
        let pipe = (self.watcher.watch(pipe, Wake::RoomForEvents(device, id, context)))
            .map_err(Refusal::failed("watch the pipe"))?;
        // Before the context joins, so that it hears of nothing that happened before it opened.
        self.refresh(device);
        let opened = self.devices.own_or_adopted(device)?;
        let page =
            opened.page_fd().try_clone_to_owned().map_err(Refusal::failed("share a page"))?;
        self.devices.open_context(device, (id, context), EventQueue::new(pipe));
        self.connection(id).contexts.insert(context, device);
        self.connection(id).pipes.push(claim);
        self.extend_reach_to(device);
        Ok(page)
    }

    /// A client asks again if it had no file descriptor or memory for the page.
    fn attach(&mut self, id: ConnectionId, mut fds: Vec<OwnedFd>) -> Result<OwnedFd> {
        let doorbells = (fds.len() > 1).then(|| exactly(fds.split_off(1))).transpose()?;
        let [socket] = exactly(fds)?;
        let socket = unix_socket(socket)?;
        let doorbells = match doorbells {
            Some([own, others]) => {
                let claim = self.connection(id).account.claim(Resource::Files, 2)?;
                Some(([sealed_memory(own)?, sealed_memory(others)?], claim))
            }
            None => None,
        };
        let page = (self.endpoints.directory_fd().try_clone_to_owned())
            .map_err(Refusal::failed("share a page"))?;
        let channel = (self.watcher.watch(Channel::from(socket), Wake::RoomForNotices(id)))
            .map_err(Refusal::failed("watch the socket for notices"))?;
        let connection = self.connection(id);
        connection.notices = Some(Notices::new(channel, connection.account.clone()));
        connection.doorbells = doorbells;
        Ok(page)
    }

    fn link(
        &mut self,
        id: ConnectionId,
        from: EndpointId,
        to: EndpointId,
        [page]: [OwnedFd; 1],
    ) -> Result<Answer> {
        self.endpoints.check_owner(id, from)?;
        let page = sealed_memory(page)?;
        let gone = || Refusal::new(Errno::ENOENT, "the peer has gone");
        let peer = self.endpoints.owner(to).ok_or_else(gone)?;
        let same_user = self.connections[&id].user.is_same_as(self.connections[&peer].user);
        let doorbell = |of| {
            let (both, _) = self.connections[&of].doorbells.as_ref().ok_or_else(gone)?;
            both[usize::from(!same_user)].try_clone().map_err(Refusal::failed("share a doorbell"))
        };
        let (own, theirs, account) =
            (doorbell(id)?, doorbell(peer)?, self.connection(id).account.clone());
        let notice = Notice::Link { from: Peer { endpoint: from, same_user }, to };
        let notices = self.connection(peer).notices.as_mut().ok_or_else(gone)?;
        notices.pass_on(notice, &[page.as_fd(), own.as_fd()], &account)?;
        Ok((Reply::Peer(Peer { endpoint: to, same_user }), Some(theirs)))
    }
}

fn sealed_memory(fd: OwnedFd) -> Result<OwnedFd> {
    let is_sealed = descriptor::is_sealed_memory(fd.as_fd());
    is_sealed.then_some(fd).ok_or_else(|| Refusal::new(Errno::EINVAL, "that needs a sealed memfd"))
}

/// The daemon's end of an event pipe. The client could make the one that it sent block.
fn own_end(pipe: OwnedFd, user: User) -> Result<File> {
    // The daemon must not write where the client could not.
    if !descriptor::is_writable_pipe(pipe.as_fd()) {
        return Err(Refusal::new(Errno::EINVAL, "events need the write end of a pipe"));
    }
    match descriptor::reopen_pipe(pipe.as_fd()) {
        // As without /proc. This user could stop the daemon anyway.
        Err(_) if user.is_admin() => fcntl(&pipe, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))
            .map(|_| pipe.into())
            .map_err(Refusal::failed("use the pipe")),
        own => own.map_err(Refusal::failed("reopen the pipe through /proc/self/fd")),
    }
}

fn unix_socket(fd: OwnedFd) -> Result<OwnedFd> {
    let is_one = descriptor::is_unix_socket(fd.as_fd());
    is_one.then_some(fd).ok_or_else(|| Refusal::new(Errno::EINVAL, "that needs a Unix socket"))
}

fn receive(connection: &mut Connection) -> io::Result<(Request, Vec<OwnedFd>)> {
    if !connection.greeted {
        let (stamp, _) = connection.channel.try_receive()?;
        version::check(stamp).map_err(io::Error::other)?;
        connection.greeted = true;
    }
    connection.channel.try_receive()
}

pub(crate) fn exactly<const N: usize>(fds: Vec<OwnedFd>) -> Result<[OwnedFd; N]> {
    fds.try_into().map_err(|fds: Vec<_>| {
        let reason = format!("the request carries {} file descriptors, not {N}", fds.len());
        Refusal::new(Errno::EINVAL, reason)
    })
}
