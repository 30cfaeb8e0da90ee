//! Switches that lose their power, and get it back.

use std::time::Instant;

use uhca_control::fabric::{NodeId, PortId};
use uhca_wire::mad::attributes::port_info::{PORT_PHYSICAL_STATE, PORT_STATE};

use super::Fabric;
use crate::counters::Counter;
use crate::node::Node;
use crate::port::{PhysState, State};

impl Fabric {
    /// Turns a switch off or on. It comes back with no LID, tables or counts.
    pub fn set_power(&mut self, id: NodeId, is_on: bool, now: Instant) {
        let is_new = if is_on { self.powered_off.remove(&id) } else { self.powered_off.insert(id) };
        if !is_new {
            return;
        }
        self.reset(id, now);
        if !is_on {
            let inner = self.port_mut(PortId { node: id, number: 0 });
            inner.set(PORT_STATE, State::Down as u8);
            inner.set(PORT_PHYSICAL_STATE, PhysState::Disabled as u8);
        }
        // All links change before the first trap leaves, as they do at one moment.
        for number in 1..=self.node(id).spec.ports {
            self.retrain(PortId { node: id, number });
        }
        self.edition += 1;
        self.settle(now);
    }

    fn reset(&mut self, id: NodeId, now: Instant) {
        let old = &mut self.nodes[id.0 as usize];
        let mut spec = old.spec.clone();
        for end in &mut spec.end_ports {
            end.lid = 0;
            end.lmc = 0;
        }
        let mut new = Node::new(spec);
        // The counters are kept for their faults, which last.
        for number in old.port_numbers() {
            let counters = &mut new.port_mut(number).counters;
            std::mem::swap(counters, &mut old.port_mut(number).counters);
            Counter::ALL.iter().for_each(|&counter| counters.clear(counter, now));
        }
        for cable in &self.cables {
            for end in cable.ends.iter().filter(|end| end.node == id) {
                new.port_mut(end.number).support(cable.width, cable.speed);
            }
        }
        *old = new;
    }
}
