//! The GUIDs that a file leaves out, and the check that none is given twice.

use std::collections::{HashMap, HashSet};

use uhca_control::fabric::{NodeId, NodeKind, PortId};

use super::Remark;
use super::draft::Draft;
use super::numbering::Origin;

/// This has the bit that marks an address as locally administered.
const FIRST_SPARE: u64 = 0x0200_00ff_0000_0001;

pub fn complete(draft: &mut Draft) -> Result<(), Remark> {
    settle_ids(draft);
    let mut taken = written_for_nodes(draft)?;
    taken.extend(written_for_ports(draft));
    let mut spares = FIRST_SPARE..;
    let mut claim = |wanted: u64| {
        let mut candidates = [wanted].into_iter().chain(&mut spares);
        let free = candidates.find(|&it| it != 0 && taken.insert(it));
        free.expect("there are more GUIDs than ports")
    };
    for record in draft.records.iter_mut().filter(|it| it.origin == Origin::Counted) {
        record.spec.guid = claim(record.spec.guid);
    }
    for spec in draft.records.iter_mut().map(|record| &mut record.spec) {
        if spec.system_guid == 0 {
            spec.system_guid = spec.guid;
        }
        for (number, end) in (1..).zip(&mut spec.end_ports).filter(|(_, end)| end.guid == 0) {
            end.guid = match spec.kind {
                NodeKind::Switch => spec.guid,
                _ => claim(spec.guid.wrapping_add(number)),
            };
        }
    }
    Ok(())
}

/// Makes each GUID from an id a written one, unless another node has it.
fn settle_ids(draft: &mut Draft) {
    let written = draft.records.iter().filter(|it| it.origin == Origin::Written);
    let mut taken: HashSet<_> = written.map(|it| it.spec.guid).collect();
    for record in draft.records.iter_mut().filter(|it| it.origin == Origin::InId) {
        let is_free = taken.insert(record.spec.guid);
        record.origin = if is_free { Origin::Written } else { Origin::Counted };
    }
}

fn written_for_nodes(draft: &Draft) -> Result<HashSet<u64>, Remark> {
    let mut nodes = HashMap::new();
    for record in draft.records.iter().filter(|it| it.origin == Origin::Written) {
        let guid = record.spec.guid;
        if let Some(first) = nodes.insert(guid, record) {
            let other = &first.spec.id;
            let there = draft.cite(first.location);
            let cause = format!("the GUID {guid:#x} is also that of {other:?}, at {there}");
            return Err(draft.remark(record.location, cause));
        }
    }
    Ok(nodes.into_keys().collect())
}

/// A port may share its GUID with a node, as on many adapters, but not with another port. ibsim
/// reads no port's GUID, so one that is repeated is only dropped.
fn written_for_ports(draft: &mut Draft) -> impl Iterator<Item = u64> + use<> {
    let mut ports = HashMap::new();
    // A switch's port falls back on the GUID of its node, so that is kept for it.
    for (node, record) in (0..).map(NodeId).zip(&draft.records) {
        if record.spec.kind == NodeKind::Switch && record.origin == Origin::Written {
            ports.insert(record.spec.guid, PortId { node, number: 0 });
        }
    }
    for node in (0..draft.records.len() as u32).map(NodeId) {
        let first_number = u8::from(draft.spec(node).kind != NodeKind::Switch);
        for index in 0..draft.spec(node).end_ports.len() {
            let port = PortId { node, number: first_number + index as u8 };
            let guid = draft.spec(node).end_ports[index].guid;
            let owner = if guid == 0 { port } else { *ports.entry(guid).or_insert(port) };
            if owner != port {
                draft.records[node.0 as usize].spec.end_ports[index].guid = 0;
                let other = draft.name(owner);
                let cause =
                    format!("the port GUID {guid:#x} is also that of {other}, and is replaced");
                draft.warn(draft.line_of(port), cause);
            }
        }
    }
    ports.into_keys()
}
