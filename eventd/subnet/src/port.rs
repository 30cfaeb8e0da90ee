//! One port of a node: its PortInfo, its tables and its counters.

use std::time::Instant;

use uhca_control::fabric::{Speed, Width};
use uhca_pages::device::FULL_MEMBER;
use uhca_wire::mad::attributes::port_info::*;
use uhca_wire::mad::{Field, SmpData};

use crate::counters::Counters;

/// Entries in the P_Key table of an HCA's port, and in that of a switch's.
pub const HCA_PKEYS: usize = 64;
pub const SWITCH_PKEYS: usize = 32;
pub const GUIDS: usize = 8;
/// Entries in each of the two VL arbitration tables.
pub const ARBITRATION_ENTRIES: usize = 8;
pub const MTU_4096: u8 = 5;
/// VL0 to VL7.
pub const EIGHT_VLS: u8 = 4;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum State {
    Down = 1,
    Init,
    Armed,
    Active,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PhysState {
    Polling = 2,
    Disabled = 3,
    LinkUp = 5,
}

/// The three fields of one kind of link mode, each a mask.
#[derive(Clone, Copy)]
pub(crate) struct Modes {
    pub supported: Field,
    pub enabled: Field,
    pub active: Field,
}

pub(crate) const WIDTHS: Modes = Modes {
    supported: LINK_WIDTH_SUPPORTED,
    enabled: LINK_WIDTH_ENABLED,
    active: LINK_WIDTH_ACTIVE,
};
pub(crate) const SPEEDS: Modes = Modes {
    supported: LINK_SPEED_SUPPORTED,
    enabled: LINK_SPEED_ENABLED,
    active: LINK_SPEED_ACTIVE,
};
pub(crate) const EXTENDED_SPEEDS: Modes = Modes {
    supported: LINK_SPEED_EXT_SUPPORTED,
    enabled: LINK_SPEED_EXT_ENABLED,
    active: LINK_SPEED_EXT_ACTIVE,
};
const WIDEST_FIRST: [Width; 5] = [Width::X12, Width::X8, Width::X4, Width::X2, Width::X1];

/// The tables that most ports of a large fabric never have changed.
#[derive(Debug, Clone, Default)]
pub(crate) struct Tables {
    pub alias_guids: [u64; GUIDS],
    /// There is one table for each input port.
    pub sl_to_vl: Vec<[u8; 8]>,
    /// Low priority, then high.
    pub arbitration: [[u8; 2 * ARBITRATION_ENTRIES]; 2],
    /// When the M_Key stops protecting, unless its holder is heard from first.
    pub lease_ends: Option<Instant>,
}

#[derive(Debug, Clone)]
pub struct Port {
    pub guid: u64,
    pub counters: Counters,
    /// PortInfo, less what depends on the request.
    pub(crate) info: SmpData,
    /// Up to the last entry in use.
    pub(crate) pkeys: smallvec::SmallVec<[u16; 8]>,
    pub(crate) fdr10: bool,
    pub(crate) tables: Option<Box<Tables>>,
}

impl Port {
    pub(crate) fn new() -> Self {
        let mut port = Self {
            guid: 0,
            counters: Counters::default(),
            info: [0; 64],
            pkeys: smallvec::smallvec![0xffff],
            fdr10: false,
            tables: None,
        };
        let defaults = [
            (PORT_STATE, State::Down as u8),
            (PORT_PHYSICAL_STATE, PhysState::Polling as u8),
            (LINK_DOWN_DEFAULT_STATE, PhysState::Polling as u8),
            (NEIGHBOR_MTU, MTU_4096),
            (MTU_CAP, MTU_4096),
            (VL_CAP, EIGHT_VLS),
            (OPERATIONAL_VLS, EIGHT_VLS),
            (VL_ARBITRATION_HIGH_CAP, ARBITRATION_ENTRIES as u8),
            (VL_ARBITRATION_LOW_CAP, ARBITRATION_ENTRIES as u8),
        ];
        for (field, value) in defaults {
            port.set(field, value);
        }
        port.support(Width::X4, Speed::Edr);
        port
    }

    /// A field of PortInfo.
    #[inline]
    pub fn get(&self, field: Field) -> u64 {
        field.get(&self.info)
    }

    #[inline]
    pub(crate) fn set(&mut self, field: Field, value: impl Into<u64>) {
        field.set(&mut self.info, value);
    }

    /// Adds to a counter of PortInfo, which stops at its largest value.
    pub fn count(&mut self, field: Field, amount: u64) {
        self.set(field, self.get(field).saturating_add(amount).min(field.max()));
    }

    pub(crate) fn tables_mut(&mut self) -> &mut Tables {
        self.tables.get_or_insert_default()
    }

    pub fn state(&self) -> State {
        match self.get(PORT_STATE) {
            2 => State::Init,
            3 => State::Armed,
            4 => State::Active,
            _ => State::Down,
        }
    }

    pub fn is_disabled(&self) -> bool {
        self.get(PORT_PHYSICAL_STATE) == PhysState::Disabled as u64
    }

    pub fn lid(&self) -> u16 {
        self.get(LID) as u16
    }

    pub fn has_lid(&self, lid: u16) -> bool {
        self.lid() != 0 && (lid ^ self.lid()) >> self.get(LMC) == 0
    }

    /// The port's own GUID, and then those that the manager gave it. An empty slot is 0.
    pub fn guids(&self) -> [u64; GUIDS] {
        let mut guids = self.tables.as_ref().map(|it| it.alias_guids).unwrap_or_default();
        guids[0] = self.guid;
        guids
    }

    /// The P_Key table, up to the last entry in use.
    pub fn pkeys(&self) -> &[u16] {
        &self.pkeys
    }

    /// The entry under which the port takes a packet. Two limited members cannot talk.
    pub fn pkey_index(&self, pkey: u16) -> Option<usize> {
        let matches = |own: u16| (own | pkey) & FULL_MEMBER != 0 && same_partition(own, pkey);
        self.pkeys.iter().position(|&own| matches(own))
    }

    /// Whether a switch's port that enforces partitions lets a packet by. It stands in for the
    /// port behind it, so a limited member may send, and receive only from a full one.
    pub(crate) fn lets_in(&self, pkey: u16) -> bool {
        let covers = |&own: &u16| same_partition(own, pkey) && own >= pkey;
        self.get(PARTITION_ENFORCEMENT_INBOUND) == 0 || self.pkeys.iter().any(covers)
    }

    pub(crate) fn lets_out(&self, pkey: u16) -> bool {
        self.get(PARTITION_ENFORCEMENT_OUTBOUND) == 0 || self.pkey_index(pkey).is_some()
    }

    /// Whether the link runs at FDR10, which PortInfo shows as QDR.
    pub fn is_fdr10(&self) -> bool {
        self.fdr10 && self.get(LINK_SPEED_ACTIVE) == 4
    }

    /// Supports this width and speed, and the lesser ones that go with them.
    pub fn support(&mut self, width: Width, speed: Speed) {
        let widths = match width {
            Width::X2 => width as u8 | Width::X1 as u8,
            _ => width as u8 * 2 - 1,
        };
        let (speeds, extended): (u8, u8) = match speed {
            Speed::Sdr => (1, 0),
            Speed::Ddr => (3, 0),
            Speed::Qdr | Speed::Fdr10 => (7, 0),
            Speed::Fdr => (7, 1),
            Speed::Edr => (7, 3),
            Speed::Hdr => (7, 7),
            Speed::Ndr | Speed::Xdr => (7, 15),
        };
        for (modes, mask) in [(WIDTHS, widths), (SPEEDS, speeds), (EXTENDED_SPEEDS, extended)] {
            self.set(modes.supported, mask);
            self.set(modes.enabled, mask);
        }
        self.fdr10 = speed == Speed::Fdr10;
        self.train(&self.info.clone());
    }

    /// Takes the best width and speed that both ends have enabled, and says whether there are any.
    pub(crate) fn train(&mut self, peer: &SmpData) -> bool {
        let [widths, speeds, extended] = [WIDTHS, SPEEDS, EXTENDED_SPEEDS]
            .map(|modes| self.get(modes.enabled) & modes.enabled.get(peer));
        let width = WIDEST_FIRST.into_iter().find(|&width| widths & width as u64 != 0);
        let Some(width) = width.filter(|_| speeds != 0) else { return false };
        let best = |mask: u64| mask.checked_ilog2().map_or(0u64, |bit| 1 << bit);
        self.set(WIDTHS.active, width as u8);
        self.set(SPEEDS.active, best(speeds));
        self.set(EXTENDED_SPEEDS.active, best(extended));
        true
    }
}

fn same_partition(one: u16, other: u16) -> bool {
    one & !FULL_MEMBER != 0 && (one ^ other) & !FULL_MEMBER == 0
}
