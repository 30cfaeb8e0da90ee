//! The daemon's side of the control protocol.

use std::collections::BTreeSet;
use std::os::fd::{AsFd, OwnedFd};

use nix::errno::Errno;
use nix::sys::socket::AddressFamily::Unix;
use uhca_control::device::{DeviceId, DeviceInfo};
use uhca_control::directory::EndpointId;
use uhca_control::message::{ContextId, Notice, Peer, Reply, Request};
use uhca_control::restart::Told;
use uhca_ipc::channel::Channel;
use uhca_link::queue::EventQueue;
use uhca_link::route::Lookup;
use uhca_wire::{DEFAULT_HOP_LIMIT, Gid};

use crate::audience::EventSocket;
use crate::client_fd::{ClientFd, exactly};
use crate::connection::{Connection, ConnectionId, Notices};
use crate::refusal::{Refusal, Result};
use crate::server::Daemon;
use crate::shares::Resource;
use crate::watch::Wake;

const MAX_CONTEXTS: usize = 65_536;

/// A reply, and the page that goes with it.
pub(crate) type Answer = (Reply, Option<OwnedFd>);

impl Daemon {
    fn has_gid(&self, gid: [u8; 16]) -> bool {
        let mut ports = self.devices.iter().flat_map(|device| device.ports());
        ports.any(|port| port.gids().any(|(_, own)| own == gid))
    }

    pub(crate) fn connection(&mut self, id: ConnectionId) -> &mut Connection {
        self.connections.get_mut(&id).expect("a connection outlives the registration of its socket")
    }

    /// Brings a device up to date with every link change that has been announced or asked for.
    pub(crate) fn refresh(&mut self, device: DeviceId) {
        self.follow_links();
        self.refresh_hca(device);
    }

