//! Makes an HCA a device while something uses it. Otherwise it costs no file descriptor or file.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use uhca_control::device::{DeviceId, DeviceInfo};
use uhca_control::fabric::{NodeId, NodeKind, PortId};

use super::saved::Change;
use super::{Subnet, ports};
use crate::connection::ConnectionId;
use crate::device::Hca;
use crate::devices::Devices;
use crate::refusal::{Refusal, Result};
use crate::server::Daemon;

/// How long a device outlasts its last user. A program that only reads the device's files keeps no
/// connection, and counts on [`TREE_STAYS`](uhca_ipc::location::TREE_STAYS).
const LINGER: Duration = uhca_ipc::location::TREE_STAYS.saturating_mul(4);

pub struct Usage {
    pub device: DeviceId,
    /// Connections, and the leases that have the numbers of former ones.
    users: BTreeSet<ConnectionId>,
    /// For `uhca env`, whose programs come and go unannounced.
    is_kept: bool,
    /// When it ends, while it has no user.
    ends: Option<Instant>,
    /// The LIDs that are filled in in its ports' tables of reach, in order.
    pub lids: Vec<u16>,
    /// A process of the last daemon has its page, and has yet to open its context again.
    pub is_reopening: bool,
}

impl Subnet {
    pub(super) fn device_of(&self, node: NodeId) -> Option<DeviceId> {
        self.in_use.get(&node).map(|usage| usage.device)
    }

    pub(super) fn find_hca(&self, name: &str) -> Result<NodeId> {
        let node = self.find(name)?;
        let kind = match self.fabric.node(node).spec.kind {
            NodeKind::Hca => return Ok(node),
            NodeKind::Switch => "switch",
            NodeKind::Router => "router",
        };
        let reason = format!(
            "{name:?} is a {kind}, and programs run on HCAs; `uhca fabric show` lists them"
        );
        Err(Refusal::new(Errno::EINVAL, reason))
    }

    pub(super) fn find_hca_port(&self, node: &str, number: u8) -> Result<PortId> {
        let port = self.fabric.check_port(PortId { node: self.find_hca(node)?, number });
        port.map_err(|_| Refusal::new(Errno::ENOENT, format!("{node:?} has no port {number}")))
    }

    fn add_user(
        &mut self,
        node: NodeId,
        user: ConnectionId,
        all: &mut Devices,
    ) -> Result<DeviceId> {
        let device = match self.device_of(node) {
            Some(device) => device,
            None => self.make_device(node, all)?,
        };
        let usage = self.in_use.entry(node).or_insert_with(|| {
            let (users, is_kept, ends, lids, is_reopening) = Default::default();
            Usage { device, users, is_kept, ends, lids, is_reopening }
        });
        usage.users.insert(user);
        usage.ends = None;
        Ok(device)
    }

    fn make_device(&mut self, id: NodeId, devices: &mut Devices) -> Result<DeviceId> {
        let earlier = self.fabric.nodes()[..id.0 as usize].iter();
        let place = earlier.filter(|node| node.spec.kind == NodeKind::Hca).count();
        let node = self.fabric.node(id);
        let ports = node.port_numbers().map(|number| ports::state_of(node.port(number))).collect();
        let (hca, former) =
            (Hca { node: id, spec: node.spec.clone(), ports }, self.device_ids.get(&id));
        let device = devices.add_hca(former.copied(), format!("uhca_ib{place}"), hca)?;
        if self.device_ids.insert(id, device) != Some(device) {
            self.record.append([Change::Device { node: id.0, id: device.0 }]);
        }
        Ok(device)
    }

    pub(super) fn remove_user(&mut self, user: ConnectionId) {
        for usage in self.in_use.values_mut() {
            if usage.users.remove(&user) && usage.users.is_empty() && !usage.is_kept {
                let ends = *usage.ends.insert(Instant::now() + LINGER);
                self.retire_at.get_or_insert(ends);
            }
        }
    }

    pub(super) fn retire_unused(&mut self, devices: &mut Devices, now: Instant) {
        let has_ended = |usage: &Usage| usage.ends.is_some_and(|time| time <= now);
        for (_, usage) in self.in_use.extract_if(|_, usage| has_ended(usage)) {
            devices.retire_hca(usage.device);
        }
        self.retire_at = self.in_use.values().filter_map(|usage| usage.ends).min();
    }
}

impl Daemon {
    pub(crate) fn use_node(&mut self, id: ConnectionId, name: &str) -> Result<DeviceInfo> {
        let former = self.connection(id).node;
        let subnet = self.fabric.as_mut().ok_or_else(super::not_loaded)?;
        let node = subnet.find_hca(name)?;
        if former.is_some_and(|former| former != node) {
            return Err(Refusal::new(Errno::EBUSY, "the connection is on another HCA already"));
        }
        let device = subnet.add_user(node, id, &mut self.devices)?;
        if self.connection(id).node.replace(node).is_none() {
            self.follow_flows_of(id);
        }
        Ok(self.devices.get_mut(device)?.info.clone())
    }

    /// The HCA that a connection is on.
    pub(crate) fn hca_of(&mut self, id: ConnectionId) -> Option<DeviceId> {
        let node = self.connection(id).node?;
        self.fabric.as_ref()?.device_of(node)
    }

    /// Keeps the connection's HCA a device until the fabric is unloaded.
    pub(crate) fn keep_hca_of(&mut self, id: ConnectionId) {
        let on = self.connection(id).node.zip(self.fabric.as_mut());
        if let Some(usage) = on.and_then(|(node, subnet)| subnet.in_use.get_mut(&node)) {
            usage.is_kept = true;
        }
    }

    /// Call it when a connection or a lease has ended.
    pub(crate) fn release_hca_of(&mut self, id: ConnectionId) {
        let is_over = !self.connections.contains_key(&id) && !self.lifetime.has_lease(id);
        if let Some(subnet) = self.fabric.as_mut().filter(|_| is_over) {
            subnet.remove_user(id);
        }
    }
}
