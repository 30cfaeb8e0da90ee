//! What a process has made on its devices, as it tells `uhca resource`.
//!
//! An inventory can be far larger than a message. The process sends the version stamp when it
//! begins, and again with a memfd that holds the inventory, so it never waits for the reader.

use std::io::{self, Write};

use borsh::{BorshDeserialize, BorshSerialize};

use uhca_pages::device::DeviceId;

use crate::cm::{Address, Handle, Transport};

/// A connection with open contexts, as the daemon knows it.
#[derive(Debug, Clone, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct ProcessReport {
    pub connection: u64,
    /// In the daemon's PID namespace, and 0 if the process is outside it.
    pub pid: u32,
    pub command: String,
    pub devices: Vec<DeviceId>,
    /// Whether it has a thread to ask. Without one it has no objects.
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
    /// The context's number in its process.
    pub context: u64,
    pub pds: Vec<PdReport>,
    pub srqs: Vec<SrqReport>,
    pub qps: Vec<QpReport>,
    pub cqs: Vec<CqReport>,
    pub mrs: Vec<MrReport>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum ReportedQpType {
    Rc,
    Uc,
    Ud,
    XrcSend,
    XrcRecv,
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
    /// An XRC receive QP has none.
    pub pd: Option<u64>,
}

#[derive(Debug, Clone, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct CqReport {
    pub handle: u32,
    pub size: u32,
    pub waiting: u32,
    /// How many queues complete on it.
    pub users: u64,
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

#[derive(Debug, Clone, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct PdReport {
    pub number: u64,
    /// How many objects belong to it.
    pub users: u64,
}

#[derive(Debug, Clone, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct SrqReport {
    pub handle: u32,
    pub pd: u64,
    /// The numbers of the QPs that receive from it, in rising order.
    pub qps: Vec<u32>,
    pub xrc: Option<XrcSrqReport>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, BorshSerialize, BorshDeserialize)]
pub struct XrcSrqReport {
    /// The number that requests name it by.
    pub number: u32,
    /// The first of its domain's QP numbers.
    pub domain: u32,
    /// The handle of its CQ.
    pub cq: u32,
}

/// An `rdma_cm_id`, which the daemon holds for a process.
#[derive(Debug, Clone, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct CmIdReport {
    pub handle: Handle,
    pub pid: u32,
    /// A listener on the wildcard address has none.
    pub port: Option<u8>,
    pub port_space: u16,
    pub transport: Transport,
    pub state: CmIdState,
    pub qpn: Option<u32>,
    pub source: Option<Address>,
    pub destination: Option<Address>,
}

/// The numbers are those of the kernel's `enum rdma_cm_state`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
#[borsh(use_discriminant = true)]
pub enum CmIdState {
    AddrQuery = 1,
    AddrResolved = 2,
    RouteQuery = 3,
    RouteResolved = 4,
    Connect = 5,
    Disconnect = 6,
    AddrBound = 7,
    Listen = 8,
    AddrinfoQuery = 11,
    AddrinfoResolved = 12,
}
