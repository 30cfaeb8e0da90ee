//! A port as the data path sees it.

use std::sync::Arc;

use uhca_pages::counters::{Counter, CounterPage};
use uhca_pages::device::{DevicePage, DevicePort};
use uhca_pages::flows::{Flow, FlowSlot, FlowTable};
use uhca_pages::pending_acks::PendingAcks;
use uhca_pages::shared::Page;
use uhca_wire::{Gid, Mtu};

use crate::QpFaults;

/// A port's live state, and the counters that one endpoint keeps for it.
#[derive(Debug, Clone)]
pub struct Port {
    device: Arc<Page>,
    id: DevicePort,
    is_infiniband: bool,
    counters: Arc<Page>,
    row: usize,
    /// Only the copy in a queue pair's route has these.
    qp_faults: Option<Arc<QpFaults>>,
    /// The low byte is the port's number, and the high byte says whether there are `qp_faults`. So
    /// the data path gets both with the load that it needs for the number.
    fault_key: u16,
}

impl PartialEq for Port {
    /// Two values are equal if they are the same port of the same endpoint.
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.counters, &other.counters) && self.row == other.row
    }
}

impl Port {
    /// `device` is a [`DevicePage`] with such a port, and `counters` a [`CounterPage`].
    /// The port's counts go to `row` of that.
    pub fn new(device: Arc<Page>, id: DevicePort, counters: Arc<Page>, row: usize) -> Self {
        CounterPage(&counters).row(row).label(id);
        let is_infiniband = DevicePage(&device).is_infiniband(id.number);
        Self {
            device,
            id,
            is_infiniband,
            counters,
            row,
            qp_faults: None,
            fault_key: id.number.into(),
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
        DevicePage(&self.device)
    }

    #[inline(always)]
    pub fn is_active(&self) -> bool {
        self.page().is_active(self.id.number)
    }

    #[inline(always)]
    pub fn has_faults(&self) -> bool {
        let [number, has_qp_faults] = self.fault_key.to_le_bytes();
        self.page().has_faults(number) | (has_qp_faults != 0)
    }

    pub fn qp_faults(&self) -> Option<&Arc<QpFaults>> {
        self.qp_faults.as_ref()
    }

    pub fn set_qp_faults(&mut self, faults: Option<Arc<QpFaults>>) {
        self.fault_key = u16::from_le_bytes([self.id.number, faults.is_some().into()]);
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
        CounterPage(&self.counters).row(self.row).add(counter, amount);
    }

    pub fn enter_flow(&self, dlid: u16, pkey: u16, inbound: bool) -> Option<FlowSlot> {
        self.flows().enter(Flow { row: self.row as u16, dlid, pkey, inbound })
    }

    /// The table is shared by all ports of the endpoint.
    #[inline]
    pub fn flows(&self) -> FlowTable<'_> {
        CounterPage(&self.counters).flows()
    }

    /// The list is shared by all ports of the endpoint.
    #[inline]
    pub fn pending_acks(&self) -> PendingAcks<'_> {
        CounterPage(&self.counters).pending_acks()
    }

    /// The greatest of the port's and the QP's chances to lose or corrupt a packet, out of
    /// `PacketFaults::CERTAIN`.
    pub fn injected_loss(&self) -> u32 {
        let of_qp = self.qp_faults().map_or(0, |faults| faults.loss);
        let (_, faults) = self.page().faults(self.id.number);
        faults.loss.max(faults.corrupt).max(of_qp)
    }

    pub fn counted(&self, counter: Counter) -> u64 {
        CounterPage(&self.counters).row(self.row).get(counter)
    }
}
