//! Tells the data path where the fabric takes its packets, by tables in the devices' pages.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use uhca_control::fabric::{NodeId, PortId};
use uhca_subnet::fabric::Fabric;
use uhca_subnet::port::Port;
use uhca_wire::mad::attributes::port_info::LMC;

use super::hcas::Hcas;
use crate::devices::Devices;

/// So many paths are worked out again after each change. More wait for [`DELAY`], since a manager
/// makes thousands of changes in a row.
const FEW_PATHS: usize = 256;
const DELAY: Duration = Duration::from_millis(10);

#[derive(Default)]
pub struct Reach {
    /// The fabric had this edition when the tables were filled, with so many paths.
    edition: Option<u64>,
    paths: usize,
    /// The tables are to be brought up to date at this time.
    pub due: Option<Instant>,
    /// No context has been opened on these HCAs of the last daemon, but their processes receive.
    pub awaited: BTreeSet<NodeId>,
    /// A process of the last daemon has the page of these HCAs, and has yet to reopen its context.
    reopening: BTreeSet<NodeId>,
    /// These LIDs are filled in for each HCA's ports, in order.
    filled: HashMap<NodeId, Vec<u16>>,
}

fn lids_of(port: &Port) -> impl Iterator<Item = u16> + use<> {
    let lid = port.lid();
    let mask = (1 << port.get(LMC)) - 1;
    (lid & !mask..=lid | mask).filter(move |_| lid != 0)
}

impl Reach {
    /// Has the tables filled again, since a program is about to send from this HCA.
    pub fn add(&mut self, node: NodeId, is_reopening: bool, now: Instant) {
        if is_reopening {
            self.reopening.insert(node);
        } else {
            self.reopening.remove(&node);
        }
        self.awaited.remove(&node);
        self.edition = None;
        self.due = Some(now);
    }

    pub fn remove(&mut self, node: NodeId) {
        self.reopening.remove(&node);
        self.filled.remove(&node);
    }

    /// Brings the tables up to date, or has that done soon. Says whether senders are affected.
    pub fn update(
        &mut self,
        fabric: &Fabric,
        hcas: &Hcas,
        devices: &Devices,
        is_urgent: bool,
        now: Instant,
    ) -> bool {
        let is_due = self.due.take_if(|time| *time <= now).is_some();
        if self.edition == Some(fabric.edition()) {
            return false;
        }
        // With no path, no LID is in use. That changes only with a port or a context.
        if is_urgent || is_due || (1..=FEW_PATHS).contains(&self.paths) {
            let had_paths = self.paths > 0;
            self.fill_tables(fabric, hcas, devices);
            return had_paths || self.paths > 0;
        }
        if self.paths > FEW_PATHS {
            self.due.get_or_insert(now + DELAY);
        }
        false
    }

    /// Only HCAs with an open context send or receive, so a manager and the diags cost nothing.
    fn fill_tables(&mut self, fabric: &Fabric, hcas: &Hcas, devices: &Devices) {
        let ports =
            |node| fabric.node(node).port_numbers().map(move |number| PortId { node, number });
        let open: Vec<_> = (hcas.iter())
            .filter_map(|(node, device)| Some((node, devices.get(device)?)))
            .filter(|(node, device)| device.contexts() > 0 || self.reopening.contains(node))
            .collect();
        let receivers = open.iter().map(|(node, _)| node).chain(&self.awaited);
        let receivers = receivers.flat_map(|&node| ports(node));
        let mut lids: Vec<_> = receivers.flat_map(|port| lids_of(fabric.port(port))).collect();
        lids.sort_unstable();
        lids.dedup();
        self.paths = 0;
        let loses_data = fabric.loses_data();
        for (node, device) in open {
            let page = device.page();
            let filled = self.filled.entry(node).or_default();
            for from in ports(node) {
                for &gone in filled.iter().filter(|lid| lids.binary_search(lid).is_err()) {
                    page.set_reach(from.number, gone, 0);
                }
                let mut is_lossy = false;
                for &lid in lids.iter().filter(|_| loses_data) {
                    let loss = fabric.route_loss(from, lid);
                    page.set_route_loss(from.number, lid, loss);
                    is_lossy |= loss.chance != 0;
                }
                page.set_lossy_routes(from.number, is_lossy);
                for &lid in &lids {
                    let mask = fabric.reach(from, lid);
                    // A store would take the line out of the cache of every sender.
                    if page.reach(from.number, lid) != mask {
                        page.set_reach(from.number, lid, mask);
                    }
                }
                self.paths += lids.len();
            }
            filled.clone_from(&lids);
        }
        self.edition = Some(fabric.edition());
        self.due = None;
    }
}
