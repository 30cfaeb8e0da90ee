//! Finding the IB CM id or the listener that a datagram is for.

use std::time::Duration;

use uhca_control::cm::{Address, CmEvent, CmEventKind as Kind, Handle, Route, Transport};
use uhca_pages::device::DevicePort;
use uhca_wire::cm::{self, IpHeader, Mad, Message, Plain, Rej, SidrRep};
use uhca_wire::{Gid, Path, Psn, Qpn};

use crate::Manager;
use crate::bindings::is_wildcard;
use crate::calls::MAX_IDS;
use crate::ib_cm::{IbCmId, State};
use crate::id::{Id, IdState};

/// How long a request waits for a server that is between two listeners. perftest tells its client
/// to connect again before it listens again, and counts on an adapter being slow to make a QP.
const LISTENER_GRACE: Duration = Duration::from_millis(250);
const MAX_PENDING: usize = 1024;

/// A request that nobody listens for yet, and when it is to be rejected.
pub(crate) type PendingRequest = (Duration, Route, Mad);

/// How much a datagram concerns a manager that shares its port with others.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Interest {
    None,
    /// It asks for a service whose next listener may be about to come.
    Serving,
    Listening,
    /// It belongs to an exchange that has begun.
    Known,
}

fn rejection((remote_id, local_id): (u32, u32), about: u8, reason: u16) -> Message {
    Message::Rej(Rej {
        local_id,
        remote_id,
        about,
        information_len: 0,
        reason,
        information: 0,
        private: Vec::new(),
    })
}

/// Gives the sender's communication id, if the message has one, and this side's, or 0.
fn ids_of(mad: &Mad) -> (u32, u32) {
    match &mad.message {
        Message::Req(req) => (req.local_id, 0),
        Message::SidrReq(req) => (req.request_id, 0),
        Message::SidrRep(rep) => (0, rep.request_id),
        Message::Mra(mra) => (mra.local_id, mra.remote_id),
        Message::Rej(rej) => (rej.local_id, rej.remote_id),
        Message::Rep(rep) => (rep.local_id, rep.remote_id),
        Message::Dreq(dreq) => (dreq.local_id, dreq.remote_id),
        Message::Rtu(plain) | Message::Drep(plain) => (plain.local_id, plain.remote_id),
    }
}

impl Manager {
    /// Takes a datagram that came to QP1 along `path`.
    pub fn receive(&mut self, path: &Path, mad: Mad, now: Duration) {
        let mut ports =
            self.network.0.iter().filter(|port| port.active && port.membership.is_none());
        if let Some(route) = ports.find_map(|port| port.route_from(|gid| gid == path.dgid)) {
            let back = Route { dgid: path.sgid.0, traffic_class: path.traffic_class, ..route };
            self.receive_by(back, mad, now);
        }
    }

    /// An InfiniBand datagram need have no GRH. This gives the GID of the port that has sent it from
    /// `slid`, if that is in the message or known from a connection.
    pub fn gid_of_sender(&self, at: DevicePort, slid: u16, mad: &Mad) -> Gid {
        if let Message::Req(req) = &mad.message {
            return req.local_gid;
        }
        let is_to_sender = |route: &Route| {
            (route.device, route.port) == (at.device, at.number)
                && route.subnet.is_some_and(|path| path.dlid == slid)
                && route.dgid != [0; 16]
        };
        let named = self.cm_ids.get(&ids_of(mad).1).into_iter();
        let known = named.chain(self.cm_ids.values()).map(|cm_id| cm_id.route).find(is_to_sender);
        Gid(known.map_or([0; 16], |route| route.dgid))
    }

    /// `back` is as for [`Self::receive_by`].
    pub fn interest_in(&self, back: &Route, mad: &Mad) -> Interest {
        let (theirs, ours) = ids_of(mad);
        if self.cm_ids.contains_key(&ours) || self.by_peer.contains_key(&(Gid(back.dgid), theirs)) {
            return Interest::Known;
        }
        let (service_id, private, transport) = match &mad.message {
            Message::Req(req) if req.transport == 1 => {
                (req.service_id, &req.private, Transport::Uc)
            }
            Message::Req(req) => (req.service_id, &req.private, Transport::Rc),
            Message::SidrReq(req) => (req.service_id, &req.private, Transport::Ud),
            _ => return Interest::None,
        };
        let listener = IpHeader::parse(private).and_then(|(header, _)| {
            let own = Address { ip: header.destination, port: service_id as u16, scope: 0 };
            self.listener((service_id >> 16) as u16, own, transport, *back)
        });
        match listener {
            Some(_) => Interest::Listening,
            None if self.is_serving(service_id) => Interest::Serving,
            None => Interest::None,
        }
    }

