//! Fat trees.

use uhca_control::fabric::{Cable, EndPort, NodeId, NodeKind, NodeSpec, PortId, Topology};

use super::rate::Rate;
use super::{MAX_NODE_PORTS, UNICAST_LIDS, write};

/// This has the bit that marks an address as locally administered.
const GUID_BASE: u64 = 0x0200 << 48;

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Misfit {
    #[error("a fat tree needs at least one HCA")]
    NoHca,
    #[error("a switch of a fat tree has from 4 to {MAX_NODE_PORTS} ports, and not {0}")]
    Ports(usize),
    #[error("three levels of {ports}-port switches hold up to {most} HCAs; give them more ports")]
    TooMany { ports: usize, most: usize },
    #[error("the HCAs and switches need {0} LIDs, and a subnet has {UNICAST_LIDS}")]
    Lids(usize),
}

/// A tree in which no switch has fewer cables up than down, of two levels if they are enough.
///
/// All switches of a level have the same cables to other switches, as opensm's ftree engine
/// requires. So the HCAs are spread evenly, and no pod is left incomplete.
pub fn fat_tree(hcas: usize, ports: usize, rate: Rate) -> Result<Topology, Misfit> {
    if !(4..=MAX_NODE_PORTS.into()).contains(&ports) {
        return Err(Misfit::Ports(ports));
    }
    let half = ports / 2;
    let most = ports * half * half;
    // A pod is a set of leaves and spines, with a cable from each leaf to each spine.
    let (pods, pod_leaves, cores_per_spine) = match hcas {
        0 => return Err(Misfit::NoHca),
        _ if hcas <= ports * half => (1, hcas.div_ceil(half).max(2).min(hcas), 0),
        _ if hcas <= most => (hcas.div_ceil(half * half), half, half),
        _ => return Err(Misfit::TooMany { ports, most }),
    };
    let leaves = pods * pod_leaves;
    let pod_spines = hcas.div_ceil(leaves);
    let spines = pods * pod_spines;
    let cores = pod_spines * cores_per_spine;
    let lids = hcas + leaves + spines + cores;
    if lids > UNICAST_LIDS {
        return Err(Misfit::Lids(lids));
    }

    let mut tree = Tree { topology: Topology::default(), rate };
    let mut level =
        |name, count| tree.add(NodeKind::Switch, ports, count, |n| format!("{name}{n:02}"));
    let core = level("core", cores);
    let spine = level("spine", spines);
    let leaf = level("leaf", leaves);
    let mut hca = tree.add(NodeKind::Hca, 1, hcas, |n| format!("node{n:04} HCA-1"));
    for index in 0..leaves {
        for port in 0..hcas / leaves + usize::from(index < hcas % leaves) {
            tree.join((leaf + index, port), (hca, 0));
            hca += 1;
        }
        let first = spine + index / pod_leaves * pod_spines;
        for up in 0..pod_spines {
            tree.join((first + up, index % pod_leaves), (leaf + index, half + up));
        }
    }
    for index in 0..spines {
        let first = core + index % pod_spines * cores_per_spine;
        for up in 0..cores_per_spine {
            tree.join((first + up, index / pod_spines), (spine + index, half + up));
        }
    }
    tree.topology.cables.sort_by_key(|cable| cable.ends);
    Ok(tree.topology)
}

struct Tree {
    topology: Topology,
    rate: Rate,
}

impl Tree {
    /// Gives the index of the first.
    fn add(
        &mut self,
        kind: NodeKind,
        ports: usize,
        count: usize,
        describe: impl Fn(usize) -> String,
    ) -> usize {
        let first = self.topology.nodes.len();
        self.topology.nodes.extend((1..=count).map(|number| {
            let guid = GUID_BASE | (kind as u64) << 32 | ((first + number) as u64) << 4;
            let port_guid = guid + u64::from(kind == NodeKind::Hca);
            NodeSpec {
                kind,
                id: write::id(kind, guid),
                description: describe(number),
                guid,
                system_guid: guid,
                vendor_id: 0,
                device_id: 0,
                ports: ports as u8,
                enhanced_port_0: false,
                end_ports: vec![EndPort { guid: port_guid, lid: 0, lmc: 0 }],
            }
        }));
        first
    }

    /// Each end is a node's index and a port counted from 0.
    fn join(&mut self, upper: (usize, usize), lower: (usize, usize)) {
        let end = |(node, port)| PortId { node: NodeId(node as u32), number: port as u8 + 1 };
        let Rate(width, speed) = self.rate;
        self.topology.cables.push(Cable { ends: [end(upper), end(lower)], width, speed });
    }
}
