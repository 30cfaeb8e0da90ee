//! Work requests.

use smallvec::SmallVec;
use uhca_wire::{AtomicOp, Extra, Feth, Path, Qpn};

use crate::Status;
use crate::keys::Bind;
use crate::sge::SgeList;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct RecvRequest {
    pub id: u64,
    pub sges: SgeList,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SendRequest {
    pub id: u64,
    pub opcode: Opcode,
    pub data: Data,
    pub signalled: bool,
    /// The request waits for all earlier reads and atomics.
    pub fence: bool,
    pub solicited: bool,
    /// The SRQ that an XRC send QP's request is for. It is 0 on other QPs.
    pub srqn: Qpn,
    /// The request is made to end with this status. One of a peer's needs an RC QP.
    pub injected: Option<Status>,
}

impl SendRequest {
    /// Moves the request out. It is passed by reference until then, since each move copies it.
    #[inline(always)]
    pub(crate) fn take(&mut self) -> Self {
        Self { data: std::mem::replace(&mut self.data, Data::Sges(SgeList::new())), ..*self }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Data {
    Sges(SgeList),
    /// The bytes were copied when the request was posted.
    Inline(SmallVec<[u8; 64]>),
}

impl Data {
    #[inline]
    pub(crate) fn len(&self) -> u64 {
        match self {
            Self::Sges(sges) if sges.len() == 1 => sges[0].len.into(),
            Self::Sges(sges) => sges.iter().map(|sge| u64::from(sge.len)).sum(),
            Self::Inline(bytes) => bytes.len() as u64,
        }
    }
}

/// Memory of the peer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Remote {
    pub address: u64,
    pub rkey: u32,
}

/// Where a datagram goes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Destination {
    pub path: Path,
    pub qpn: Qpn,
    pub qkey: u32,
}

/// Immediate data is the number that its four bytes make when read big-endian.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Opcode {
    Send(Extra),
    Datagram { to: Destination, immediate: Option<u32> },
    Write { to: Remote, immediate: Option<u32> },
    Read(Remote),
    Atomic(Remote, AtomicOp),
    AtomicWrite(Remote),
    Flush { of: Remote, len: u32, feth: Feth },
    Bind(Bind),
    Invalidate(u32),
}

impl Opcode {
    /// Whether only a response of its own completes the request, and no plain ACK.
    #[inline]
    pub(crate) fn awaits_response(&self) -> bool {
        matches!(self, Self::Read(_) | Self::Atomic(..) | Self::AtomicWrite(_) | Self::Flush { .. })
    }

    /// Whether the request's SGEs are written to.
    #[inline]
    pub fn scatters(&self) -> bool {
        matches!(self, Self::Read(_) | Self::Atomic(..))
    }
}
