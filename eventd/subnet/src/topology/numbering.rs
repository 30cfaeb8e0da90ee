//! The GUIDs of nodes, as the lines before them and their ids decide.

use uhca_control::fabric::NodeKind;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    Written,
    /// A GUID that is taken from an id gives way to any other that is the same.
    InId,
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
            Some(guid) if origin == Origin::Counted => (guid, None, Origin::InId),
            _ => (guid, series.port.take(), origin),
        }
    }
}

/// The GUID in an id of ibnetdiscover's.
fn guid_in(id: &str) -> Option<u64> {
    let digits = id.strip_prefix(['S', 'H', 'R'])?.strip_prefix('-')?;
    u64::from_str_radix(digits, 16).ok().filter(|&guid| guid != 0 && digits.len() == 16)
}
