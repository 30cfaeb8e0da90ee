//! The way of a packet through the switches, by LID.

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;
use uhca_control::fabric::{Loss, PortId};
use uhca_pages::faults::PacketFaults;
use uhca_pages::flows::RouteLoss;

use super::Fabric;
use crate::counters::Counter;
use crate::node::{FIRST_MULTICAST_LID, PERMISSIVE_LID};
use crate::port::State;

/// No directed route is longer, so no manager can have set up a longer way.
const MAX_HOPS: usize = 64;

/// Which rules a packet travels under.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Lane {
    /// VL15, which needs only a link.
    Management,
    /// A data packet has this P_Key.
    Data(u16),
}

/// Where a packet was lost, and why.
pub(super) type Lost = (PortId, Loss);

/// The cables that a packet has crossed, each from its near end to its far end.
pub(super) type Hops = SmallVec<[[PortId; 2]; 8]>;

/// Packets, and their bytes with all headers.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Traffic {
    pub packets: u64,
    pub bytes: u64,
}

impl Traffic {
    /// Takes away so many packets of the average size, and returns them.
    fn split_off(&mut self, packets: u64) -> Self {
        let bytes = u128::from(self.bytes) * u128::from(packets) / u128::from(self.packets.max(1));
        let part = Self { packets, bytes: bytes as u64 };
        self.subtract(part);
        part
    }

    fn subtract(&mut self, part: Self) {
        self.packets = self.packets.saturating_sub(part.packets);
        self.bytes = self.bytes.saturating_sub(part.bytes);
    }
}

pub fn is_multicast(lid: u16) -> bool {
    (FIRST_MULTICAST_LID..PERMISSIVE_LID).contains(&lid)
}

impl Fabric {
    /// The entries of the P_Key table of `from`, as a mask, under which a packet for the unicast
    /// `dlid` arrives at the port that has it. Whether that port takes the P_Key is its own affair.
    pub fn reach(&self, from: PortId, dlid: u16) -> u64 {
        let arrives = |pkey| self.walk(from, dlid, Lane::Data(pkey), &mut Hops::new()).is_ok();
        let pkeys = self.port(from).pkeys().iter().enumerate();
        pkeys.filter(|&(_, &pkey)| arrives(pkey)).fold(0, |mask, (index, _)| mask | 1 << index)
    }

    /// The ports of HCAs at which a packet for `dlid`, unicast or multicast, arrives.
    pub fn receivers(&self, from: PortId, dlid: u16, pkey: u16) -> Vec<PortId> {
        let mut ports = if is_multicast(dlid) {
            self.flood(from, dlid, pkey).iter().map(|[_, far]| *far).collect()
        } else {
            Vec::from_iter(self.walk(from, dlid, Lane::Data(pkey), &mut Hops::new()))
        };
        ports.retain(|port| !self.node(port.node).is_switch());
        ports
    }

    /// Returns what the cables lose of the data that goes to the unicast `dlid`.
    pub fn route_loss(&self, from: PortId, dlid: u16) -> RouteLoss {
        let mut hops = Hops::new();
        _ = self.walk(from, dlid, Lane::Management, &mut hops);
        self.loss_over(&hops)
    }

    fn loss_over(&self, hops: &[[PortId; 2]]) -> RouteLoss {
        hops.iter().fold(RouteLoss::default(), |loss, &[_, far]| self.losses.after(loss, far))
    }

    /// As [`Self::receivers`] for a multicast LID, each port with what is lost on the way to it.
    pub fn multicast_receivers(
        &self,
        from: PortId,
        mlid: u16,
        pkey: u16,
    ) -> Vec<(PortId, RouteLoss)> {
        let mut at_switches = FxHashMap::default();
        let mut ports = Vec::new();
        for [near, far] in self.flood(from, mlid, pkey) {
            let before = at_switches.get(&near.node).copied().unwrap_or_default();
            let loss = self.losses.after(before, far);
            if self.node(far.node).is_switch() {
                at_switches.entry(far.node).or_insert(loss);
            } else {
                ports.push((far, loss));
            }
        }
        ports
    }

    /// Enters traffic that went from process to process into the counters along its way. Cables
    /// have `corrupted` a part of it, which several of them share by their chances.
    pub fn account(
        &mut self,
        from: PortId,
        dlid: u16,
        pkey: u16,
        mut traffic: Traffic,
        mut corrupted: Traffic,
    ) {
        if is_multicast(dlid) {
            return self.account_multicast(from, dlid, pkey, traffic);
        }
        let mut hops = Hops::new();
        let outcome = self.walk(from, dlid, Lane::Data(pkey), &mut hops);
        for (index, &[near, far]) in hops.iter().enumerate() {
            self.count(&[[near, far]], false, traffic);
            if corrupted.packets != 0 {
                let ahead = self.loss_over(&hops[index..]).chance;
                let lost = corrupted.split_off(self.losses.share(far, corrupted.packets, ahead));
                self.count_loss((far, Loss::Corrupted), &hops, lost.packets);
                traffic.subtract(lost);
            }
        }
        if let Err(lost) = outcome {
            self.count_loss(lost, &hops, traffic.packets);
        }
    }

