//! Topology files of ibnetdiscover and ibsim. docs/reference/topologies.md has the format.

mod cables;
pub mod console;
mod draft;
mod generate;
mod guids;
mod numbering;
mod ports_report;
pub mod rate;
mod reader;
mod syntax;
mod text;
mod write;

use std::fmt;

use uhca_control::fabric::{NodeFault, NodeId, NodeKind, PortId, Topology};

pub use self::generate::{Misfit, fat_tree};
use self::reader::Reader;
pub use self::write::write;

/// This limit is for a file and all that it includes, each time that it is included.
pub const MAX_BYTES: usize = 256 << 20;
pub const MAX_LINE: usize = 4096;
pub const MAX_NODES: usize = 100_000;
/// This limit is for all nodes together.
pub const MAX_PORTS: usize = 4_000_000;
pub const MAX_NODE_PORTS: u8 = 254;
/// This limit is for the `do` lines that are run.
pub const MAX_FAULTS: usize = 10_000;
pub const MAX_INCLUDES: usize = 10_000;
pub const MAX_INCLUDE_DEPTH: usize = 16;
/// Later warnings are only counted.
pub const MAX_WARNINGS: usize = 10;
pub const UNICAST_LIDS: usize = crate::node::FIRST_MULTICAST_LID as usize - 1;

/// A file's contents, and what messages call it.
#[derive(Debug, Clone)]
pub struct Source {
    pub name: String,
    pub bytes: Vec<u8>,
}

/// Given the name of the including file and that in its `include`, reads the file or says why not.
pub type Include<'a> = &'a mut dyn FnMut(&str, &str) -> Result<Source, String>;

/// An error or a warning.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub struct Remark {
    pub file: String,
    /// Lines count from 1, and `None` stands for the file as a whole.
    pub line: Option<u32>,
    pub cause: String,
}

impl fmt::Display for Remark {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let line = self.line.map(|line| format!(":{line}")).unwrap_or_default();
        write!(f, "{}{line}: {}", text::printable(&self.file), self.cause)
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Parsed {
    pub topology: Topology,
    /// These come from the `do` lines, in their order.
    pub faults: Vec<(NodeId, NodeFault)>,
    pub warnings: Vec<Remark>,
}

pub fn parse(source: Source, include: Include) -> Result<Parsed, Remark> {
    let mut draft = Reader::new(include).read_all(source)?;
    let cables = cables::join(&mut draft)?;
    guids::complete(&mut draft)?;
    if draft.more_warnings > 0 {
        let cause = format!("{} more lines are ignored, whole or in part", draft.more_warnings);
        let file = draft.files[0].clone();
        draft.warnings.insert(MAX_WARNINGS, Remark { file, line: None, cause });
    }
    let nodes = draft.records.into_iter().map(|record| record.spec).collect();
    Ok(Parsed {
        topology: Topology { nodes, cables },
        faults: draft.faults,
        warnings: draft.warnings,
    })
}

/// A cable as one of its ends sees it.
#[derive(Debug, Clone, Copy)]
pub struct Link {
    pub port: u8,
    pub far: PortId,
    pub rate: rate::Rate,
}

/// Each node's links, in the order of its ports.
pub fn links(topology: &Topology) -> Vec<Vec<Link>> {
    let mut links = vec![Vec::new(); topology.nodes.len()];
    for cable in &topology.cables {
        let [one, other] = cable.ends;
        let rate = rate::Rate(cable.width, cable.speed);
        for (near, far) in [(one, other), (other, one)] {
            links[near.node.0 as usize].push(Link { port: near.number, far, rate });
        }
    }
    for of_node in &mut links {
        of_node.sort_by_key(|link| link.port);
    }
    links
}

/// The index in `NodeSpec::end_ports` of the address that serves a port.
pub fn end_index(kind: NodeKind, port: u8) -> usize {
    if kind == NodeKind::Switch { 0 } else { usize::from(port) - 1 }
}
