//! Finding the IB CM id or the listener that a datagram is for.

use std::time::Duration;

use uhca_control::cm::{Address, CmEvent, CmEventKind as Kind, Handle, Route};
use uhca_pages::device::DevicePort;
use uhca_wire::cm::{self, IpHeader, Mad, Message, Plain, Rej, Req, SidrRep};
use uhca_wire::{Gid, Path, Psn, Qpn};

use crate::Manager;
use crate::bindings::is_wildcard;
use crate::calls::MAX_IDS;
use crate::ib_cm::{IbCmId, State};
use crate::id::{Id, IdState};
use crate::network::with_qos_of;
use crate::request::{Request, reverse};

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
            return req.primary.local_gid;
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
        let Some(request) = Request::of(&mad.message) else { return Interest::None };
        match self.listener(&request, *back) {
            Some(_) => Interest::Listening,
            None if self.is_serving(request.service_id) => Interest::Serving,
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
        accepted.filter_map(|handle| self.ids.get(&handle)?.service_id()).any(|it| it == service_id)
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
        let offered = match (&mad.message, meant) {
            (Message::Req(req), None) => Some((cm::ABOUT_REQ, req.guid, req.qpn)),
            (Message::Rep(rep), Some(cm_id)) if cm_id.state == State::ReqSent => {
                Some((cm::ABOUT_REP, rep.guid, cm_id.qpn_in(rep)))
            }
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
                let has_no_listener = matches!(&message, Message::Rej(rej) if rej.reason == cm::REJECT_INVALID_SERVICE);
                let may_wait = now < until && self.pending.len() < MAX_PENDING;
                match &mad.message {
                    Message::Req(req)
                        if may_wait && has_no_listener && self.is_serving(req.service_id) =>
                    {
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
                // A request cannot make this side send to a third party.
                if (req.primary.remote_gid.0, req.primary.local_gid.0) != (back.sgid, back.dgid) {
                    return None;
                }
                let offered = self.routes_of(req, back).and_then(|(route, alternate)| {
                    self.offer(route, alternate, (req.flow_control, req.srq), mad)
                });
                offered.err().map(|reason| reject(cm::ABOUT_REQ, reason))
            }
            Message::SidrReq(req) => {
                let status = match self.offer(*back, None, (false, false), mad).err()? {
                    cm::REJECT_CONSUMER => cm::SIDR_REJECTED,
                    _ => cm::SIDR_UNSUPPORTED,
                };
                Some(Message::SidrRep(SidrRep {
                    request_id: theirs,
                    status,
                    qpn: Qpn::default(),
                    service_id: req.service_id,
                    qkey: 0,
                    private: Vec::new(),
                }))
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

    /// Gives the ways back along a REQ's two paths, or the reason to reject it.
    fn routes_of(&self, req: &Req, back: &Route) -> Result<(Route, Option<Route>), u16> {
        let mut record = reverse(req, &req.primary);
        let mut route = with_qos_of(&record, *back);
        if let Some(path) = back.subnet {
            // The datagram's own sender and partition count, whatever it says.
            record.dlid = path.dlid;
            record.pkey = path.pkey;
            route = self.network.route_along(back.device, &record).unwrap_or(route);
        }
        let route = Route { ack_timeout: req.primary.ack_timeout, ..route };
        if req.alternate.local_lid == 0 {
            return Ok((route, None));
        }
        // On Ethernet this fails, as in Linux, which has no netdev for an alternate path.
        let alternate = self.network.route_along(back.device, &reverse(req, &req.alternate));
        let alternate = alternate.ok_or(cm::REJECT_INVALID_ALT_GID)?;
        Ok((route, Some(Route { ack_timeout: req.alternate.ack_timeout, ..alternate })))
    }

    fn listeners(&self, service_id: u64) -> impl Iterator<Item = (Handle, &Id)> {
        let bound = self.bindings.on(service_id).iter().map(|handle| (*handle, &self.ids[handle]));
        bound.filter(|(_, id)| matches!(id.state, IdState::Listening { .. }))
    }

    /// The listener for a request, and the route as it starts from a port of that listener's.
    fn listener(&self, request: &Request, route: Route) -> Option<(Handle, Route)> {
        let header = request.header();
        self.listeners(request.service_id).find_map(|(handle, id)| {
            let own = id.source.filter(|_| id.transport == request.transport)?;
            let hears = match (own.ib, header) {
                (Some(_), _) => {
                    let is_on_port = |it: Route| (it.device, it.port) == (route.device, route.port);
                    route.subnet.is_some() && id.route.is_none_or(is_on_port)
                }
                (None, Some(IpHeader { destination, .. })) => {
                    let has_family =
                        own.ip.is_ipv4() == destination.is_ipv4() || !id.is_afonly(own);
                    own.ip == destination || is_wildcard(own) && has_family
                }
                (None, None) => false,
            };
            let mut ports = self.network.of(&id.devices).filter(|_| hears);
            if route.subnet.is_some() {
                let port = ports.find(|port| port.carries(&route))?;
                // The GID names only the port, so an IP address must be that of its interface.
                let is_here = header.is_none_or(|IpHeader { destination, .. }| {
                    destination.is_loopback() && route.sgid == route.dgid
                        || port.has(destination.into())
                });
                return is_here.then_some((handle, route));
            }
            let Route { device, guid, port, sgid_index, .. } =
                ports.find_map(|port| port.route_from(|gid| gid.0 == route.sgid))?;
            Some((handle, Route { device, guid, port, sgid_index, ..route }))
        })
    }

    /// Hands a request to its listener, or gives the reason to reject it.
    fn offer(
        &mut self,
        route: Route,
        alternate: Option<Route>,
        flags: (bool, bool),
        mad: &Mad,
    ) -> Result<(), u16> {
        let request = Request::of(&mad.message).ok_or(cm::REJECT_INVALID_TRANSPORT)?;
        let found = self.listener(&request, route).filter(|_| request.is_well_formed());
        let Some((listener, route)) = found else {
            // In Linux the service has been found by then, so it is rdma_cm that refuses.
            let is_refused =
                request.header().is_none() && self.listeners(request.service_id).next().is_some();
            return Err(if is_refused { cm::REJECT_CONSUMER } else { cm::REJECT_INVALID_SERVICE });
        };
        let addresses = self.ids[&listener].source.and_then(|it| request.addresses(it, &route));
        let (own, peer) = addresses.ok_or(cm::REJECT_INVALID_SERVICE)?;
        let private = &request.private[if own.ib.is_some() { 0 } else { IpHeader::LEN }..];
        let is_link_local = own.ib.is_none()
            && matches!(own.ip, std::net::IpAddr::V6(ip) if ip.is_unicast_link_local());
        let scope =
            self.network.port(&route).filter(|_| is_link_local).map_or(0, |port| port.ifindex);
        let has_room = self.ids.len() < MAX_IDS;
        let parent = self.ids.get_mut(&listener).ok_or(cm::REJECT_INVALID_SERVICE)?;
        match &mut parent.state {
            IdState::Listening { backlog, unread } if *unread < *backlog && has_room => {
                *unread += 1
            }
            // The peer will ask again.
            _ => return Ok(()),
        }
        let mut id =
            Id::new(parent.owner, parent.port_space, request.transport, parent.devices.clone());
        let local_id = self.new_local_id();
        id.source = Some(Address { scope, ..own });
        id.destination = Some(Address { scope, ..peer });
        id.alternate = alternate;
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
        Ok(())
    }
}