    /// A sender does not count the copies that are lost, so each cable's errors follow its chance.
    fn account_multicast(&mut self, from: PortId, mlid: u16, pkey: u16, sent: Traffic) {
        let mut at_nodes = FxHashMap::default();
        for [near, far] in self.flood(from, mlid, pkey) {
            let mut traffic = at_nodes.get(&near.node).copied().unwrap_or(sent);
            self.count(&[[near, far]], true, traffic);
            let lost = self.losses.share(far, traffic.packets, PacketFaults::CERTAIN);
            self.count_loss((far, Loss::Corrupted), &[], traffic.split_off(lost).packets);
            at_nodes.entry(far.node).or_insert(traffic);
        }
    }

    pub(super) fn count(&mut self, hops: &[[PortId; 2]], is_multicast: bool, traffic: Traffic) {
        for &[near, far] in hops {
            self.count_at(near, false, is_multicast, traffic);
            self.count_at(far, true, is_multicast, traffic);
        }
    }

    /// Enters traffic into the counters of one port.
    #[inline]
    pub fn count_at(&mut self, port: PortId, inbound: bool, is_multicast: bool, traffic: Traffic) {
        use Counter::*;
        let (data, packets, kind) = match (inbound, is_multicast) {
            (false, false) => (XmitData, XmitPackets, UnicastXmitPackets),
            (false, true) => (XmitData, XmitPackets, MulticastXmitPackets),
            (true, false) => (RcvData, RcvPackets, UnicastRcvPackets),
            (true, true) => (RcvData, RcvPackets, MulticastRcvPackets),
        };
        let counters = &mut self.port_mut(port).counters;
        counters.add(data, traffic.bytes);
        counters.add(packets, traffic.packets);
        counters.add(kind, traffic.packets);
    }

    pub(super) fn count_loss(&mut self, (port, loss): Lost, hops: &[[PortId; 2]], packets: u64) {
        use Counter::*;
        let came_in = hops.last().is_some_and(|[_, far]| *far == port);
        let counters: &[Counter] = match loss {
            _ if packets == 0 => return,
            Loss::Corrupted => &[RcvErrors, LocalPhysicalErrors],
            Loss::NoRoute => &[RelayErrors, DlidMappingErrors],
            Loss::Loop => &[RelayErrors, LoopingErrors],
            Loss::Partition if came_in => &[RcvConstraintErrors],
            Loss::Partition => &[XmitConstraintErrors],
            Loss::LinkDown | Loss::NotActive if !came_in => &[XmitDiscards, InactiveDiscards],
            _ => return,
        };
        for &counter in counters {
            self.port_mut(port).counters.add(counter, packets);
        }
    }

    /// Sends a packet out of one port, and gives the port at the other end of its cable.
    pub(super) fn cross(&self, near: PortId, lane: Lane, hops: &mut Hops) -> Result<PortId, Lost> {
        let port = self.port(near);
        let far = self.peer(near).filter(|_| port.state() != State::Down);
        let far = far.ok_or((near, Loss::LinkDown))?;
        let Lane::Data(pkey) = lane else {
            hops.push([near, far]);
            return Ok(far);
        };
        require(port.state() == State::Active, (near, Loss::NotActive))?;
        require(port.lets_out(pkey), (near, Loss::Partition))?;
        hops.push([near, far]);
        require(self.port(far).state() >= State::Armed, (far, Loss::NotActive))?;
        require(self.port(far).lets_in(pkey), (far, Loss::Partition))?;
        Ok(far)
    }

    /// Follows a unicast packet, and gives the port by which it enters the node that has `dlid`.
    pub(super) fn walk(
        &self,
        from: PortId,
        dlid: u16,
        lane: Lane,
        hops: &mut Hops,
    ) -> Result<PortId, Lost> {
        let owns = |at: PortId| self.port(self.end_port(at)).has_lid(dlid);
        if owns(from) {
            return Ok(from);
        }
        let is_switch = self.node(from.node).is_switch();
        let mut at = if is_switch { from } else { self.cross(from, lane, hops)? };
        for _ in 0..MAX_HOPS {
            let node = self.node(at.node);
            let exit = if node.is_switch() { node.route(dlid) } else { Some(0) };
            match exit.ok_or((at, Loss::NoRoute))? {
                0 => return require(owns(at), (at, Loss::WrongLid)).map(|()| at),
                number => at = self.cross(PortId { number, ..at }, lane, hops)?,
            }
        }
        Err((at, Loss::Loop))
    }

    /// The cables over which a multicast packet arrives. A switch forwards it only once.
    fn flood(&self, from: PortId, mlid: u16, pkey: u16) -> Hops {
        let mut hops = Hops::new();
        let mut exits = vec![from];
        let mut seen = FxHashSet::default();
        while let Some(near) = exits.pop() {
            let Ok(far) = self.cross(near, Lane::Data(pkey), &mut Hops::new()) else { continue };
            hops.push([near, far]);
            if seen.insert(far.node) {
                let ports = self.node(far.node).multicast_ports(mlid);
                let onward = ports.filter(|&number| number != far.number);
                exits.extend(onward.map(|number| PortId { number, ..far }));
            }
        }
        hops
    }
}

pub(super) fn require(condition: bool, otherwise: Lost) -> Result<(), Lost> {
    condition.then_some(()).ok_or(otherwise)
}
