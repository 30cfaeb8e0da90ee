//! Which packets a queue pair takes.

use uhca_hal::Arrival;
use uhca_pages::counters::Counter;
use uhca_wire::{Lrh, Operation, QpType, Qpn};

use super::{QpContext, State};
use crate::LrhSource;

#[inline(always)]
fn require(condition: bool, otherwise: Counter) -> Result<(), Counter> {
    if condition { Ok(()) } else { Err(otherwise) }
}

impl QpContext {
    #[inline(always)]
    pub(super) fn admit(&self, arrival: &Arrival) -> Result<(), Counter> {
        let Arrival { header, path, source, .. } = arrival;
        let port = &self.route.port;
        let listening = !matches!(self.attributes.state, State::Reset | State::Init | State::Error);
        // The credit that a UC requester has asked for comes as an ACK.
        let is_credit = || {
            self.init.qp_type == QpType::Uc && matches!(header.operation, Operation::Acknowledge(_))
        };
        let is_suited = header.qp_type == self.init.qp_type || is_credit();
        require(listening && is_suited, Counter::DroppedUnknownQp)?;
        require(port.is_active(), Counter::DroppedPortDown)?;
        // The address is checked first: a packet for another port must not count as a bad key here.
        let is_ours = match &path.lrh {
            None => !port.is_infiniband() && self.has_ip_addresses(arrival),
            Some(lrh) => self.has_lids(arrival, lrh),
        };
        require(is_ours, Counter::DroppedWrongAddress)?;
        require(self.route.port_cache.admits(header.pkey), Counter::DroppedBadPkey)?;
        let sender = if let Operation::Datagram { deth, .. } = header.operation {
            require(deth.qkey == self.attributes.qkey, Counter::DroppedBadQkey)?;
            deth.source
        } else {
            self.attributes.destination
        };
        require(source.is_none_or(|source| source == sender), Counter::DroppedWrongAddress)
    }

    #[inline(always)]
    fn has_ip_addresses(&self, Arrival { header, path, .. }: &Arrival) -> bool {
        if self.init.qp_type != QpType::Ud {
            (path.sgid, path.dgid) == (self.route.path.dgid, self.route.path.sgid)
        } else if header.destination == Qpn::MULTICAST {
            path.dgid.is_multicast()
        } else {
            self.route.port.has_gid(&path.dgid)
        }
    }

    /// Whether the packet's LIDs suit the QP. An Ethernet port has no LID, so there they never do.
    #[inline(always)]
    fn has_lids(&self, Arrival { header, path, .. }: &Arrival, lrh: &Lrh) -> bool {
        let route = &self.route;
        if header.destination == Qpn::MULTICAST {
            return route.port.is_infiniband();
        }
        route.port_cache.has_lid(lrh.dlid)
            && (!lrh.is_global || route.port.has_gid(&path.dgid))
            && (self.init.qp_type == QpType::Ud
                || route.path.lrh.is_some_and(|own| own.dlid == lrh.slid))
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
