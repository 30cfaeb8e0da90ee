//! The transport headers of one packet, as a validated value.

use std::time::Duration;

use crate::{Psn, Qpn};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum QpType {
    Rc,
    Uc,
    Ud,
    XrcSend,
    XrcRecv,
}

impl QpType {
    #[inline(always)]
    pub fn is_reliable(self) -> bool {
        !matches!(self, Self::Uc | Self::Ud)
    }

    /// The type of the QPs whose packets one of this type takes.
    #[inline(always)]
    pub fn peer(self) -> Self {
        match self {
            Self::XrcSend => Self::XrcRecv,
            Self::XrcRecv => Self::XrcSend,
            same => same,
        }
    }
}

/// The BTH and the extension headers that its opcode calls for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Header {
    /// The type of the sending QP.
    pub qp_type: QpType,
    pub operation: Operation,
    pub destination: Qpn,
    /// The SRQ in the XRCETH, which only the packets of an XRC send QP have. It is 0 in all others.
    pub srqn: Qpn,
    pub psn: Psn,
    pub pkey: u16,
    pub solicited: bool,
    pub ack_request: bool,
    /// MigReq: the sender's path migration state is Migrated.
    pub migrated: bool,
}

/// Where a packet lies in its message.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Position {
    pub first: bool,
    pub last: bool,
}

impl Position {
    pub const ONLY: Self = Self { first: true, last: true };
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Operation {
    /// `extra` is sent with the last packet alone.
    Send {
        position: Position,
        extra: Extra,
    },
    /// The first packet has the RETH, and `immediate` is sent with the last alone.
    Write {
        reth: Option<Reth>,
        last: bool,
        immediate: Option<u32>,
    },
    ReadRequest(Reth),
    /// A middle packet does not carry its AETH.
    ReadResponse {
        position: Position,
        aeth: Aeth,
    },
    Acknowledge(Aeth),
    Atomic {
        op: AtomicOp,
        address: u64,
        rkey: u32,
    },
    AtomicAcknowledge {
        aeth: Aeth,
        original: u64,
    },
    /// Has eight bytes of payload, and is answered by an empty read response.
    AtomicWrite(Reth),
    /// Asks that earlier writes be placed, and is answered by an empty read response.
    Flush(Feth, Reth),
    /// The one operation of UD.
    Datagram {
        deth: Deth,
        immediate: Option<u32>,
    },
}

/// The word that a send may carry beside its payload.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Extra {
    #[default]
    None,
    Immediate(u32),
    Invalidate(u32),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum AtomicOp {
    CompareSwap { compare: u64, swap: u64 },
    FetchAdd(u64),
}

/// RDMA extended transport header.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Reth {
    pub address: u64,
    pub rkey: u32,
    pub len: u32,
}

/// Flush extended transport header.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Feth {
    /// The placement type: four bits, of which [`Self::GLOBAL`] and [`Self::PERSISTENT`] are defined.
    pub placement: u8,
    /// The selectivity level: two bits, which may be [`Self::RANGE`] or [`Self::REGION`].
    pub selectivity: u8,
}

impl Feth {
    pub const GLOBAL: u8 = 1;
    pub const PERSISTENT: u8 = 2;
    pub const RANGE: u8 = 0;
    pub const REGION: u8 = 1;

    pub fn is_defined(self) -> bool {
        (1..=Self::GLOBAL | Self::PERSISTENT).contains(&self.placement)
            && self.selectivity <= Self::REGION
    }
}

/// Datagram extended transport header.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Deth {
    pub qkey: u32,
    pub source: Qpn,
}

/// ACK extended transport header.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Aeth {
    pub syndrome: Syndrome,
    /// The messages that the responder has finished, modulo 2^24.
    pub msn: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Syndrome {
    Ack { credits: u8 },
    RnrNak { timer: u8 },
    Nak(Nak),
}

impl Syndrome {
    /// The credit count 31 says that the responder does not give credits.
    pub const ACK: Self = Self::Ack { credits: 31 };

    /// The wait that an RNR timer code asks for: from 10 µs at 1, growing by turns by a half and
    /// by a third, with 0 standing for 32.
    pub fn rnr_delay(timer: u8) -> Duration {
        let units = match timer & 31 {
            0 => 1 << 16,
            1 => 1,
            code => (2 + u64::from(code & 1)) << (code / 2 - 1),
        };
        Duration::from_micros(10 * units)
    }
}

