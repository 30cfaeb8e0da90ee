//! A fabric as it is kept across a restart.
//!
//! Every later release must read it, so its types are its own and attributes have the bytes of the
//! specification. A field may be added with a default; any other change needs a new version.

use std::time::Instant;

use serde::{Deserialize, Serialize};
use uhca_control::fabric::{
    Cable, EndPort, NodeId, NodeKind, NodeSpec, PortId, Speed, Topology, Width,
};
use uhca_wire::mad::SmpData;

use super::{Fabric, Inconsistent};
use crate::node::{Node, Switch};
use crate::port::{ARBITRATION_ENTRIES, GUIDS, HCA_PKEYS, Port, Tables};

const KINDS: [(NodeKind, &str); 3] =
    [(NodeKind::Hca, "hca"), (NodeKind::Switch, "switch"), (NodeKind::Router, "router")];
const WIDTHS: [(Width, &str); 5] = [
    (Width::X1, "1x"),
    (Width::X2, "2x"),
    (Width::X4, "4x"),
    (Width::X8, "8x"),
    (Width::X12, "12x"),
];
#[rustfmt::skip]
const SPEEDS: [(Speed, &str); 9] = [
    (Speed::Sdr, "sdr"), (Speed::Ddr, "ddr"), (Speed::Qdr, "qdr"), (Speed::Fdr10, "fdr10"),
    (Speed::Fdr, "fdr"), (Speed::Edr, "edr"), (Speed::Hdr, "hdr"), (Speed::Ndr, "ndr"),
    (Speed::Xdr, "xdr"),
];

/// The image leaves out counters, traps and the leases of M_Keys.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Image {
    nodes: Vec<NodeImage>,
    cables: Vec<CableImage>,
}

/// A port, by its node's index in the image and its number.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct SavedPortId(u32, u8);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Block(#[serde(with = "hex")] pub(super) SmpData);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
struct NodeImage {
    kind: String,
    id: String,
    description: String,
    guid: u64,
    system_guid: u64,
    vendor_id: u32,
    device_id: u16,
    enhanced_port_0: bool,
    /// A switch's begin with port 0.
    ports: Vec<PortImage>,
    switch: Option<SwitchImage>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
struct PortImage {
    guid: u64,
    port_info: Block,
    pkeys: Vec<u16>,
    tables: Option<TablesImage>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
struct TablesImage {
    guids: [u64; GUIDS],
    /// Eight bytes for each input port.
    #[serde(with = "hex")]
    sl_to_vl: Vec<u8>,
    arbitration: [[u8; 2 * ARBITRATION_ENTRIES]; 2],
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
struct SwitchImage {
    switch_info: Block,
    #[serde(with = "hex")]
    linear: Vec<u8>,
    /// Each block has its number and its group of 16 ports.
    multicast: Vec<(u16, u8, Block)>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
struct CableImage {
    ends: [SavedPortId; 2],
    width: String,
    speed: String,
    pulled: bool,
}

impl From<PortId> for SavedPortId {
    fn from(port: PortId) -> Self {
        Self(port.node.0, port.number)
    }
}

impl From<SavedPortId> for PortId {
    fn from(SavedPortId(node, number): SavedPortId) -> Self {
        Self { node: NodeId(node), number }
    }
}

fn name_of<T: PartialEq>(names: &[(T, &str)], value: T) -> String {
    names.iter().find(|it| it.0 == value).expect("each value has a name").1.into()
}

fn named<T: Copy>(names: &[(T, &str)], name: &str) -> Option<T> {
    names.iter().find(|it| it.1 == name).map(|it| it.0)
}

impl Fabric {
    pub fn image(&self) -> Image {
        let cable = |cable: &Cable| CableImage {
            ends: cable.ends.map(SavedPortId::from),
            width: name_of(&WIDTHS, cable.width),
            speed: name_of(&SPEEDS, cable.speed),
            pulled: self.pulled.contains(&cable.ends[0]),
        };
        let nodes = self.nodes.iter().map(NodeImage::of).collect();
        Image { nodes, cables: self.cables.iter().map(cable).collect() }
    }

