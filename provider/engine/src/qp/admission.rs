//! Which packets a queue pair takes.

use uhca_control::counters::Counter;
use uhca_hal::Arrival;
use uhca_wire::{Lrh, Operation, Qpn, Service};

use super::{Qp, State};
use crate::Origin;

#[inline(always)]
fn require(condition: bool, otherwise: Counter) -> Result<(), Counter> {
    if condition { Ok(()) } else { Err(otherwise) }
}

impl Qp {
    #[inline(always)]
    pub(super) fn admit(&self, arrival: &Arrival) -> Result<(), Counter> {
        let (Arrival { header, path, source, .. }, port) = (arrival, &self.route.port);
        let listening = !matches!(self.attributes.state, State::Reset | State::Init | State::Error);
        // The credit that a UC requester has asked for comes as an ACK.
        let is_credit = || {
            self.setup.service == Service::Uc
                && matches!(header.operation, Operation::Acknowledge(_))
        };
        let is_suited = header.service == self.setup.service || is_credit();
        require(listening && is_suited, Counter::DroppedUnknownQp)?;
        require(port.is_active(), Counter::DroppedPortDown)?;
        // First, since a packet for another port says nothing of this one's keys.
        let is_ours = match &path.lrh {
            None => !port.is_infiniband() && self.has_ip_addresses(arrival),
            Some(lrh) => self.has_lids(arrival, lrh),
        };
        require(is_ours, Counter::DroppedWrongAddress)?;
        require(self.route.seat.admits(header.pkey), Counter::DroppedBadPkey)?;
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
        if self.setup.service != Service::Ud {
            (path.sgid, path.dgid) == (self.route.path.dgid, self.route.path.sgid)
        } else if header.destination == Qpn::MULTICAST {
            path.dgid.is_multicast()
        } else {
            self.route.port.has_gid(&path.dgid)
        }
    }

    /// An Ethernet port has no LID, so this is false there.
    #[inline(always)]
    fn has_lids(&self, Arrival { header, path, .. }: &Arrival, lrh: &Lrh) -> bool {
        let route = &self.route;
        if header.destination == Qpn::MULTICAST {
            return route.seat.has_lid(lrh.exit);
        }
        route.seat.has_lid(lrh.dlid)
            && (!lrh.is_global || route.port.has_gid(&path.dgid))
            && (self.setup.service == Service::Ud
                || route.path.lrh.is_some_and(|own| own.dlid == lrh.slid))
    }

    #[inline(always)]
    pub(super) fn origin_of(&self, arrival: &Arrival) -> Option<Origin> {
        let (lrh, seat) = (arrival.path.lrh?, &self.route.seat);
        let dlid_path_bits =
            if seat.has_lid(lrh.dlid) { lrh.dlid as u8 & seat.path_mask } else { 0 };
        Some(Origin { slid: lrh.slid, sl: lrh.sl, dlid_path_bits, pkey_index: seat.pkey_index })
    }

    /// Whether this is the copy of a multicast packet that is meant for the queue pair's port.
    pub(crate) fn hears(&mut self, arrival: &Arrival) -> bool {
        self.follow_port();
        match &arrival.path.lrh {
            None => !self.route.port.is_infiniband(),
            Some(lrh) => self.has_lids(arrival, lrh),
        }
    }
}
