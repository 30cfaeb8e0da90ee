//! What a report says of a fabric's islands and managers.

use std::collections::HashSet;

use uhca_control::fabric::{FabricReport, NodeId, NodeKind, NodeSpec, PortId, PortStatus};
use uhca_subnet::port::State;
use uhca_subnet::topology::{self, Link, end_index};

use crate::fabric::show::guid;

pub struct Survey<'a> {
    pub report: &'a FabricReport,
    links: Vec<Vec<Link>>,
}

/// Ports with an address that links join, lowest first. Nothing passes through an HCA.
pub type Island = Vec<PortId>;

impl<'a> Survey<'a> {
    pub fn new(report: &'a FabricReport) -> Self {
        Self { report, links: topology::links(&report.topology) }
    }

    pub fn node(&self, port: PortId) -> &'a NodeSpec {
        &self.report.topology.nodes[port.node.0 as usize]
    }

    pub fn status(&self, port: PortId) -> PortStatus {
        self.report.ports[port.node.0 as usize][usize::from(port.number)]
    }

    pub fn is_down(&self, port: PortId) -> bool {
        self.status(port).state == State::Down as u8
    }

    pub fn lid(&self, port: PortId) -> u16 {
        let node = self.node(port);
        node.end_ports[end_index(node.kind, port.number)].lid
    }

    pub fn name(&self, port: PortId) -> String {
        format!("{:?}/{}", self.node(port).description, port.number)
    }

    /// This name is for commands, in which a description might be ambiguous or need quotes.
    pub fn guid(&self, port: PortId) -> String {
        guid(self.node(port).guid)
    }

    /// The cables that a packet at this port can leave by: all of a switch's.
    pub fn links(&self, port: PortId) -> impl Iterator<Item = &Link> {
        let links = self.links[port.node.0 as usize].iter();
        links.filter(move |link| port.number == 0 || link.port == port.number)
    }

    pub fn end_ports(&self) -> impl Iterator<Item = PortId> {
        (0..).map(NodeId).zip(&self.report.topology.nodes).flat_map(|(node, spec)| {
            let numbers = if spec.kind == NodeKind::Switch { 0..=0 } else { 1..=spec.ports };
            numbers.map(move |number| PortId { node, number })
        })
    }

    pub fn managers(&self, ports: impl IntoIterator<Item = PortId>) -> Vec<PortId> {
        ports.into_iter().filter(|&port| self.status(port).is_sm).collect()
    }

    /// A master has named itself in its own port.
    pub fn is_master(&self, manager: PortId) -> bool {
        self.lid(manager) != 0 && self.lid(manager) == self.status(manager).sm_lid
    }

    /// An HCA's port with no link is in none.
    pub fn islands(&self) -> Vec<Island> {
        let mut seen = HashSet::new();
        let mut islands = Vec::new();
        for start in self.end_ports().filter(|&port| !self.is_down(port)) {
            let mut island = Island::new();
            let mut waiting = vec![start];
            while let Some(port) = waiting.pop() {
                if seen.insert(port) {
                    island.push(port);
                    let far = self.links(port).map(|link| link.far).filter(|&it| !self.is_down(it));
                    waiting.extend(far.map(|port| self.end_port(port)));
                }
            }
            island.sort();
            islands.extend((!island.is_empty()).then_some(island));
        }
        islands
    }

    fn end_port(&self, port: PortId) -> PortId {
        if self.node(port).kind == NodeKind::Switch { PortId { number: 0, ..port } } else { port }
    }
}
