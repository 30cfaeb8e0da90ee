//! Checks a fault of a node, and has the subnet take its consequences.

use std::time::Instant;

use nix::errno::Errno;
use uhca_control::fabric::{NodeFault, NodeId, PortId};

use super::faults::is_in_range;
use super::subnet::Subnet;
use crate::peer::Scope;
use crate::refusal::{Refusal, Result};

impl Subnet {
    pub fn set_fault(
        &mut self,
        node: NodeId,
        fault: NodeFault,
        scope: Scope,
        now: Instant,
    ) -> Result<()> {
        self.account_flows();
        match fault {
            NodeFault::CableLoss { loss: Some(loss), .. }
            | NodeFault::PortLoss { loss: Some(loss), .. }
                if !is_in_range(loss) =>
            {
                return Err(Refusal::new(Errno::EINVAL, "a chance is out of range"));
            }
            NodeFault::Counter { port, counter, fault } => {
                let key = (self.require_port(node, port)?, counter);
                self.faults.set_counter(&mut self.fabric, key, scope, fault, now);
            }
            NodeFault::CableLoss { port, loss } => {
                let near = self.require_port(node, port)?;
                for end in [near, self.require_peer(near)?] {
                    self.faults.set_loss(&mut self.fabric, end, scope, loss);
                }
            }
            NodeFault::PortLoss { port, loss } => {
                for number in port.map_or(self.fabric.node(node).port_numbers(), |it| it..=it) {
                    let port = self.require_port(node, number)?;
                    self.faults.set_loss(&mut self.fabric, port, scope, loss);
                }
            }
            NodeFault::Cable { port, is_pulled } => {
                let near = self.require_port(node, port)?;
                self.set_pull(near.min(self.require_peer(near)?), scope, is_pulled, now);
                return Ok(());
            }
            NodeFault::Switch { is_down } => self.set_switch(node, scope, is_down, now)?,
        }
        self.changes.is_stale |= scope == Scope::Permanent;
        self.follow_faults(now);
        Ok(())
    }

    fn set_switch(
        &mut self,
        node: NodeId,
        scope: Scope,
        is_down: bool,
        now: Instant,
    ) -> Result<()> {
        let name = self.fabric.node(node).spec.description.clone();
        let refuse = |what| Err(Refusal::new(Errno::EINVAL, format!("{name:?} {what}")));
        if !self.fabric.node(node).is_switch() {
            return refuse("is no switch; `uhca inject cable NODE/PORT down` pulls its cable");
        } else if is_down == self.faults.is_down(node) {
            return refuse(if is_down { "is down already" } else { "is up already" });
        }
        self.faults.set_down(&mut self.fabric, node, scope, is_down, now);
        // The tables that it has lost stay lost, however long the fault lasts.
        self.changes.is_stale = true;
        if is_down != self.faults.is_down(node) {
            return refuse("was taken down by another command, and a script cannot end that");
        }
        Ok(())
    }

    fn require_port(&self, node: NodeId, number: u8) -> Result<PortId> {
        self.fabric.check_port(PortId { node, number }).map_err(|_| {
            let spec = &self.fabric.node(node).spec;
            let reason =
                format!("{:?} has no port {number}; its last is {}", spec.description, spec.ports);
            Refusal::new(Errno::EINVAL, reason)
        })
    }
}