    pub(crate) fn answer(
        &mut self,
        id: ConnectionId,
        request: Request,
        fds: Vec<ClientFd>,
    ) -> Result<Answer> {
        let reply = match request {
            Request::ListDevices => {
                Reply::Devices(self.devices.iter().map(|device| device.info.clone()).collect())
            }
            Request::OpenContext { context, device } => {
                let [socket] = exactly(fds)?;
                self.devices.get_mut(device)?;
                return Ok((Reply::Done, Some(self.open_context(id, context, device, socket)?)));
            }
            Request::CloseContext { context } => {
                let unknown = || Refusal::new(Errno::ENOENT, "that context is not open");
                let device = self.connection(id).contexts.remove(&context).ok_or_else(unknown)?;
                self.connection(id).event_sockets.pop();
                self.devices.close_context(device, (id, context));
                Reply::Done
            }
            Request::Attach => return Ok((Reply::Done, Some(self.attach(id, fds)?))),
            Request::AddEndpoint { endpoint } => {
                let [counters] = exactly(fds)?;
                if self.connection(id).doorbells.is_none() {
                    return Err(Refusal::new(Errno::EPROTO, "the connection is not attached"));
                }
                let (client, is_trusted) = ((id, &self.connections[&id]), self.is_trusted(id));
                self.endpoints.add(client, endpoint, counters.as_fd(), is_trusted)?;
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
                self.ask_for_inventory(id, ConnectionId(connection), socket.socket(Unix)?)?;
                Reply::Done
            }
            Request::Locate { gid } => Reply::Local(self.has_gid(gid)),
            Request::FindNeighbour { dgid, .. } if self.has_gid(dgid) => {
                Reply::Neighbour(Some(DEFAULT_HOP_LIMIT))
            }
            Request::FindNeighbour { ifindex, sgid, dgid, solicit } => {
                let (source, destination) = (Some(Gid(sgid).ip()), Gid(dgid).ip());
                self.routes
                    .find_neighbour(id, Lookup { destination, source, ifindex, solicits: solicit });
                Reply::Neighbour(None)
            }
            Request::Listen { endpoint, what } => return self.listen(id, endpoint, what),
            Request::ForceWire => {
                self.force_wire(id, true);
                Reply::Done
            }
            Request::OpenAdopted { name, told } => {
                let [socket] = exactly(fds)?;
                return self.open_adopted(id, &name, &told, socket);
            }
            Request::Refresh => {
                let open: BTreeSet<_> = self.connection(id).contexts.values().copied().collect();
                open.into_iter().for_each(|device| self.refresh(device));
                Reply::Done
            }
            Request::LoadFabric => {
                let [parcel] = exactly(fds)?;
                self.load_fabric(id, parcel.sealed_memory()?)?;
                self.lifetime.is_released = false;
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

    fn open_adopted(
        &mut self,
        id: ConnectionId,
        name: &str,
        told: &[Told],
        socket: ClientFd,
    ) -> Result<Answer> {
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
        let page = self.open_context(id, ContextId(0), device, socket)?;
        self.devices.own_or_adopted(device)?.catch_up((id, ContextId(0)), told);
        self.connection(id).adopted = true;
        Ok((Reply::Adopted { ports, followed }, Some(page)))
    }

    pub(crate) fn open_context(
        &mut self,
        id: ConnectionId,
        context: ContextId,
        device: DeviceId,
        socket: ClientFd,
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
        let wake = Wake::RoomForEvents(device, id, context);
        let socket = EventSocket::new(socket.socket(Unix)?, &self.watcher, wake);
        // Before the context joins, so that it hears of nothing that happened before it opened.
        self.refresh(device);
        let opened = self.devices.own_or_adopted(device)?;
        let page =
            opened.page_fd().try_clone_to_owned().map_err(Refusal::failed("share a page"))?;
        self.devices.open_context(device, (id, context), EventQueue::new(socket));
        self.connection(id).contexts.insert(context, device);
        self.connection(id).event_sockets.push(claim);
        self.extend_reach_to(device);
        Ok(page)
    }

    /// A client asks again if it had no file descriptor or memory for the page.
    fn attach(&mut self, id: ConnectionId, mut fds: Vec<ClientFd>) -> Result<OwnedFd> {
        let doorbells = (fds.len() > 1).then(|| exactly(fds.split_off(1))).transpose()?;
        let [socket] = exactly(fds)?;
        let socket = socket.socket(Unix)?;
        let doorbells = match doorbells {
            Some([own, others]) => {
                let claim = self.connection(id).account.claim(Resource::Files, 2)?;
                Some(([own.sealed_memory()?, others.sealed_memory()?], claim))
            }
            None => None,
        };
        let page = (self.endpoints.directory_fd().try_clone_to_owned())
            .map_err(Refusal::failed("share a page"))?;
        let channel = (self.watcher.watch(Channel::on(socket), Wake::RoomForNotices(id)))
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
        [page]: [ClientFd; 1],
    ) -> Result<Answer> {
        self.endpoints.check_owner(id, from)?;
        let page = page.sealed_memory()?;
        let gone = || Refusal::new(Errno::ENOENT, "the peer has gone");
        let peer = self.endpoints.owner(to).ok_or_else(gone)?;
        let users = [id, peer].map(|it| self.connections[&it].user);
        let same_user = users[0].is_same_as(users[1]);
        let doorbell = |of| {
            let (both, _) = self.connections[&of].doorbells.as_ref().ok_or_else(gone)?;
            both[usize::from(!same_user)].try_clone().map_err(Refusal::failed("share a doorbell"))
        };
        let (own, theirs, account) =
            (doorbell(id)?, doorbell(peer)?, self.connection(id).account.clone());
        let notice =
            Notice::Link { from: Peer { endpoint: from, user: users[0].id(), same_user }, to };
        let notices = self.connection(peer).notices.as_mut().ok_or_else(gone)?;
        notices.pass_on(notice, &[page.as_fd(), own.as_fd()], &account)?;
        Ok((Reply::Peer(Peer { endpoint: to, user: users[1].id(), same_user }), Some(theirs)))
    }
}