    /// Takes a datagram whose sender is at the end of the route `back`.
    pub fn receive_by(&mut self, back: Route, mad: Mad, now: Duration) {
        self.now = now;
        self.dispatch((now + LISTENER_GRACE, back, mad));
    }

    /// Tries the pending requests again, since there is a new listener or the time of one is up.
    pub(crate) fn dispatch_pending(&mut self) {
        for request in std::mem::take(&mut self.pending) {
            self.dispatch(request);
        }
    }

    /// Whether a connection that was made to this service is still in use.
    fn is_serving(&self, service_id: u64) -> bool {
        let accepted = self.by_peer.values().filter_map(|id| self.cm_ids.get(id)?.handle);
        accepted.filter_map(|handle| self.ids.get(&handle)).any(|id| {
            let service = |own: Address| u64::from(id.port_space) << 16 | u64::from(own.port);
            id.source.map(service) == Some(service_id)
        })
    }

    fn dispatch(&mut self, (until, back, mad): PendingRequest) {
        let now = self.now;
        let (theirs, ours) = ids_of(&mad);
        let local_id = if ours == 0 {
            self.by_peer.get(&(Gid(back.dgid), theirs)).copied()
        } else {
            Some(ours)
        };
        // A closed IB CM id is kept only for its `rdma_cm_id`; to the peer it is gone.
        let is_meant = |cm_id: &&IbCmId| {
            cm_id.state != State::Closed
                && cm_id.route.dgid == back.dgid
                && (cm_id.remote_id == theirs || cm_id.remote_id == 0)
        };
        let meant = local_id.and_then(|id| self.cm_ids.get(&id)).filter(is_meant);
        // A peer that offers a QP which is still in a connection has forgotten that one.
        let offered = match (&mad.message, meant.map(|cm_id| cm_id.state)) {
            (Message::Req(req), None) => Some((cm::ABOUT_REQ, req.guid, req.qpn)),
            (Message::Rep(rep), Some(State::ReqSent)) => Some((cm::ABOUT_REP, rep.guid, rep.qpn)),
            _ => None,
        };
        if let Some((about, guid, qpn)) = offered
            && let Some(&stale) = self.by_remote_qp.get(&(guid, qpn.get()))
            && self.cm_ids[&stale].route.dgid == back.dgid
        {
            let message = rejection((theirs, ours), about, cm::REJECT_STALE);
            self.send(&back, Mad { transaction: mad.transaction, message });
            self.with_cm_id(stale, |cm_id| cm_id.disconnect(now));
            return;
        }
        match meant.map(|cm_id| cm_id.local_id) {
            Some(local_id) => _ = self.with_cm_id(local_id, |cm_id| cm_id.receive(mad, now)),
            None => {
                let Some(message) = self.answer_unmatched(&back, (theirs, ours), &mad) else {
                    return;
                };
                let may_wait = now < until && self.pending.len() < MAX_PENDING;
                match &mad.message {
                    Message::Req(req) if may_wait && self.is_serving(req.service_id) => {
                        self.pending.push((until, back, mad))
                    }
                    _ => self.send(&back, Mad { transaction: mad.transaction, message }),
                }
            }
        }
    }