impl Default for Syndrome {
    fn default() -> Self {
        Self::ACK
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Nak {
    Sequence = 0,
    InvalidRequest = 1,
    RemoteAccess = 2,
    RemoteOperation = 3,
}

impl Operation {
    /// Whether a responder sends this, and not a requester.
    pub fn is_response(&self) -> bool {
        matches!(
            self,
            Self::ReadResponse { .. } | Self::Acknowledge(_) | Self::AtomicAcknowledge { .. }
        )
    }

    #[inline]
    pub fn position(&self) -> Position {
        match *self {
            Self::Send { position, .. } | Self::ReadResponse { position, .. } => position,
            Self::Write { reth, last, .. } => Position { first: reth.is_some(), last },
            _ => Position::ONLY,
        }
    }
}

impl Header {
    /// The number by which the packet is steered to a process. SRQs are numbered among the QPs.
    #[inline]
    pub fn recipient(&self) -> Qpn {
        if self.qp_type == QpType::XrcSend { self.srqn } else { self.destination }
    }

    /// Takes this as the header of a run of packets of one message, and gives the header of a part
    /// of the run: the part starts `skip` packets in, and `to_end` says whether it ends the run.
    #[inline]
    pub fn part(&self, skip: u32, to_end: bool) -> Self {
        let whole = self.operation.position();
        let position = Position { first: whole.first && skip == 0, last: whole.last && to_end };
        let operation = match self.operation {
            Operation::Send { extra, .. } => {
                Operation::Send { position, extra: if position.last { extra } else { Extra::None } }
            }
            Operation::Write { reth, immediate, .. } => Operation::Write {
                reth: reth.filter(|_| position.first),
                last: position.last,
                immediate: immediate.filter(|_| position.last),
            },
            Operation::ReadResponse { aeth, .. } => Operation::ReadResponse { position, aeth },
            other => other,
        };
        Self {
            operation,
            psn: self.psn + skip,
            solicited: self.solicited && position.last,
            ack_request: self.ack_request && to_end,
            ..*self
        }
    }

    /// The inverse of [`Self::part`]: this run of `count` packets with `next` added, if that is
    /// the packet that follows it in the same message.
    #[inline]
    pub fn joined(&self, count: u32, next: &Self) -> Option<Self> {
        let before = self.operation.position();
        let after = next.operation.position();
        let follows = !before.last
            && !after.first
            && next.srqn == self.srqn
            && (next.psn, next.destination, next.qp_type, next.pkey)
                == (self.psn + count, self.destination, self.qp_type, self.pkey);
        let position = Position { first: before.first, last: after.last };
        let operation = match (self.operation, next.operation) {
            (Operation::Send { .. }, Operation::Send { extra, .. }) => {
                Operation::Send { position, extra }
            }
            (Operation::Write { reth, .. }, Operation::Write { last, immediate, .. }) => {
                Operation::Write { reth, last, immediate }
            }
            (Operation::ReadResponse { aeth: front, .. }, Operation::ReadResponse { aeth, .. }) => {
                // A middle packet carries no AETH, so the run keeps the first packet's.
                Operation::ReadResponse { position, aeth: if after.last { aeth } else { front } }
            }
            _ => return None,
        };
        follows.then_some(Self {
            operation,
            psn: self.psn,
            ack_request: self.ack_request || next.ack_request,
            ..*next
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rnr_delays_follow_the_specifications_table() {
        let micros = [0, 1, 2, 3, 4, 5, 12, 13, 31].map(|c| Syndrome::rnr_delay(c).as_micros());
        assert_eq!(micros, [655_360, 10, 20, 30, 40, 60, 640, 960, 491_520]);
    }

    /// Whole messages that can take several packets, starting just before the PSN wraps.
    fn messages() -> [Header; 5] {
        let (position, reth) = (Position::ONLY, Some(Reth { address: 1, rkey: 2, len: 3 }));
        [
            Operation::Send { position, extra: Extra::Immediate(4) },
            Operation::Send { position, extra: Extra::Invalidate(5) },
            Operation::Write { reth, last: true, immediate: None },
            Operation::Write { reth, last: true, immediate: Some(6) },
            Operation::ReadResponse { position, aeth: Aeth { msn: 7, ..Aeth::default() } },
        ]
        .map(|operation| Header {
            qp_type: QpType::Rc,
            operation,
            destination: Qpn::new(8),
            psn: Psn::new(0xff_fffe),
            pkey: 0xffff,
            solicited: true,
            ack_request: true,
            migrated: false,
            srqn: Qpn::new(0),
        })
    }

    #[test]
    fn joining_the_parts_of_any_run_gives_the_run() {
        let runs = [(0, true), (0, false), (1, true), (1, false)];
        for run in messages().iter().flat_map(|whole| runs.map(|(skip, end)| whole.part(skip, end)))
        {
            for packets in 2..6 {
                let joined = (1..packets).try_fold(run.part(0, false), |front, count| {
                    front.joined(count, &run.part(count, count + 1 == packets))
                });
                assert_eq!(joined, Some(run));
            }
        }
    }

    #[test]
    fn a_middle_read_response_leaves_the_aeth_of_the_first() {
        let [.., response] = messages();
        let (front, mut bytes) = (response.part(0, false), [0; crate::MAX_HEADER]);
        response.part(1, false).emit(0, &mut bytes);
        assert_eq!(front.joined(1, &Header::parse(&bytes).unwrap().header), Some(front));
    }

    #[test]
    fn only_the_next_packet_of_the_same_message_joins() {
        for whole in messages() {
            let (front, next) = (whole.part(0, false), whole.part(1, true));
            for stranger in [
                whole.part(2, true),
                Header { psn: next.psn, ..whole },
                Header { destination: Qpn::new(9), ..next },
                Header { qp_type: QpType::Uc, ..next },
                Header { pkey: 0x7fff, ..next },
                Header { srqn: Qpn::new(9), ..next },
            ] {
                assert_eq!(front.joined(1, &stranger), None, "{stranger:?}");
            }
            assert_eq!(whole.joined(1, &next), None);
        }
        let [send, _, write, ..] = messages();
        assert_eq!(send.part(0, false).joined(1, &write.part(1, true)), None);
    }
}
