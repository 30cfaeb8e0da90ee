//! The output of `ibnetdiscover -p`, in which each line has a port and perhaps the far end of its cable.

use std::collections::HashMap;

use uhca_control::fabric::{EndPort, NodeId, NodeKind, NodeSpec, PortId};

use super::draft::{Draft, End, Far, NodeRecord, SourceLine};
use super::numbering::Origin;
use super::rate::Limits;
use super::syntax::{self, Statement, number};
use super::text::{excerpt, printable};
use super::{MAX_NODE_PORTS, MAX_NODES, MAX_PORTS, UNICAST_LIDS, end_index, write};

type Result<T> = std::result::Result<T, String>;

struct Port<'a> {
    kind: NodeKind,
    lid: u16,
    number: u8,
    guid: u64,
    description: &'a str,
}

/// Gives the kind of node that a line of the report starts with, and `None` for any other line.
fn kind_of(text: &str) -> Option<NodeKind> {
    let mut words = text.split_whitespace();
    let kind = match &*words.next()?.to_ascii_uppercase() {
        "CA" => NodeKind::Hca,
        "SW" => NodeKind::Switch,
        "RT" => NodeKind::Router,
        _ => return None,
    };
    let is_number = |word: &str| word.starts_with(|c: char| c.is_ascii_digit());
    words.take(2).filter(|word| is_number(word)).nth(1).map(|_| kind)
}

pub fn is_line(text: &str) -> bool {
    kind_of(text).is_some()
}

/// A file that also has nodes in the usual form is read in that form.
pub fn is_report<'a>(lines: impl Iterator<Item = &'a str>) -> bool {
    let mut has_port = false;
    for text in lines {
        if is_line(text) {
            has_port = true;
        } else if let Ok(Statement::Header(_) | Statement::Include(_)) =
            syntax::line(text, &mut Vec::new())
        {
            return false;
        }
    }
    has_port
}

/// Reads `KIND LID PORT GUID`, and gives the words that follow.
fn port<'a>(text: &'a str, description: &'a str) -> Result<(Port<'a>, Vec<&'a str>)> {
    let words: Vec<_> = text.split_whitespace().collect();
    let (Some(kind), [_, lid, port, guid, rest @ ..]) = (kind_of(text), &words[..]) else {
        let found = excerpt(text.trim());
        return Err(format!("expected CA, SW or RT, a LID, a port and a GUID, but found {found}"));
    };
    // Some adapters report the permissive LID until they are given one.
    let lid = if *lid == "65535" { 0 } else { number(lid, "the LID", 0, UNICAST_LIDS as u64)? };
    let port = Port {
        kind,
        lid: lid as u16,
        number: number(port, "the port's number", 1, MAX_NODE_PORTS.into())? as u8,
        guid: number(guid, "the GUID", 1, u64::MAX)?,
        description,
    };
    Ok((port, rest.to_vec()))
}

/// The report has no node's GUID. So the ports of an HCA are known by their description, and by
/// GUIDs that count up with their numbers.
#[derive(Default)]
pub struct PortsReport {
    nodes: HashMap<(u64, Option<String>), NodeId>,
    ports: usize,
}

impl PortsReport {
    pub fn take(&mut self, draft: &mut Draft, text: &str, location: SourceLine) -> Result<()> {
        // ibnetdiscover does not escape an apostrophe.
        let (numbers, names) = text.split_once('\'').unwrap_or((text, ""));
        let names = names.rsplit_once('\'').map_or(names, |it| it.0);
        let Some((near, far)) = numbers.split_once(" - ") else {
            return self.enter(draft, port(numbers, names)?.0, location).map(drop);
        };
        let (near_name, far_name) = names.split_once("' - '").unwrap_or((names, ""));
        let (near, rate) = port(near, near_name)?;
        let (far, _) = port(far, far_name)?;
        let limits = Limits::of_text(&rate.concat())?;
        let near = self.enter(draft, near, location)?;
        let far = self.enter(draft, far, location)?;
        // One line is enough for a cable, so a report that has been filtered still loads.
        for (port, other) in [(near, far), (far, near)] {
            let far = Far::Port(draft.spec(other.node).id.clone(), other.number);
            match draft.by_port.get(&port).map(|&index| &draft.ends[index]) {
                Some(known) if known.far == far => {}
                Some(known) => {
                    let first = draft.cite(known.location);
                    return Err(format!("{} has another cable, at {first}", draft.name(port)));
                }
                None => {
                    draft.by_port.insert(port, draft.ends.len());
                    draft.ends.push(End { port, location, far, far_guid: None, limits });
                }
            }
        }
        Ok(())
    }

    /// A node has as many ports as the highest that is named.
    fn enter(&mut self, draft: &mut Draft, port: Port, location: SourceLine) -> Result<PortId> {
        let Port { kind, lid, number, guid, .. } = port;
        let is_switch = kind == NodeKind::Switch;
        let node_guid = if is_switch { guid } else { guid.wrapping_sub(number.into()) };
        let key = (node_guid, (!is_switch).then(|| port.description.to_owned()));
        let next = NodeId(draft.records.len() as u32);
        let node = *self.nodes.entry(key).or_insert(next);
        if node == next {
            let record = new_node(draft, &port, node_guid, location);
            draft.ids.insert(record.spec.id.clone(), node);
            draft.records.push(record);
        }
        let spec = &mut draft.records[node.0 as usize].spec;
        self.ports += usize::from(number.saturating_sub(spec.ports));
        spec.ports = spec.ports.max(number);
        let ends = if is_switch { 1 } else { spec.ports.into() };
        spec.end_ports.resize(ends, EndPort { guid: 0, lid: 0, lmc: 0 });
        spec.end_ports[end_index(spec.kind, number)] = EndPort { guid, lid, lmc: 0 };
        if draft.records.len() > MAX_NODES || self.ports > MAX_PORTS {
            return Err(format!("a fabric may have up to {MAX_NODES} nodes and {MAX_PORTS} ports"));
        }
        Ok(PortId { node, number })
    }
}

fn new_node(draft: &Draft, port: &Port, guid: u64, location: SourceLine) -> NodeRecord {
    let origin = if port.kind == NodeKind::Switch { Origin::Written } else { Origin::Counted };
    let mut id = write::id(port.kind, guid);
    if draft.ids.contains_key(&id) {
        id = format!("{id}-{}", draft.records.len());
    }
    let spec = NodeSpec {
        kind: port.kind,
        description: if port.description.is_empty() {
            id.clone()
        } else {
            printable(port.description)
        },
        id,
        guid,
        system_guid: 0,
        vendor_id: 0,
        device_id: 0,
        ports: 0,
        enhanced_port_0: false,
        end_ports: Vec::new(),
    };
    NodeRecord { spec, location, origin }
}
