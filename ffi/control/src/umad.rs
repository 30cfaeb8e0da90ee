//! What stands in for `/dev/infiniband/umadN` and `issmN`.
//!
//! Each open file is a `SOCK_SEQPACKET` socket to the daemon. A message on a umad socket, in either
//! direction, is a datagram of a [`Header`] and up to 256 bytes. The rest of a longer one follows in
//! datagrams of [`CHUNK_MARK`] and up to [`CHUNK_LEN`] bytes, which keep the socket readable while
//! its reader looks for a larger buffer. An issm socket gets one byte when it has the port.

use borsh::{BorshDeserialize, BorshSerialize};
use uhca_wire::mad::{HEADER_LEN, MAD_LEN, Mad, class, rmpp, smp};
use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const MAX_AGENTS: usize = 32;
/// The longest message, without its [`Header`].
pub const MAX_LEN: usize = 128 << 20;
pub const CHUNK_LEN: usize = 32 << 10;
/// A chunk starts with this, in the place where a header has its agent.
pub const CHUNK_MARK: [u8; 4] = [0xff; 4];

/// An open umad or issm file. A daemon never gives one out twice.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, BorshSerialize, BorshDeserialize,
)]
pub struct FileId(pub u64);

#[derive(Debug, Clone, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum UmadRequest {
    /// Gives [`UmadReply::Opened`] with the file's socket.
    Open { node: String, port: u8, kind: FileKind },
    /// Gives [`UmadReply::Agent`]. Like those below, it takes effect after all earlier writes.
    Register { file: FileId, registration: Registration },
    /// Gives [`UmadReply::Done`].
    Unregister { file: FileId, agent: u32 },
    /// Gives [`UmadReply::InFlight`]: whether that request still waits for its response.
    AskInFlight { file: FileId, transaction: Transaction },
    /// Gives [`UmadReply::Done`] with the daemon's end of the socket, to be handed to the next.
    Keep { file: FileId },
    /// Carries that end, and gives [`UmadReply::Done`].
    Reopen { file: FileId, saved: SavedFile },
    /// Gives [`UmadReply::Done`]. A request that the last daemon had comes back after this time.
    TimeOut { file: FileId, record: Record, millis: u32 },
}

/// A request as it comes back: its [`Header`], and that of its MAD.
pub type Record = [u8; Header::LEN + HEADER_LEN];

/// A file that was opened under an earlier daemon.
#[derive(Debug, Clone, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct SavedFile {
    pub node: String,
    pub port: u8,
    pub kind: SavedFileKind,
}

#[derive(Debug, Clone, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum SavedFileKind {
    /// The agents are indexed by their numbers.
    Umad { agents: Vec<Option<Registration>> },
    /// An issm file that owned its port.
    Issm,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum FileKind {
    Umad,
    /// While another has it open, this one waits or is refused with EAGAIN.
    Issm {
        waits: bool,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum UmadReply {
    Done,
    Opened(FileId),
    Agent(u32),
    InFlight(bool),
}

/// A request as its sender knows it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, BorshSerialize, BorshDeserialize)]
pub struct Transaction {
    pub agent: u32,
    pub class: u8,
    /// The half of the transaction id that the program chooses.
    pub tid: u32,
}

impl Transaction {
    pub fn of(header: &Header, mad: &Mad) -> Self {
        Self { agent: header.agent, class: mad.class(), tid: mad.tid() as u32 }
    }
}

/// The kernel's `ib_user_mad_hdr`, with its padding put to use.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    pub agent: u32,
    /// An error number, if this is a request that comes back to its sender.
    pub status: u32,
    pub timeout_ms: u32,
    pub retries: u32,
    pub length: u32,
    pub qpn: U32,
    pub qkey: U32,
    pub lid: U16,
    pub sl: u8,
    pub path_bits: u8,
    pub grh_present: u8,
    pub gid_index: u8,
    pub hop_limit: u8,
    pub traffic_class: u8,
    pub gid: [u8; 16],
    pub flow_label: U32,
    pub pkey_index: u16,
    pub reserved: u16,
    /// On the socket: how many bytes follow in chunks.
    pub more: u32,
}

impl Header {
    pub const LEN: usize = size_of::<Self>();
    /// The header's length for a program that has not asked for the P_Key index.
    pub const OLD_LEN: usize = std::mem::offset_of!(Self, pkey_index);
    /// In `reserved`, on the socket: the last daemon may have answered this request after all.
    pub const AFTER_RESTART: u16 = 1;
}

/// What an agent asks for. Whatever that is, it gets the responses to its own requests.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Registration {
    pub qpn: u32,
    /// 0 for none.
    pub class: u8,
    pub class_version: u8,
    /// A bit for each method whose requests it takes.
    pub methods: u128,
    pub oui: u32,
    pub rmpp_version: u8,
    /// The program makes and takes the segments itself.
    pub user_rmpp: bool,
}

impl Registration {
    /// Whether the MAD layer makes and takes the segments.
    pub fn has_rmpp(&self) -> bool {
        self.rmpp_version != 0 && !self.user_rmpp
    }

    /// Says why the kernel would refuse it, whatever else is registered.
    pub fn check(&self) -> Result<(), &'static str> {
        let is_subnet = matches!(self.class, class::SUBNET | class::SUBNET_DIRECTED);
        let has_oui = rmpp::OUI_CLASSES.contains(&self.class);
        refuse(self.qpn > 1, "the QP number is neither 0 nor 1")?;
        refuse(self.rmpp_version > rmpp::VERSION, "the RMPP version is neither 0 nor 1")?;
        if self.class == 0 {
            return refuse(self.user_rmpp, "user RMPP needs a class");
        }
        refuse(self.class >= 0x50 && !is_subnet, "there is no such class")?;
        refuse(self.class_version >= 0x83, "there is no such class version")?;
        refuse(self.oui >> 24 != 0 || has_oui && self.oui == 0, "the OUI is not valid")?;
        refuse(is_subnet != (self.qpn == 0), "QP0 is for subnet management, and QP1 for the rest")?;
        self.check_rmpp(self.class)
    }

    /// Says why the kernel would refuse this agent on `port` a message of `len` bytes.
    pub fn check_send(&self, port: u8, start: &Mad, len: usize) -> Result<(), &'static str> {
        let is_segmented = self.has_rmpp() && start.is_rmpp_active();
        refuse(len < rmpp::PAYLOAD, "a MAD has at least 36 bytes")?;
        refuse(len > MAD_LEN && !is_segmented, "more than 256 bytes need RMPP")?;
        refuse(len > MAX_LEN, "a message has at most 128 MiB")?;
        self.check_rmpp(start.class())?;
        let starts_directed = start.is_directed()
            && start.get(smp::RETURNING) == 0
            && start.get(smp::DR_SLID) == smp::DR_SLID.max();
        let hops = if starts_directed { start.get(smp::HOP_COUNT) } else { 0 };
        refuse(hops >= 64, "a directed route has at most 63 hops")?;
        let leaves_elsewhere = hops > 0 && start.0[Mad::INITIAL_PATH + 1] != port;
        refuse(leaves_elsewhere, "the directed route does not start at this port")
    }

    fn check_rmpp(&self, class: u8) -> Result<(), &'static str> {
        let lacks_it = self.rmpp_version != 0 && rmpp::data_offset(class).is_none();
        refuse(lacks_it, "the agent asks for RMPP, which the class does not have")
    }
}

fn refuse(condition: bool, reason: &'static str) -> Result<(), &'static str> {
    if condition { Err(reason) } else { Ok(()) }
}
