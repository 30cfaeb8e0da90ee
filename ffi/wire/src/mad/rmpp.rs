//! The reliable multi-packet protocol, which carries what is too long for one MAD.

use super::field::fields;
use super::{HEADER_LEN, Mad, class};

pub const VERSION: u8 = 1;
/// Where the RMPP header ends, and what it calls the payload starts.
pub const PAYLOAD: usize = 36;
/// The vendors' classes that carry an OUI.
pub const OUI_CLASSES: std::ops::RangeInclusive<u8> = 0x30..=0x4f;

fields!(field {
    VERSION = 192, 8;
    TYPE = 200, 8;
    LAST = 213, 1;
    FIRST = 214, 1;
    ACTIVE = 215, 1;
    STATUS = 216, 8;
    SEGMENT = 224, 32;
    PAYLOAD_LENGTH = 256, 32;
    NEW_WINDOW_LAST = 256, 32;
    OUI = 296, 24;
});

pub mod kind {
    pub const DATA: u8 = 1;
    pub const ACK: u8 = 2;
    pub const STOP: u8 = 3;
    pub const ABORT: u8 = 4;
}

/// Why a transfer is stopped or aborted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    ResourcesExhausted = 1,
    TotalTimeTooLong = 118,
    BadLength = 119,
    BadFirstSegment = 120,
    BadType = 121,
    WindowTooSmall = 122,
    SegmentTooBig = 123,
    BadStatus = 124,
    UnsupportedVersion = 125,
}

/// The length of the headers that each segment repeats. None if the class has no RMPP.
pub fn data_offset(class: u8) -> Option<usize> {
    match class {
        class::ADMINISTRATION => Some(56),
        // Device management, device administration and boot information.
        0x06 | 0x10 | 0x12 => Some(64),
        _ => OUI_CLASSES.contains(&class).then_some(40),
    }
}

impl Mad {
    /// The start of a message, padded with zeros.
    pub fn from_prefix(bytes: &[u8]) -> Self {
        let mut mad = Self([0; super::MAD_LEN]);
        let len = bytes.len().min(mad.0.len());
        mad.0[..len].copy_from_slice(&bytes[..len]);
        mad
    }

    pub fn is_rmpp_active(&self) -> bool {
        data_offset(self.class()).is_some() && self.get(field::ACTIVE) != 0
    }

    pub fn clear_rmpp_header(&mut self) {
        self.0[HEADER_LEN..PAYLOAD].fill(0);
    }
}