    /// Deals with a message for which there is no IB CM id, and returns the answer if one is due.
    fn answer_unmatched(
        &mut self,
        back: &Route,
        (theirs, ours): (u32, u32),
        mad: &Mad,
    ) -> Option<Message> {
        let reject = |about, reason| rejection((theirs, ours), about, reason);
        match &mad.message {
            Message::Req(req) => {
                let transport = match req.transport {
                    0 => Transport::Rc,
                    1 => Transport::Uc,
                    _ => return Some(reject(cm::ABOUT_REQ, cm::REJECT_INVALID_TRANSPORT)),
                };
                let Path { sgid, dgid, flow_label, traffic_class, hop_limit, .. } =
                    req.reverse_path();
                // A request cannot make this side send to a third party.
                if (sgid.0, dgid.0) != (back.sgid, back.dgid) {
                    return None;
                }
                let mtu = req.mtu.code();
                let ack_timeout = req.ack_timeout;
                let route =
                    Route { mtu, flow_label, traffic_class, hop_limit, ack_timeout, ..*back };
                let offered = self.offer(
                    route,
                    transport,
                    (req.service_id, &req.private),
                    (req.flow_control, req.srq),
                    mad,
                );
                offered.is_none().then(|| reject(cm::ABOUT_REQ, cm::REJECT_INVALID_SERVICE))
            }
            Message::SidrReq(req) => {
                let offered = self.offer(
                    *back,
                    Transport::Ud,
                    (req.service_id, &req.private),
                    (false, false),
                    mad,
                );
                let status = cm::SIDR_UNSUPPORTED;
                let qpn = Qpn::default();
                let service_id = req.service_id;
                let rep = SidrRep {
                    request_id: theirs,
                    status,
                    qpn,
                    service_id,
                    qkey: 0,
                    private: Vec::new(),
                };
                offered.is_none().then_some(Message::SidrRep(rep))
            }
            Message::Rep(_) => Some(reject(cm::ABOUT_REP, cm::REJECT_STALE)),
            Message::Dreq(_) => Some(Message::Drep(Plain {
                local_id: ours,
                remote_id: theirs,
                private: Vec::new(),
            })),
            _ => None,
        }
    }

    /// The listener for an address, and the route as it starts from a port of that listener's.
    fn listener(
        &self,
        port_space: u16,
        address: Address,
        transport: Transport,
        route: Route,
    ) -> Option<(Handle, Route)> {
        self.bindings.on(port_space, address.port).iter().find_map(|handle| {
            let id = &self.ids[handle];
            let own = id.source.filter(|_| {
                matches!(id.state, IdState::Listening { .. }) && id.transport == transport
            })?;
            let has_family = own.ip.is_ipv4() == address.ip.is_ipv4() || !id.is_afonly(own);
            let mut ports = self
                .network
                .of(&id.devices)
                .filter(|_| own.ip == address.ip || is_wildcard(own) && has_family);
            if route.subnet.is_some() {
                // The GID names only the port, so the address must be that of its interface.
                let is_loopback = address.ip.is_loopback() && route.sgid == route.dgid;
                let port = ports.find(|port| port.carries(&route))?;
                return (is_loopback || port.has(address.ip.into())).then_some((*handle, route));
            }
            let Route { device, guid, port, sgid_index, .. } =
                ports.find_map(|port| port.route_from(|gid| gid.0 == route.sgid))?;
            Some((*handle, Route { device, guid, port, sgid_index, ..route }))
        })
    }

    /// Hands a request to its listener. `None` if there is none.
    fn offer(
        &mut self,
        route: Route,
        transport: Transport,
        (service_id, private): (u64, &[u8]),
        flags: (bool, bool),
        mad: &Mad,
    ) -> Option<()> {
        let (header, private) = IpHeader::parse(private)?;
        let port_space = u16::try_from(service_id >> 16).ok()?;
        let own = Address { ip: header.destination, port: service_id as u16, scope: 0 };
        let (listener, route) = self.listener(port_space, own, transport, route)?;
        let is_link_local =
            matches!(own.ip, std::net::IpAddr::V6(ip) if ip.is_unicast_link_local());
        let scope =
            self.network.port(&route).filter(|_| is_link_local).map_or(0, |port| port.ifindex);
        let has_room = self.ids.len() < MAX_IDS;
        let parent = self.ids.get_mut(&listener)?;
        match &mut parent.state {
            IdState::Listening { backlog, unread } if *unread < *backlog && has_room => {
                *unread += 1
            }
            // The peer will ask again.
            _ => return Some(()),
        }
        let peer = Address { ip: header.source.ip(), port: header.source.port(), scope };
        let mut id = Id::new(parent.owner, port_space, transport, parent.devices.clone());
        let local_id = self.new_local_id();
        id.source = Some(Address { scope, ..own });
        id.destination = Some(peer);
        id.route = Some(route);
        id.state = IdState::Connecting(local_id);
        id.unread_by = Some(listener);
        id.is_for_request = true;
        let handle = self.add_id(id);
        let cm_id = IbCmId::passive(handle, route, (local_id, Psn::new(self.random.u32(..))), mad);
        let param = cm_id.param(private, flags);
        self.by_peer.insert((Gid(route.dgid), cm_id.remote_id), local_id);
        self.add_cm_id(cm_id);
        self.emit_event(CmEvent {
            param,
            new_handle: Some(handle),
            ..CmEvent::new(listener, Kind::ConnectRequest, 0)
        });
        Some(())
    }
}
