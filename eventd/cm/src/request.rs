//! Between an id and the REQ or SIDR_REQ that starts its connection.

use std::net::SocketAddr;

use uhca_control::cm::{Address, ConnParam, IbAddress, Route, Transport};
use uhca_wire::cm::{self, IpHeader, Message, PERMISSIVE_LID, Req, ReqPath, SidrReq};
use uhca_wire::mad::sa::PathRecord;
use uhca_wire::{Gid, Mtu, Psn, Qpn};

use crate::ib_cm::{MAX_RETRIES, RESPONSE_TIMEOUT};
use crate::id::Id;
use crate::{Error, require};

/// Makes the request of an id whose route has been resolved.
pub(crate) fn compose(
    id: &Id,
    local_id: u32,
    starting_psn: Psn,
    param: &ConnParam,
) -> Result<Message, Error> {
    let (Some(route), Some(source), Some(destination)) =
        (id.route_with_options(), id.source, id.destination)
    else {
        return Err(Error(libc::EINVAL, "the route has not been resolved"));
    };
    let private = if source.ib.is_some() {
        param.private.clone()
    } else {
        let source = SocketAddr::new(source.ip, source.port);
        IpHeader { source, destination: destination.ip }.emit(&param.private)
    };
    let service_id = destination.service_id(id.port_space);
    let pkey = route.pkey();
    let (transport, extended_transport) = match id.transport {
        Transport::Ud => {
            let fits = private.len() <= SidrReq::PRIVATE_LEN;
            require(fits, "more than 180 bytes of private data, or 216 with AF_IB")?;
            return Ok(Message::SidrReq(SidrReq {
                request_id: local_id,
                pkey,
                service_id,
                private,
            }));
        }
        Transport::Rc => (cm::SERVICE_RC, 0),
        Transport::Uc => (cm::SERVICE_UC, 0),
        Transport::XrcSend => (cm::SERVICE_EXTENDED, cm::EXTENDED_XRC),
        Transport::XrcRecv => return Err(Error(libc::EINVAL, "an XRC receiver can only accept")),
    };
    let fits = private.len() <= Req::PRIVATE_LEN;
    require(fits, "more than 56 bytes of private data, or 92 with AF_IB")?;
    // An XRC sender has no responder, so its peer gets nothing that concerns a requester.
    let for_requester = |value: u8| if id.transport == Transport::XrcSend { 0 } else { value };
    Ok(Message::Req(Req {
        local_id,
        service_id,
        guid: route.guid,
        qpn: Qpn::new(param.qpn),
        responder_resources: for_requester(param.responder_resources),
        initiator_depth: param.initiator_depth,
        remote_response_timeout: RESPONSE_TIMEOUT,
        transport,
        extended_transport,
        flow_control: param.flow_control,
        starting_psn,
        local_response_timeout: RESPONSE_TIMEOUT,
        retry_count: for_requester(param.retry_count.min(7)),
        pkey,
        mtu: Mtu::from_code(route.mtu).unwrap_or(Mtu::MIN),
        rnr_retry_count: for_requester(param.rnr_retry_count.min(7)),
        max_retries: MAX_RETRIES,
        srq: param.srq && id.transport != Transport::XrcSend,
        primary: path_of(&route),
        // Linux sends one only for its own modules: it ignores a program's alternate record.
        alternate: ReqPath::default(),
        private,
    }))
}

fn path_of(route: &Route) -> ReqPath {
    ReqPath {
        local_lid: route.subnet.map_or(PERMISSIVE_LID, |path| path.slid),
        remote_lid: route.subnet.map_or(PERMISSIVE_LID, |path| path.dlid),
        local_gid: Gid(route.sgid),
        remote_gid: Gid(route.dgid),
        flow_label: route.flow_label,
        rate: route.rate(),
        traffic_class: route.traffic_class,
        hop_limit: route.hop_limit,
        sl: route.subnet.map_or(0, |path| path.sl),
        is_subnet_local: route.hop_limit <= 1,
        ack_timeout: route.ack_timeout,
    }
}

/// Gives the way back along one of a REQ's paths.
pub(crate) fn reverse(req: &Req, path: &ReqPath) -> PathRecord {
    PathRecord {
        service_id: req.service_id,
        dgid: path.local_gid,
        sgid: path.remote_gid,
        dlid: path.local_lid,
        slid: path.remote_lid,
        flow_label: path.flow_label,
        hop_limit: path.hop_limit,
        traffic_class: path.traffic_class,
        pkey: req.pkey,
        sl: path.sl,
        mtu: req.mtu.code(),
        rate: path.rate,
        packet_life: path.ack_timeout.saturating_sub(1),
    }
}

/// What a REQ and a SIDR_REQ have in common, as their receiver sees it.
pub(crate) struct Request<'a> {
    /// This is what the listener must have.
    pub transport: Transport,
    pub service_id: u64,
    pub private: &'a [u8],
}

impl<'a> Request<'a> {
    /// `None` for any other message, and for a transport that uhca lacks.
    pub fn of(message: &'a Message) -> Option<Self> {
        let (transport, service_id, private) = match message {
            Message::Req(req) => {
                let transport = match (req.transport, req.extended_transport) {
                    (cm::SERVICE_RC, _) => Transport::Rc,
                    (cm::SERVICE_UC, _) => Transport::Uc,
                    (cm::SERVICE_EXTENDED, cm::EXTENDED_XRC) => Transport::XrcRecv,
                    _ => return None,
                };
                (transport, req.service_id, &req.private)
            }
            Message::SidrReq(req) => (Transport::Ud, req.service_id, &req.private),
            _ => return None,
        };
        Some(Self { transport, service_id, private })
    }

    pub fn header(&self) -> Option<IpHeader> {
        IpHeader::parse(self.private).map(|(header, _)| header)
    }

    /// Linux reads the first byte as the version of the IP header even for `AF_IB`, and refuses
    /// all but 0.
    pub fn is_well_formed(&self) -> bool {
        self.private.first().is_none_or(|&version| version == 0)
    }

    /// Gives the new id's own address and its peer's, in the family of the listener's address.
    pub fn addresses(&self, listener: Address, route: &Route) -> Option<(Address, Address)> {
        if listener.ib.is_none() {
            let IpHeader { source, destination } = self.header()?;
            let own = Address::new(destination, self.service_id as u16);
            return Some((own, Address::new(source.ip(), source.port())));
        }
        if self.transport == Transport::Ud {
            // A SIDR_REQ has no path.
            return Some((listener, listener.wildcard()));
        }
        let peer =
            IbAddress { pkey: route.pkey(), flow_info: route.flow_label, ..Default::default() };
        let own = IbAddress { service_id: self.service_id, service_mask: u64::MAX, ..peer };
        Some((Address::of_gid(Gid(route.sgid), own), Address::of_gid(Gid(route.dgid), peer)))
    }
}
