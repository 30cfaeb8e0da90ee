//! Tells the data path where the fabric takes its packets.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use uhca_control::device::DeviceId;
use uhca_control::directory::EndpointId;
use uhca_control::fabric::{NodeId, PortId};
use uhca_control::message::{GroupSender, Member};
use uhca_subnet::port::Port;
use uhca_wire::mad::attributes::port_info::LMC;

use super::Subnet;
use super::usage::Usage;
use crate::devices::Devices;
use crate::server::Daemon;

/// So many ways are worked out again after each change. More wait for [`DELAY`], since a manager
/// makes thousands of changes in a row.
const FEW_WAYS: usize = 256;
const DELAY: Duration = Duration::from_millis(10);

/// How current the tables are.
#[derive(Default)]
pub struct Reach {
    /// The fabric's, when they were filled.
    edition: Option<u64>,
    /// How many entries were worked out then.
    ways: usize,
    pub due: Option<Instant>,
    /// The HCAs of the last daemon on which no context has been opened since. Their processes
    /// receive all the same.
    pub awaited: BTreeSet<NodeId>,
}

fn lids_of(port: &Port) -> impl Iterator<Item = u16> + use<> {
    let (lid, mask) = (port.lid(), (1 << port.get(LMC)) - 1);
    (lid & !mask..=lid | mask).filter(move |_| lid != 0)
}

impl Subnet {
    /// Only HCAs with an open context send or receive, so a manager and the diags cost nothing.
    fn fill_tables(&mut self, devices: &Devices) {
        let fabric = &self.fabric;
        let ports =
            |node| fabric.node(node).port_numbers().map(move |number| PortId { node, number });
        let open = |usage: &Usage| {
            devices
                .get(usage.device)
                .filter(|device| device.audience.len() > 0 || usage.is_reopening)
        };
        let nodes = self.in_use.iter().filter(|(_, usage)| open(usage).is_some());
        let nodes = nodes.map(|(node, _)| node).chain(&self.reach.awaited);
        let receivers = nodes.flat_map(|&node| ports(node));
        let mut lids: Vec<_> = receivers.flat_map(|port| lids_of(fabric.port(port))).collect();
        lids.sort_unstable();
        lids.dedup();
        let mut ways = 0;
        for (&node, usage) in &mut self.in_use {
            let Some(page) = open(usage).map(|device| device.page()) else { continue };
            for from in ports(node) {
                let gone = usage.lids.iter().filter(|lid| lids.binary_search(lid).is_err());
                gone.for_each(|&lid| page.set_reach(from.number, lid, 0));
                for &lid in &lids {
                    let mask = fabric.reach(from, lid);
                    // A store would take the line out of the cache of every sender.
                    if page.reach(from.number, lid) != mask {
                        page.set_reach(from.number, lid, mask);
                    }
                }
                ways += lids.len();
            }
            usage.lids.clone_from(&lids);
        }
        (self.reach.edition, self.reach.ways, self.reach.due) =
            (Some(fabric.edition()), ways, None);
    }

    fn is_reach_stale(&self) -> bool {
        self.reach.edition != Some(self.fabric.edition())
    }
}

impl Daemon {
    /// Brings the tables up to date now.
    pub(super) fn update_reach(&mut self) {
        let Some(subnet) = self.fabric.as_mut().filter(|it| it.is_reach_stale()) else { return };
        let had_ways = subnet.reach.ways > 0;
        subnet.fill_tables(&self.devices);
        if had_ways || subnet.reach.ways > 0 {
            // Senders to multicast groups then ask for the members again.
            self.endpoints.directory().advance_generation();
        }
    }

    /// Brings the tables up to date, or has that done soon.
    pub(super) fn follow_routes(&mut self) {
        let Some(subnet) = self.fabric.as_mut().filter(|it| it.is_reach_stale()) else { return };
        match subnet.reach.ways {
            // No LID is in use. That changes only with a port or a context, which fill the tables.
            0 => {}
            1..=FEW_WAYS => self.update_reach(),
            _ => _ = subnet.reach.due.get_or_insert_with(|| Instant::now() + DELAY),
        }
    }

    /// Call it when a context has been opened, before its program can send.
    pub(crate) fn extend_reach_to(&mut self, device: DeviceId) {
        if self.devices.get(device).is_some_and(|it| it.audience.len() == 1) {
            self.fill_reach_of(device, false);
        }
    }

    /// Call it before a process of the last daemon gets the page, by which it sends at once.
    pub(crate) fn extend_reach_to_page(&mut self, device: DeviceId) {
        if self.devices.get(device).is_some_and(|it| it.audience.len() == 0) {
            self.fill_reach_of(device, true);
        }
    }

    fn fill_reach_of(&mut self, device: DeviceId, is_reopening: bool) {
        let node = self.fabric_port(device, 1).map(|port| port.node);
        let Some((subnet, node)) = self.fabric.as_mut().zip(node) else { return };
        subnet.in_use.entry(node).and_modify(|usage| usage.is_reopening = is_reopening);
        subnet.reach.awaited.remove(&node);
        subnet.reach.edition = None;
        self.update_reach();
    }

    /// Who gets a copy of a packet to the group: from a port of the fabric, or else on Ethernet.
    pub(crate) fn members(&self, group: &[u8; 16], sender: Option<GroupSender>) -> Vec<Member> {
        let all = self.endpoints.groups.members(group).into_iter();
        let Some(GroupSender { device, port, mlid, pkey }) = sender else {
            return all.map(|endpoint| Member { endpoint, lid: 0 }).collect();
        };
        let Some((subnet, from)) = self.fabric.as_ref().zip(self.fabric_port(device, port)) else {
            return Vec::new();
        };
        let mut ports = subnet.fabric.receivers(from, mlid, pkey);
        ports.retain(|&port| port != from);
        ports.push(from);
        let copies = |endpoint: EndpointId| {
            let node =
                self.endpoints.owner(endpoint).and_then(|id| self.connections.get(&id)?.node);
            let own = ports.iter().filter(move |port| Some(port.node) == node);
            own.map(move |&port| Member { endpoint, lid: subnet.fabric.port(port).lid() })
        };
        all.flat_map(copies).collect()
    }

    /// The port of the fabric that a port of a device stands for.
    pub(crate) fn fabric_port(&self, device: DeviceId, number: u8) -> Option<PortId> {
        self.devices.get(device)?.fabric_port(number)
    }
}
