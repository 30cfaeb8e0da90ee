//! Which packets a queue pair takes.

use uhca_hal::{Arrival, Route};
use uhca_pages::counters::Counter;
use uhca_wire::{Lrh, Operation, QpType, Qpn};

use super::{QpContext, State};
use crate::LrhSource;

#[inline(always)]
fn require(condition: bool, otherwise: Counter) -> Result<(), Counter> {
    if condition { Ok(()) } else { Err(otherwise) }
}

/// Whether a packet has come by the route's port, with its addresses and its partition.
#[inline(always)]
pub(super) fn is_on_route(
    route: &Route,
    qp_type: QpType,
    arrival: &Arrival,
) -> Result<(), Counter> {
    require(route.port.is_active(), Counter::DroppedPortDown)?;
    // The address is checked first: a packet for another port must not count as a bad key here.
    let is_ours = match &arrival.path.lrh {
        None => !route.port.is_infiniband() && has_ip_addresses(route, qp_type, arrival),
        Some(lrh) => has_lids(route, qp_type, arrival, lrh),
    };
    require(is_ours, Counter::DroppedWrongAddress)?;
    require(route.port_cache.admits(arrival.header.pkey), Counter::DroppedBadPkey)
}

#[inline(always)]
fn has_ip_addresses(
    route: &Route,
    qp_type: QpType,
    Arrival { header, path, .. }: &Arrival,
) -> bool {
    if qp_type != QpType::Ud {
        (path.sgid, path.dgid) == (route.path.dgid, route.path.sgid)
    } else if header.destination == Qpn::MULTICAST {
        path.dgid.is_multicast()
    } else {
        route.port.has_gid(&path.dgid)
    }
}

/// Whether the packet's LIDs suit the QP. An Ethernet port has no LID, so there they never do.
#[inline(always)]
fn has_lids(route: &Route, qp_type: QpType, arrival: &Arrival, lrh: &Lrh) -> bool {
    if arrival.header.destination == Qpn::MULTICAST {
        return route.port.is_infiniband();
    }
    route.port_cache.has_lid(lrh.dlid)
        && (!lrh.is_global || route.port.has_gid(&arrival.path.dgid))
        && (qp_type == QpType::Ud || route.path.lrh.is_some_and(|own| own.dlid == lrh.slid))
}

impl QpContext {
    #[inline(always)]
    pub(super) fn admit(&self, arrival: &Arrival) -> Result<(), Counter> {
        require(self.listens_to(arrival), Counter::DroppedUnknownQp)?;
        is_on_route(&self.route, self.init.qp_type, arrival)?;
        let is_from_sender = if let Operation::Datagram { deth, .. } = arrival.header.operation {
            require(deth.qkey == self.attributes.qkey, Counter::DroppedBadQkey)?;
            arrival.source.is_none_or(|source| source == deth.source)
        } else {
            self.is_from_peer(arrival)
        };
        require(is_from_sender, Counter::DroppedWrongAddress)
    }

    /// Whether the QP's state and type suit the packet.
    #[inline(always)]
    pub(super) fn listens_to(&self, Arrival { header, .. }: &Arrival) -> bool {
        // The credit that a UC requester has asked for comes as an ACK.
        let is_credit = || {
            self.init.qp_type == QpType::Uc && matches!(header.operation, Operation::Acknowledge(_))
        };
        !matches!(self.attributes.state, State::Reset | State::Init | State::Error)
            && (header.qp_type == self.init.qp_type.peer() || is_credit())
    }

    #[inline(always)]
    pub(super) fn is_from_peer(&self, arrival: &Arrival) -> bool {
        arrival.source.is_none_or(|source| source == self.attributes.destination)
    }

    #[inline(always)]
    pub(super) fn lrh_source_of(&self, arrival: &Arrival) -> Option<LrhSource> {
        let lrh = arrival.path.lrh?;
        let port_cache = &self.route.port_cache;
        let dlid_path_bits =
            if port_cache.has_lid(lrh.dlid) { lrh.dlid as u8 & port_cache.path_mask } else { 0 };
        Some(LrhSource {
            slid: lrh.slid,
            sl: lrh.sl,
            dlid_path_bits,
            pkey_index: port_cache.pkey_index,
        })
    }
}
