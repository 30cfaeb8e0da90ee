//! The faults that have been injected into a subnet, each with how long it lasts.

use std::time::Instant;

use serde::{Deserialize, Serialize};
use uhca_control::fabric::{NodeId, PortId, PortLoss};
use uhca_control::port_counters::{Counter, CounterFault};
use uhca_pages::faults::PacketFaults;
use uhca_subnet::fabric::image::SavedPortId;
use uhca_subnet::fabric::{Fabric, Inconsistent};

use crate::peer::{ConnectionId, Scope};
use crate::scoped::Scoped;

#[derive(Default)]
pub struct Faults {
    counters: Scoped<(PortId, Counter), CounterFault>,
    losses: Scoped<PortId, PortLoss>,
    switches_down: Scoped<NodeId, ()>,
}

/// This is a part of the fabric's file.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct SavedFaults {
    counters: Vec<(SavedPortId, Counter, CounterFault)>,
    losses: Vec<(SavedPortId, PortLoss)>,
    /// Each switch that is down, and whether it stays so when its connection has ended.
    switches_down: Vec<(u32, bool)>,
}

pub fn is_in_range(loss: PortLoss) -> bool {
    loss.data.max(loss.mads) <= PacketFaults::CERTAIN
}

impl Faults {
    pub fn set_counter(
        &mut self,
        fabric: &mut Fabric,
        key: (PortId, Counter),
        scope: Scope,
        fault: Option<CounterFault>,
        now: Instant,
    ) {
        self.counters.set(key, scope, fault);
        self.apply_counter(fabric, key, now);
    }

    fn apply_counter(&self, fabric: &mut Fabric, (port, counter): (PortId, Counter), now: Instant) {
        let counters = &mut fabric.port_mut(port).counters;
        let fault = self.counters.get((port, counter));
        counters.inject(counter, fault, counters.counted(counter), now);
    }

    pub fn set_loss(
        &mut self,
        fabric: &mut Fabric,
        port: PortId,
        scope: Scope,
        loss: Option<PortLoss>,
    ) {
        self.losses.set(port, scope, loss);
        fabric.set_loss(port, self.losses.get(port));
    }

    pub fn is_down(&self, switch: NodeId) -> bool {
        self.switches_down.get(switch).is_some()
    }

    pub fn set_down(
        &mut self,
        fabric: &mut Fabric,
        switch: NodeId,
        scope: Scope,
        is_down: bool,
        now: Instant,
    ) {
        self.switches_down.set(switch, scope, is_down.then_some(()));
        fabric.set_power(switch, !self.is_down(switch), now);
    }

    /// Ends a connection's faults, and says whether that concerns the way of any packet.
    pub fn end(&mut self, fabric: &mut Fabric, connection: ConnectionId, now: Instant) -> bool {
        for key in self.counters.end(connection) {
            self.apply_counter(fabric, key, now);
        }
        let ports = self.losses.end(connection);
        for &port in &ports {
            fabric.set_loss(port, self.losses.get(port));
        }
        let switches = self.switches_down.end(connection);
        for &switch in &switches {
            fabric.set_power(switch, !self.is_down(switch), now);
        }
        !ports.is_empty() || !switches.is_empty()
    }

    pub fn saved(&self) -> SavedFaults {
        let counters = self.counters.permanent();
        let lasting: Vec<_> = self.switches_down.permanent().map(|(node, ())| node).collect();
        let switches = self.switches_down.keys().map(|node| (node.0, lasting.contains(&node)));
        SavedFaults {
            counters: counters.map(|((port, counter), it)| (port.into(), counter, it)).collect(),
            losses: self.losses.permanent().map(|(port, loss)| (port.into(), loss)).collect(),
            switches_down: switches.collect(),
        }
    }
}

impl SavedFaults {
    /// Turns off the switches that were off in the image, before later changes are replayed.
    pub fn turn_off(&self, fabric: &mut Fabric, now: Instant) -> Result<(), Inconsistent> {
        for &(node, _) in &self.switches_down {
            let inner = fabric.check_port(PortId { node: NodeId(node), number: 0 })?;
            fabric.set_power(inner.node, false, now);
        }
        Ok(())
    }

    /// All counters start from zero in a new daemon, and so each of their faults starts again.
    pub fn restore(self, fabric: &mut Fabric, now: Instant) -> Result<Faults, Inconsistent> {
        let mut faults = Faults::default();
        for (node, lasts) in self.switches_down {
            faults.set_down(fabric, NodeId(node), Scope::Permanent, lasts, now);
        }
        for (port, counter, fault) in self.counters {
            let port = fabric.check_port(port.into())?;
            faults.set_counter(fabric, (port, counter), Scope::Permanent, Some(fault), now);
        }
        for (port, loss) in self.losses {
            let port = fabric.check_port(port.into())?;
            if !is_in_range(loss) {
                return Err(Inconsistent(port.node));
            }
            faults.set_loss(fabric, port, Scope::Permanent, Some(loss));
        }
        Ok(faults)
    }
}
