//! A port as the data path sees it.

use std::sync::Arc;

use uhca_pages::counters::{Counter, CounterPage, CounterRow, ROW_WORDS};
use uhca_pages::device::{DevicePage, DevicePort, PortStatus};
use uhca_pages::flows::{Flow, FlowSlot, FlowTable};
use uhca_pages::pending_acks::PendingAcks;
use uhca_pages::shared::{Page, Part};
use uhca_wire::{Gid, Mtu};

use crate::QpFaults;

/// A port's live state, and the counters that one endpoint keeps for it.
#[derive(Debug, Clone)]
pub struct Port {
    status: Part<2>,
    id: DevicePort,
    is_infiniband: bool,
    counters: Part<ROW_WORDS>,
    row: usize,
    /// Only the copy in a queue pair's route has these.
    qp_faults: Option<Arc<QpFaults>>,
}

impl PartialEq for Port {
    /// Two values are equal if they are the same port of the same endpoint.
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.counters.words(), other.counters.words())
    }
}

impl Port {
    /// `device` is a [`DevicePage`] with such a port, and `counters` a [`CounterPage`].
    /// The port's counts go to `row` of that.
    pub fn new(device: Arc<Page>, id: DevicePort, counters: Arc<Page>, row: usize) -> Self {
        CounterPage(&counters).row(row).label(id);
        let is_infiniband = DevicePage(&device).is_infiniband(id.number);
        Self {
            status: Part::new(device, |page| DevicePage(page).port_status(id.number).0),
            id,
            is_infiniband,
            counters: Part::new(counters, |page| CounterPage(page).row(row).0),
            row,
            qp_faults: None,
        }
    }

    #[inline(always)]
    pub fn is_infiniband(&self) -> bool {
        self.is_infiniband
    }

    #[inline(always)]
    pub fn id(&self) -> DevicePort {
        self.id
    }

    #[inline]
    pub fn number(&self) -> u8 {
        self.id.number
    }

    #[inline]
    pub fn page(&self) -> DevicePage<'_> {
        DevicePage(self.status.page())
    }

    #[inline(always)]
    pub fn is_active(&self) -> bool {
        PortStatus(self.status.words()).is_active()
    }

    /// A number that changes whenever the port's state does.
    #[inline(always)]
    pub fn generation(&self) -> u64 {
        PortStatus(self.status.words()).generation()
    }

    #[inline(always)]
    pub fn has_faults(&self) -> bool {
        PortStatus(self.status.words()).has_faults() || self.qp_faults.is_some()
    }

    pub fn qp_faults(&self) -> Option<&Arc<QpFaults>> {
        self.qp_faults.as_ref()
    }

    pub fn set_qp_faults(&mut self, faults: Option<Arc<QpFaults>>) {
        self.qp_faults = faults;
    }

    /// The index of the port's netdev, or 0 while it has none.
    #[inline]
    pub fn ifindex(&self) -> u32 {
        self.page().ifindex(self.id.number)
    }

    /// Whether the netdev is lo, which is the first in every network namespace.
    pub fn is_loopback(&self) -> bool {
        self.ifindex() == 1
    }

    pub fn has_gid(&self, gid: &Gid) -> bool {
        self.page().has_gid(self.id.number, &gid.0)
    }

    pub fn active_mtu(&self) -> Mtu {
        Mtu::from_code(self.page().active_mtu(self.id.number)).unwrap_or(Mtu::MIN)
    }

    #[inline(always)]
    pub fn count(&self, counter: Counter, amount: u64) {
        CounterRow(self.counters.words()).add(counter, amount);
    }

    pub fn enter_flow(&self, dlid: u16, pkey: u16, inbound: bool) -> Option<FlowSlot> {
        self.flows().enter(Flow { row: self.row as u16, dlid, pkey, inbound })
    }

    /// The table is shared by all ports of the endpoint.
    #[inline]
    pub fn flows(&self) -> FlowTable<'_> {
        CounterPage(self.counters.page()).flows()
    }

    /// The list is shared by all ports of the endpoint.
    #[inline]
    pub fn pending_acks(&self) -> PendingAcks<'_> {
        CounterPage(self.counters.page()).pending_acks()
    }

    /// The greatest of the port's and the QP's chances to lose or corrupt a packet, out of
    /// `PacketFaults::CERTAIN`.
    pub fn injected_loss(&self) -> u32 {
        let of_qp = self.qp_faults().map_or(0, |faults| faults.loss);
        let (_, faults) = self.page().faults(self.id.number);
        faults.loss.max(faults.corrupt).max(of_qp)
    }

    pub fn counted(&self, counter: Counter) -> u64 {
        CounterRow(self.counters.words()).get(counter)
    }
}
