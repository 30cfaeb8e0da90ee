//! What has been read of a topology, before its cables are joined and its GUIDs completed.

use std::collections::HashMap;

use uhca_control::fabric::{NodeFault, NodeId, NodeSpec, PortId};

use super::numbering::Origin;
use super::rate::Limits;
use super::text::printable;
use super::{MAX_WARNINGS, Remark};

#[derive(Debug, Clone, Copy)]
pub struct SourceLine {
    pub file: usize,
    pub line: u32,
}

/// A node. A port GUID of 0 is yet to be made up.
pub struct NodeRecord {
    pub spec: NodeSpec,
    pub location: SourceLine,
    pub origin: Origin,
}

/// A port's line.
pub struct End {
    pub port: PortId,
    pub location: SourceLine,
    pub far: Far,
    pub far_guid: Option<u64>,
    pub limits: Limits,
}

#[derive(PartialEq)]
pub enum Far {
    Port(String, u8),
    Alias(String),
    /// This port has an alias, and whichever port names that is the far end.
    Open,
}

/// All that was read, with no name looked up yet.
#[derive(Default)]
pub struct Draft {
    pub files: Vec<String>,
    pub records: Vec<NodeRecord>,
    pub ids: HashMap<String, NodeId>,
    pub ends: Vec<End>,
    /// These two give indexes into `ends`.
    pub by_port: HashMap<PortId, usize>,
    pub aliases: HashMap<String, usize>,
    pub faults: Vec<(NodeId, NodeFault)>,
    pub warnings: Vec<Remark>,
    /// This counts the warnings that there was no room for.
    pub more_warnings: usize,
}

impl Draft {
    pub fn remark(&self, location: SourceLine, cause: String) -> Remark {
        Remark { file: self.files[location.file].clone(), line: Some(location.line), cause }
    }

    pub fn warn(&mut self, location: SourceLine, cause: String) {
        if self.warnings.len() < MAX_WARNINGS {
            self.warnings.push(self.remark(location, cause));
        } else {
            self.more_warnings += 1;
        }
    }

    /// `FILE:LINE`, for the other line of two that conflict.
    pub fn cite(&self, location: SourceLine) -> String {
        format!("{}:{}", printable(&self.files[location.file]), location.line)
    }

    /// A port with no line of its own has its node's.
    pub fn line_of(&self, port: PortId) -> SourceLine {
        let header = self.records[port.node.0 as usize].location;
        self.by_port.get(&port).map_or(header, |&index| self.ends[index].location)
    }

    pub fn spec(&self, id: NodeId) -> &NodeSpec {
        &self.records[id.0 as usize].spec
    }

    /// A port as a file names it.
    pub fn name(&self, port: PortId) -> String {
        format!("{:?}[{}]", self.spec(port.node).id, port.number)
    }
}
