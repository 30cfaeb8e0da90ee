//! A port as the data path sees it.

use std::sync::Arc;

use uhca_control::bequests::Bequests;
use uhca_control::counters::{Counter, CounterPage};
use uhca_control::device::{DeviceId, DevicePage};
use uhca_control::flows::{Flow, FlowTable, Place};
use uhca_ipc::shared::Page;
use uhca_wire::{Gid, Mtu};

/// A port's live state, and the counters that one endpoint keeps for it.
#[derive(Debug, Clone)]
pub struct Port {
    device: Arc<Page>,
    number: u8,
    is_infiniband: bool,
    counters: Arc<Page>,
    row: usize,
}

impl PartialEq for Port {
    /// The same port of the same endpoint.
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.counters, &other.counters) && self.row == other.row
    }
}

impl Port {
    /// `device` is a [`DevicePage`] with such a port, and `counters` a [`CounterPage`].
    pub fn new(device: Arc<Page>, number: u8, counters: Arc<Page>, row: usize) -> Self {
        let is_infiniband = DevicePage(&device).is_infiniband(number);
        Self { device, number, is_infiniband, counters, row }
    }

    #[inline(always)]
    pub fn is_infiniband(&self) -> bool {
        self.is_infiniband
    }

    pub fn device(&self) -> DeviceId {
        CounterPage(&self.counters).row(self.row).device()
    }

    #[inline]
    pub fn number(&self) -> u8 {
        self.number
    }

    #[inline]
    pub fn page(&self) -> DevicePage<'_> {
        DevicePage(&self.device)
    }

    #[inline(always)]
    pub fn is_active(&self) -> bool {
        self.page().is_active(self.number)
    }

    #[inline(always)]
    pub fn has_faults(&self) -> bool {
        self.page().has_faults(self.number)
    }

    /// The index of the port's netdev, or 0 while it has none.
    #[inline]
    pub fn ifindex(&self) -> u32 {
        self.page().ifindex(self.number)
    }

    /// Whether the netdev is lo, which is the first in every network namespace.
    pub fn is_loopback(&self) -> bool {
        self.ifindex() == 1
    }

    pub fn has_gid(&self, gid: &Gid) -> bool {
        self.page().has_gid(self.number, &gid.0)
    }

    pub fn active_mtu(&self) -> Mtu {
        Mtu::from_code(self.page().active_mtu(self.number)).unwrap_or(Mtu::MIN)
    }

    #[inline(always)]
    pub fn count(&self, counter: Counter, amount: u64) {
        CounterPage(&self.counters).row(self.row).add(counter, amount);
    }

    pub(crate) fn enter_flow(&self, dlid: u16, pkey: u16, inbound: bool) -> Option<Place> {
        self.flows().enter(Flow { row: self.row as u16, dlid, pkey, inbound })
    }

    /// Those of all the endpoint's ports.
    #[inline]
    pub fn flows(&self) -> FlowTable<'_> {
        CounterPage(&self.counters).flows()
    }

    /// Those of all the endpoint's ports.
    #[inline]
    pub fn bequests(&self) -> Bequests<'_> {
        CounterPage(&self.counters).bequests()
    }

    /// The chance that injected faults lose a packet, out of `PacketFaults::CERTAIN`.
    pub fn injected_loss(&self) -> u32 {
        self.page().faults(self.number).1.loss
    }

    /// The same for one port in all processes.
    #[inline]
    pub fn identity(&self) -> u64 {
        CounterPage(&self.counters).row(self.row).identity()
    }

    pub fn counted(&self, counter: Counter) -> u64 {
        CounterPage(&self.counters).row(self.row).get(counter)
    }
}
