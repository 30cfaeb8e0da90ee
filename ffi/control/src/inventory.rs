//! What a process has made on its devices, as it tells `uhca resource`.
//!
//! An inventory can be far larger than a message. The process sends the version stamp when it
//! begins, and again with a memfd that holds the inventory, so it never waits for the reader.

use std::io::{self, Write};

use borsh::{BorshDeserialize, BorshSerialize};

use uhca_pages::device::DeviceId;

/// A connection with open contexts, as the daemon knows it.
#[derive(Debug, Clone, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct ProcessReport {
    pub connection: u64,
    /// In the daemon's PID namespace, and 0 if the process is outside it.
    pub pid: u32,
    pub command: String,
    pub devices: Vec<DeviceId>,
    /// Whether it has a progress thread to ask. Without one it has no QP, CQ or region.
    pub attached: bool,
}

/// The objects of each open context.
#[derive(Debug, Clone, Default, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Inventory(pub Vec<(DeviceId, Objects)>);

impl Inventory {
    pub fn write_to(&self, mut file: impl Write) -> io::Result<()> {
        file.write_all(&borsh::to_vec(self)?)
    }

    pub fn parse(bytes: &[u8]) -> io::Result<Self> {
        borsh::from_slice(bytes)
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Objects {
    pub qps: Vec<QpReport>,
    pub cqs: Vec<CqReport>,
    pub mrs: Vec<MrReport>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum ReportedQpType {
    Rc,
    Uc,
    Ud,
}

#[derive(Debug, Clone, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct QpReport {
    pub number: u32,
    pub kind: ReportedQpType,
    /// Numbered as in `enum ibv_qp_state`.
    pub state: u8,
    /// A QP in RESET has none.
    pub port: Option<u8>,
    /// The QP number and GID that it is connected to.
    pub peer: Option<(u32, [u8; 16])>,
    pub sq_psn: u32,
    pub rq_psn: u32,
    pub pd: u64,
}

#[derive(Debug, Clone, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct CqReport {
    pub handle: u32,
    pub size: u32,
    pub waiting: u32,
}

#[derive(Debug, Clone, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct MrReport {
    pub key: u32,
    pub address: u64,
    pub iova: u64,
    pub length: u64,
    /// Numbered as in `enum ibv_access_flags`.
    pub access: u32,
    pub pd: u64,
}
