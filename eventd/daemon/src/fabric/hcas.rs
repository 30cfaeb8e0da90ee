//! Which HCAs are devices. One is while something uses it, and otherwise costs no file.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use uhca_control::fabric::NodeId;
use uhca_pages::device::DeviceId;

use crate::peer::ConnectionId;

/// A device outlasts its last user by so long. A program that only reads the device's files keeps
/// no connection, and counts on [`TREE_STAYS`](uhca_ipc::location::TREE_STAYS).
const LINGER: Duration = uhca_ipc::location::TREE_STAYS.saturating_mul(4);

struct Usage {
    device: DeviceId,
    /// These are connections, and the leases that have the ids of former ones.
    users: BTreeSet<ConnectionId>,
    /// `uhca env` keeps the device, since its programs come and go unannounced.
    is_kept: bool,
    /// While the device has no user, it ends at this time.
    ends: Option<Instant>,
}

/// One of the HCAs that a connection is on.
#[derive(Clone)]
pub struct PlacedHca {
    pub node: NodeId,
    pub device: DeviceId,
    /// The connection's program knows the device by this name.
    pub name: String,
}

#[derive(Default)]
pub struct Hcas {
    in_use: HashMap<NodeId, Usage>,
    nodes: HashMap<DeviceId, NodeId>,
    /// A connection stays on the HCAs that it has first been put on.
    pub by_connection: HashMap<ConnectionId, Vec<PlacedHca>>,
    /// No device ends before this time.
    pub retire_at: Option<Instant>,
}

impl Hcas {
    pub fn device_of(&self, node: NodeId) -> Option<DeviceId> {
        self.in_use.get(&node).map(|usage| usage.device)
    }

    pub fn node_of(&self, device: DeviceId) -> Option<NodeId> {
        self.nodes.get(&device).copied()
    }

    pub fn iter(&self) -> impl Iterator<Item = (NodeId, DeviceId)> {
        self.in_use.iter().map(|(node, usage)| (*node, usage.device))
    }

    pub fn add_user(&mut self, node: NodeId, device: DeviceId, user: ConnectionId) {
        let unused = Usage { device, users: BTreeSet::new(), is_kept: false, ends: None };
        let usage = self.in_use.entry(node).or_insert(unused);
        usage.users.insert(user);
        usage.ends = None;
        self.nodes.insert(device, node);
    }

    /// Adds an HCA that is a device whether or not it is used.
    pub fn add_for_good(&mut self, node: NodeId, device: DeviceId) {
        self.in_use
            .insert(node, Usage { device, users: BTreeSet::new(), is_kept: true, ends: None });
        self.nodes.insert(device, node);
    }

    /// Keeps the connection's HCAs devices until the fabric is unloaded.
    pub fn keep(&mut self, user: ConnectionId) {
        for hca in self.by_connection.get(&user).into_iter().flatten() {
            self.in_use.entry(hca.node).and_modify(|usage| usage.is_kept = true);
        }
    }

    /// Takes note that both a connection and its lease have ended.
    pub fn remove_user(&mut self, user: ConnectionId, now: Instant) {
        for usage in self.in_use.values_mut() {
            if usage.users.remove(&user) && usage.users.is_empty() && !usage.is_kept {
                usage.ends = Some(now + LINGER);
                self.retire_at.get_or_insert(now + LINGER);
            }
        }
    }

    /// Removes and returns the HCAs whose time is up.
    pub fn take_unused(&mut self, now: Instant) -> Vec<(NodeId, DeviceId)> {
        if self.retire_at.is_none_or(|time| now < time) {
            return Vec::new();
        }
        let mut unused = Vec::new();
        for (node, usage) in self.in_use.extract_if(|_, it| it.ends.is_some_and(|time| time <= now))
        {
            self.nodes.remove(&usage.device);
            unused.push((node, usage.device));
        }
        self.retire_at = self.in_use.values().filter_map(|usage| usage.ends).min();
        unused
    }
}
