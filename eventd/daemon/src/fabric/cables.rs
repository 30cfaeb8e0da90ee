//! Pulls cables and puts them back.

use std::time::Instant;

use nix::errno::Errno;
use uhca_control::admin::Cause;
use uhca_control::fabric::PortId;

use super::saved::Change;
use crate::connection::ConnectionId;
use crate::refusal::{Refusal, Result};
use crate::server::Daemon;

impl Daemon {
    pub(crate) fn set_cable(
        &mut self,
        id: ConnectionId,
        node: &str,
        number: u8,
        up: bool,
    ) -> Result<()> {
        let subnet = self.subnet()?;
        let port = PortId { node: subnet.find(node)?, number };
        let ports = subnet.fabric.node(port.node).spec.ports;
        if !(1..=ports).contains(&number) {
            let reason = format!("{node:?} has no port {number}; its last is {ports}");
            return Err(Refusal::new(Errno::EINVAL, reason));
        }
        self.pull(id, port, None, !up)
    }

    /// Pulls a cable for good or while a connection lasts, or ends that. It is in if nobody has
    /// pulled it.
    pub(crate) fn pull(
        &mut self,
        id: ConnectionId,
        port: PortId,
        holder: Option<ConnectionId>,
        pulled: bool,
    ) -> Result<()> {
        self.require_admin(id, "pull or replace a cable")?;
        let subnet = self.subnet()?;
        let peer = subnet.fabric.peer(port).ok_or_else(|| {
            let (node, number) = (&subnet.fabric.node(port.node).spec.description, port.number);
            let reason =
                format!("port {number} of {node:?} has no cable; `uhca fabric show` lists them");
            Refusal::new(Errno::ENOENT, reason)
        })?;
        let pull = (port.min(peer), holder);
        _ = if pulled { subnet.pulls.insert(pull) } else { subnet.pulls.remove(&pull) };
        self.follow_pulls(pull.0);
        Ok(())
    }

    pub(super) fn end_pulls_of(&mut self, id: ConnectionId) {
        let Some(subnet) = &mut self.fabric else { return };
        let ended: Vec<_> = subnet.pulls.iter().filter(|it| it.1 == Some(id)).copied().collect();
        subnet.pulls.retain(|pull| !ended.contains(pull));
        ended.into_iter().for_each(|(port, _)| self.follow_pulls(port));
    }

    fn follow_pulls(&mut self, port: PortId) {
        self.account_flows();
        let Some(subnet) = &mut self.fabric else { return };
        let is_in = subnet.pulls.iter().all(|pull| pull.0 != port);
        let is_pulled_for_good = subnet.pulls.contains(&(port, None));
        subnet.record.append([Change::Cable { end: port.into(), is_in, is_pulled_for_good }]);
        subnet.fabric.set_cable(port, is_in, Instant::now());
        subnet.cause = Cause::Cable;
        self.run_fabric();
        self.update_reach();
        self.fabric.iter_mut().for_each(|subnet| subnet.cause = Cause::Manager);
    }
}
