//! The fabric as text and as JSON.

use std::fmt::{self, Display, Formatter};

use serde::Serialize;
use uhca_control::fabric::{FabricReport, NodeKind, NodeSpec, PortStatus};
use uhca_subnet::topology::{self, Link};

use crate::words;

/// The JSON that docs/reference/cli.md promises: add fields, but never change or remove one.
#[derive(Serialize)]
pub struct Fabric<'a> {
    nodes: Vec<Node<'a>>,
}

#[derive(Serialize)]
struct Node<'a> {
    kind: &'static str,
    id: &'a str,
    description: &'a str,
    guid: String,
    system_guid: String,
    vendor_id: u32,
    device_id: u16,
    ports: Vec<Port<'a>>,
}

#[derive(Serialize)]
struct Port<'a> {
    port: u8,
    state: &'static str,
    physical_state: &'static str,
    address: Option<Address>,
    cable: Option<Cable<'a>>,
}

#[derive(Serialize)]
struct Address {
    guid: String,
    lid: u16,
    lmc: u8,
    sm_lid: u16,
    is_sm: bool,
}

#[derive(Serialize)]
struct Cable<'a> {
    guid: String,
    description: &'a str,
    port: u8,
    rate: String,
    pulled: bool,
}

impl<'a> Fabric<'a> {
    pub fn new(FabricReport { topology, ports }: &'a FabricReport) -> Self {
        let nodes = topology.nodes.iter().zip(ports).zip(topology::links(topology));
        let nodes =
            nodes.map(|((spec, ports), links)| Node::new(spec, ports, &links, &topology.nodes));
        Self { nodes: nodes.collect() }
    }
}

impl<'a> Node<'a> {
    fn new(spec: &'a NodeSpec, ports: &[PortStatus], links: &[Link], all: &'a [NodeSpec]) -> Self {
        let mut ends = spec.end_ports.iter();
        let mut links = links.iter().peekable();
        let numbers = u8::from(spec.kind != NodeKind::Switch)..=spec.ports;
        let ports = numbers.map(|port| {
            let PortStatus { state, phys_state, sm_lid, is_sm, pulled } = ports[usize::from(port)];
            let address = ends.next().map(|end| Address {
                guid: guid(end.guid),
                lid: end.lid,
                lmc: end.lmc,
                sm_lid,
                is_sm,
            });
            let cable = links.next_if(|link| link.port == port).map(|link| {
                let far = &all[link.far.node.0 as usize];
                let description = &far.description;
                let rate = link.rate.to_string();
                Cable { guid: guid(far.guid), description, port: link.far.number, rate, pulled }
            });
            let physical_state = words::physical_state_name(phys_state);
            Port { port, state: words::state_name(state), physical_state, address, cable }
        });
        Self {
            kind: match spec.kind {
                NodeKind::Hca => "hca",
                NodeKind::Switch => "switch",
                NodeKind::Router => "router",
            },
            id: &spec.id,
            description: &spec.description,
            guid: guid(spec.guid),
            system_guid: guid(spec.system_guid),
            vendor_id: spec.vendor_id,
            device_id: spec.device_id,
            ports: ports.collect(),
        }
    }
}

/// The format is that of the InfiniBand diagnostics.
pub fn guid(guid: u64) -> String {
    format!("{guid:#018x}")
}

impl Display for Fabric<'_> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        for Node { kind, description, guid, ports, .. } in &self.nodes {
            let last = ports.last().map_or(0, |port| port.port);
            writeln!(f, "{kind} {description:?} guid {guid} ports {last}")?;
            // A switch's empty ports would drown the rest.
            for port in ports.iter().filter(|it| it.address.is_some() || it.cable.is_some()) {
                writeln!(f, "    {port}")?;
            }
        }
        Ok(())
    }
}

impl Display for Port<'_> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        write!(
            f,
            "port {} state {} physical_state {}",
            self.port, self.state, self.physical_state
        )?;
        if let Some(Address { lid, lmc, sm_lid, is_sm, .. }) = self.address {
            write!(
                f,
                " lid {lid} lmc {lmc} sm_lid {sm_lid}{}",
                if is_sm { " manager" } else { "" }
            )?;
        }
        if let Some(Cable { description, port, rate, pulled, .. }) = &self.cable {
            write!(f, " to {description:?}/{port} {rate}{}", if *pulled { " pulled" } else { "" })?;
        }
        Ok(())
    }
}
