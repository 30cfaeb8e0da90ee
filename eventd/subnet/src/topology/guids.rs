//! The GUIDs that a file leaves out, and the check that none is given twice.

use std::collections::{HashMap, HashSet};

use uhca_control::fabric::{NodeId, NodeKind, PortId};

use super::Remark;
use super::reader::Draft;

/// This has the bit that marks an address as locally administered.
const FIRST_SPARE: u64 = 0x0200_00ff_0000_0001;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    Written,
    /// A GUID that was counted gives way to one that is written.
    Counted,
}

/// Counts GUIDs as ibsim does, so that partition files written for it still fit.
pub struct Numbering([Series; 3]);

struct Series {
    base: u64,
    next: u64,
    origin: Origin,
    port: Option<u64>,
}

impl Default for Numbering {
    fn default() -> Self {
        let series = |base| Series { base, next: base, origin: Origin::Counted, port: None };
        Self([0x10_0000, 0x20_0000, 0x30_0000].map(series))
    }
}

impl Numbering {
    pub fn set(
        &mut self,
        kind: NodeKind,
        value: u64,
        is_relative: bool,
        port: Option<u64>,
    ) -> Result<(), String> {
        let series = &mut self.0[kind as usize - 1];
        let (base, offset) = if is_relative { (series.base, value) } else { (value, 0) };
        let next = base.checked_add(offset).filter(|&guid| guid != 0);
        let next = next.ok_or("a GUID must not be 0, or have more than 64 bits")?;
        *series = Series { base, next, origin: Origin::Written, port };
        Ok(())
    }

    /// The GUIDs of the next node, and of its port 0 if that is written.
    pub fn next(&mut self, kind: NodeKind, id: &str, ports: u8) -> (u64, Option<u64>, Origin) {
        let series = &mut self.0[kind as usize - 1];
        let guid = series.next;
        let origin = std::mem::replace(&mut series.origin, Origin::Counted);
        let used = if kind == NodeKind::Switch { 1 } else { u64::from(ports) + 1 };
        series.next = guid.wrapping_add(used);
        match guid_in(id) {
            Some(guid) if origin == Origin::Counted => (guid, None, Origin::Written),
            _ => (guid, series.port.take(), origin),
        }
    }
}

/// The GUID in an id of ibnetdiscover's.
fn guid_in(id: &str) -> Option<u64> {
    let digits = id.strip_prefix(['S', 'H', 'R'])?.strip_prefix('-')?;
    u64::from_str_radix(digits, 16).ok().filter(|&guid| guid != 0 && digits.len() == 16)
}

pub fn complete(draft: &mut Draft) -> Result<(), Remark> {
    let mut taken = written(draft)?;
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

/// Every GUID that is written. A port may share one with a node, as on many adapters.
fn written(draft: &Draft) -> Result<HashSet<u64>, Remark> {
    let mut nodes = HashMap::new();
    let mut ports = HashMap::new();
    for (node, record) in (0..).map(NodeId).zip(&draft.records) {
        let spec = &record.spec;
        let is_written = record.origin == Origin::Written;
        if is_written && let Some(first) = nodes.insert(spec.guid, record) {
            let other = &first.spec.id;
            let there = draft.cite(first.location);
            let cause = format!("the GUID {:#x} is also that of {other:?}, at {there}", spec.guid);
            return Err(draft.remark(record.location, cause));
        }
        let is_switch = spec.kind == NodeKind::Switch;
        for (number, end) in (u8::from(!is_switch)..=spec.ports).zip(&spec.end_ports) {
            let guid = if end.guid == 0 && is_switch && is_written { spec.guid } else { end.guid };
            let port = PortId { node, number };
            let location =
                draft.by_port.get(&port).map_or(record.location, |&it| draft.ends[it].location);
            if guid != 0
                && let Some((other, there)) = ports.insert(guid, (port, location))
            {
                let other = draft.name(other);
                let there = draft.cite(there);
                let cause = format!("the port GUID {guid:#x} is also that of {other}, at {there}");
                return Err(draft.remark(location, cause));
            }
        }
    }
    Ok(nodes.into_keys().chain(ports.into_keys()).collect())
}
