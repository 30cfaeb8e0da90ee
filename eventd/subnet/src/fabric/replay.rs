//! What has been written to a fabric since its [`Image`](super::image::Image), and how it goes on
//! from there.

use std::time::Instant;

use serde::{Deserialize, Serialize};
use uhca_control::fabric::PortId;
use uhca_wire::mad::attributes::port_info::{CAPABILITY_MASK, M_KEY};
use uhca_wire::mad::attributes::{capability, switch_info};
use uhca_wire::mad::{Mad, class, method, smp};

use super::image::{Block, SavedPortId};
use super::{Fabric, Inconsistent, Output, Packet};
use crate::node::Node;
use crate::port::State;
use crate::sma;

/// A Set that an agent has answered. It is a part of the image's format.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Write {
    arrival: SavedPortId,
    attribute: u16,
    modifier: u32,
    data: Block,
}

impl Write {
    pub(super) fn of(arrival: PortId, mad: &Mad) -> Self {
        let attribute = mad.attribute();
        let modifier = mad.modifier();
        let data = Block(*mad.smp_data());
        Self { arrival: arrival.into(), attribute, modifier, data }
    }
}

impl Fabric {
    pub fn check_port(&self, port: PortId) -> Result<PortId, Inconsistent> {
        let node = self.nodes.get(port.node.0 as usize);
        node.filter(|node| node.has_port(port.number)).map(|_| port).ok_or(Inconsistent(port.node))
    }

    /// Returns the Sets since the last call, which are kept only with [`Self::keeps_writes`].
    pub fn take_writes(&mut self) -> impl ExactSizeIterator<Item = Write> {
        self.writes.drain(..)
    }

    pub fn replay(&mut self, write: Write, now: Instant) -> Result<(), Inconsistent> {
        let at = self.check_port(write.arrival.into())?;
        let mut mad = Mad::new(class::SUBNET, method::SET, write.attribute, write.modifier);
        mad.set(smp::M_KEY, self.port(self.end_port(at)).get(M_KEY));
        mad.0[Mad::DATA..][..write.data.0.len()].copy_from_slice(&write.data.0);
        self.change(at.node, |node, effects| sma::handle(node, at.number, &mad, now, effects));
        self.settle(now);
        Ok(())
    }

    /// Takes every link back to Init. opensm trusts its own copy of a switch's tables, and writes
    /// them all again only if the switch looks as if it had been reset.
    pub fn retrain_all(&mut self, now: Instant) {
        for index in 0..self.cables.len() {
            self.retrain(self.cables[index].ends[0]);
            self.settle(now);
            self.outputs.clear();
        }
    }

    /// Puts back each cable that is out, unless `stays_out` holds for one of its ends.
    pub fn replace_cables(&mut self, stays_out: impl Fn(PortId) -> bool, now: Instant) {
        for index in 0..self.cables.len() {
            let ends = self.cables[index].ends;
            if !ends.into_iter().any(&stays_out) {
                self.set_cable(ends[0], true, now);
            }
        }
    }

    /// Drops the outputs and traps of a replay, which were told when they first happened.
    pub fn end_replay(&mut self) {
        self.outputs.clear();
        self.trapping.clear();
        for node in &mut self.nodes {
            node.traps = Default::default();
        }
    }

    /// The ports that have IsSM.
    pub fn managers(&self) -> impl Iterator<Item = PortId> {
        let is_sm = u64::from(capability::IS_SM);
        self.ports().filter(move |&port| self.port(port).get(CAPABILITY_MASK) & is_sm != 0)
    }

    /// Has the manager on this port sweep, if a link has changed that none has seen to. The trap
    /// comes from its own port, since the routes to it may be what is missing.
    pub fn alert_manager(&mut self, at: PortId) {
        let has_news = |node: &Node| {
            node.switch.as_ref().is_some_and(|it| switch_info::PORT_STATE_CHANGE.get(&it.info) != 0)
        };
        let is_waiting = |port: PortId| port.number != 0 && self.port(port).state() == State::Init;
        if self.nodes.iter().any(has_news) || self.ports().any(is_waiting) {
            let lid = self.port(at).lid();
            let trap = self.nodes[at.node.0 as usize].alert(at.number);
            self.outputs.push_back(Output::Deliver(at, Box::new(Packet::new(lid, lid, trap))));
        }
    }

    fn ports(&self) -> impl Iterator<Item = PortId> {
        (0..).map(uhca_control::fabric::NodeId).zip(&self.nodes).flat_map(|(id, node)| {
            node.port_numbers().map(move |number| PortId { node: id, number })
        })
    }
}