    pub fn from_image(image: Image, now: Instant) -> Result<Self, Inconsistent> {
        let ids = || (0..).map(NodeId);
        let specs = ids().zip(&image.nodes).map(|(id, node)| node.spec().ok_or(Inconsistent(id)));
        let cables = image.cables.iter().map(|cable| {
            let ends = cable.ends.map(PortId::from);
            let modes = named(&WIDTHS, &cable.width).zip(named(&SPEEDS, &cable.speed));
            modes
                .map(|(width, speed)| Cable { ends, width, speed })
                .ok_or(Inconsistent(ends[0].node))
        });
        let nodes = specs.collect::<Result<_, _>>()?;
        let mut fabric =
            Self::new(Topology { nodes, cables: cables.collect::<Result<_, _>>()? }, now)?;
        let pulled = image.cables.iter().filter(|cable| cable.pulled);
        fabric.pulled = pulled.flat_map(|cable| cable.ends.map(PortId::from)).collect();
        image.nodes.into_iter().zip(&mut fabric.nodes).for_each(|(image, node)| image.fill(node));
        Ok(fabric)
    }
}

impl NodeImage {
    fn of(node: &Node) -> Self {
        let spec = &node.spec;
        let switch = node.switch.as_ref().map(|switch| SwitchImage {
            switch_info: Block(switch.info),
            linear: switch.linear.clone(),
            multicast: switch.multicast.iter().map(|(at, it)| (at.0, at.1, Block(*it))).collect(),
        });
        Self {
            kind: name_of(&KINDS, spec.kind),
            id: spec.id.clone(),
            description: spec.description.clone(),
            guid: spec.guid,
            system_guid: spec.system_guid,
            vendor_id: spec.vendor_id,
            device_id: spec.device_id,
            enhanced_port_0: spec.enhanced_port_0,
            ports: node.port_numbers().map(|number| PortImage::of(node.port(number))).collect(),
            switch,
        }
    }

    fn spec(&self) -> Option<NodeSpec> {
        let kind = named(&KINDS, &self.kind)?;
        let is_switch = kind == NodeKind::Switch;
        let fits = is_switch == self.switch.is_some()
            && self.ports.iter().all(|port| port.pkeys.len() <= HCA_PKEYS);
        let ends = self.ports.iter().take(if is_switch { 1 } else { usize::MAX });
        fits.then_some(NodeSpec {
            kind,
            id: self.id.clone(),
            description: self.description.clone(),
            guid: self.guid,
            system_guid: self.system_guid,
            vendor_id: self.vendor_id,
            device_id: self.device_id,
            ports: self.ports.len().checked_sub(is_switch.into())?.try_into().ok()?,
            enhanced_port_0: self.enhanced_port_0,
            end_ports: ends.map(|port| EndPort { guid: port.guid, lid: 0, lmc: 0 }).collect(),
        })
    }

    fn fill(self, node: &mut Node) {
        node.port_numbers().zip(self.ports).for_each(|(number, it)| it.fill(node.port_mut(number)));
        node.switch = self.switch.map(|SwitchImage { switch_info, linear, multicast }| {
            let multicast = multicast.into_iter().map(|(block, group, it)| ((block, group), it.0));
            Box::new(Switch { info: switch_info.0, linear, multicast: multicast.collect() })
        });
    }
}

impl PortImage {
    fn of(port: &Port) -> Self {
        let tables = port.tables.as_ref().map(|tables| TablesImage {
            guids: tables.alias_guids,
            sl_to_vl: tables.sl_to_vl.concat(),
            arbitration: tables.arbitration,
        });
        Self { guid: port.guid, port_info: Block(port.info), pkeys: port.pkeys.to_vec(), tables }
    }

    fn fill(self, port: &mut Port) {
        port.info = self.port_info.0;
        port.pkeys = self.pkeys.into();
        port.tables = self.tables.map(|TablesImage { guids, sl_to_vl, arbitration }| {
            let sl_to_vl = sl_to_vl.as_chunks().0.to_vec();
            Box::new(Tables { alias_guids: guids, sl_to_vl, arbitration, lease_ends: None })
        });
    }
}
