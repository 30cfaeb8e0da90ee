//! Management datagrams.

pub mod attributes;
mod field;
pub mod rmpp;
pub mod sa;

pub use self::field::Field;
use self::field::fields;
use crate::Gid;

pub const MAD_LEN: usize = 256;
pub const HEADER_LEN: usize = 24;
/// The attribute of a subnet management packet.
pub type SmpData = [u8; 64];

/// Reads the GID that starts at `offset`. Panics if `bytes` ends before it does.
pub(crate) fn gid_at(bytes: &[u8], offset: usize) -> Gid {
    Gid(std::array::from_fn(|index| bytes[offset + index]))
}

pub mod class {
    pub const SUBNET: u8 = 0x01;
    pub const ADMINISTRATION: u8 = 0x03;
    pub const PERFORMANCE: u8 = 0x04;
    pub const BASEBOARD: u8 = 0x05;
    pub const CONNECTION: u8 = 0x07;
    pub const SUBNET_DIRECTED: u8 = 0x81;
}

pub mod method {
    pub const GET: u8 = 0x01;
    pub const SET: u8 = 0x02;
    pub const SEND: u8 = 0x03;
    pub const TRAP: u8 = 0x05;
    pub const TRAP_REPRESS: u8 = 0x07;
    /// The bit that marks a response.
    pub const RESPONSE: u8 = 0x80;
    pub const GET_RESP: u8 = 0x81;
}

/// The status codes that all classes share.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Status {
    BadVersion = 0x04,
    UnsupportedMethod = 0x08,
    UnsupportedAttribute = 0x0c,
    InvalidValue = 0x1c,
}

fields!(header {
    BASE_VERSION = 0, 8;
    CLASS = 8, 8;
    CLASS_VERSION = 16, 8;
    METHOD = 24, 8;
    STATUS = 32, 16;
    TID = 64, 64;
    ATTRIBUTE = 128, 16;
    MODIFIER = 160, 32;
});

fields!(
    /// What subnet management packets add. All but the M_Key is for directed routes.
    smp {
        RETURNING = 32, 1;
        STATUS = 33, 15;
        HOP_POINTER = 48, 8;
        HOP_COUNT = 56, 8;
        M_KEY = 192, 64;
        DR_SLID = 256, 16;
        DR_DLID = 272, 16;
    }
);

/// One management datagram. Any bytes make one.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Mad(pub [u8; MAD_LEN]);

impl Mad {
    /// Where the attribute starts, in subnet and in performance management.
    pub const DATA: usize = 64;
    /// Where the ports of a directed route lie, indexed by hop.
    pub const INITIAL_PATH: usize = 128;
    pub const RETURN_PATH: usize = 192;

    /// With base and class version 1.
    pub fn new(class: u8, method: u8, attribute: u16, modifier: u32) -> Self {
        let mut mad = Self([0; MAD_LEN]);
        mad.0[..4].copy_from_slice(&[1, class, 1, method]);
        mad.set(header::ATTRIBUTE, attribute);
        mad.set(header::MODIFIER, modifier);
        mad
    }

    #[inline]
    pub fn get(&self, field: Field) -> u64 {
        field.get(&self.0)
    }

    #[inline]
    pub fn set(&mut self, field: Field, value: impl Into<u64>) {
        field.set(&mut self.0, value);
    }

    pub fn class(&self) -> u8 {
        self.get(header::CLASS) as u8
    }

    pub fn method(&self) -> u8 {
        self.get(header::METHOD) as u8
    }

    pub fn tid(&self) -> u64 {
        self.get(header::TID)
    }

    pub fn attribute(&self) -> u16 {
        self.get(header::ATTRIBUTE) as u16
    }

    pub fn modifier(&self) -> u32 {
        self.get(header::MODIFIER) as u32
    }

    pub fn is_smp(&self) -> bool {
        matches!(self.class(), class::SUBNET | class::SUBNET_DIRECTED)
    }

    pub fn is_directed(&self) -> bool {
        self.class() == class::SUBNET_DIRECTED
    }

    pub fn is_response(&self) -> bool {
        self.method() & method::RESPONSE != 0
            || self.method() == method::TRAP_REPRESS
            || self.class() == class::BASEBOARD && self.modifier() & 1 != 0
    }

    /// Without the direction bit of a directed route.
    pub fn status(&self) -> u16 {
        self.get(if self.is_directed() { smp::STATUS } else { header::STATUS }) as u16
    }

    pub fn smp_data(&self) -> &SmpData {
        self.0[Self::DATA..].first_chunk().expect("a MAD is longer")
    }

    /// The GetResp to this request, with the request's data.
    pub fn response(&self, error: Option<Status>) -> Self {
        let mut response = self.clone();
        response.set(header::METHOD, method::GET_RESP);
        response.set(header::STATUS, error.map_or(0, |status| status as u16));
        response.set(smp::RETURNING, self.is_directed());
        response
    }
}
