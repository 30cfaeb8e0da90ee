//! Transport headers to and from bytes.

use crate::{
    Aeth, AtomicOp, Deth, Extra, Feth, Header, Nak, Operation, Position, Psn, QpType, Qpn, Reth,
    Syndrome,
};

/// The longest run of transport headers: a BTH, an XRCETH and an AtomicETH, in whole 64-bit words.
pub const MAX_HEADER: usize = 48;

// The low five bits of an opcode. Sends and writes have six forms each, in the order of `form`.
const SEND: u8 = 0x00;
const WRITE: u8 = 0x06;
const READ_REQUEST: u8 = 0x0c;
const READ_RESPONSE_FIRST: u8 = 0x0d;
const READ_RESPONSE_MIDDLE: u8 = 0x0e;
const READ_RESPONSE_LAST: u8 = 0x0f;
const READ_RESPONSE_ONLY: u8 = 0x10;
const ACKNOWLEDGE: u8 = 0x11;
const ATOMIC_ACKNOWLEDGE: u8 = 0x12;
const COMPARE_SWAP: u8 = 0x13;
const FETCH_ADD: u8 = 0x14;
const SEND_LAST_INVALIDATE: u8 = 0x16;
const SEND_ONLY_INVALIDATE: u8 = 0x17;
const FLUSH: u8 = 0x1c;
const ATOMIC_WRITE: u8 = 0x1d;

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    #[error("the packet ends inside its headers")]
    Truncated,
    #[error("opcode {0:#04x} is not supported")]
    Opcode(u8),
    #[error("the transport header version is not 0")]
    Version,
    #[error("AETH syndrome {0:#04x} is reserved")]
    Syndrome(u8),
}

/// The headers at the start of a packet.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Parsed {
    pub header: Header,
    /// The bytes that the headers take.
    pub len: usize,
    /// The bytes of padding after the payload.
    pub padding: usize,
}

/// The bytes that round a payload up to whole words.
pub const fn padding(payload_len: usize) -> usize {
    payload_len.wrapping_neg() & 3
}

const fn form(position: Position, immediate: bool) -> u8 {
    match (position.first, position.last) {
        (true, false) => 0,
        (false, false) => 1,
        (false, true) => 2 + immediate as u8,
        (true, true) => 4 + immediate as u8,
    }
}

/// The inverse of [`form`].
const fn from_form(form: u8) -> (Position, bool) {
    (Position { first: form == 0 || form >= 4, last: form >= 2 }, form == 3 || form == 5)
}

struct Writer<'a> {
    bytes: &'a mut [u8; MAX_HEADER],
    len: usize,
}

impl Writer<'_> {
    #[inline]
    fn word(&mut self, value: u32) {
        self.bytes[self.len..self.len + 4].copy_from_slice(&value.to_be_bytes());
        self.len += 4;
    }

    #[inline]
    fn optional(&mut self, value: Option<u32>) {
        if let Some(value) = value {
            self.word(value);
        }
    }

    #[inline]
    fn long(&mut self, value: u64) {
        self.word((value >> 32) as u32);
        self.word(value as u32);
    }

    #[inline]
    fn reth(&mut self, reth: Reth) {
        self.long(reth.address);
        self.word(reth.rkey);
        self.word(reth.len);
    }

    #[inline]
    fn aeth(&mut self, aeth: Aeth) {
        let syndrome = match aeth.syndrome {
            Syndrome::Ack { credits } => credits & 31,
            Syndrome::RnrNak { timer } => 0x20 | timer & 31,
            Syndrome::Nak(nak) => 0x60 | nak as u8,
        };
        self.word(u32::from(syndrome) << 24 | aeth.msn & 0xff_ffff);
    }

    /// Writes the extension headers, and returns the low bits of the opcode.
    #[inline(always)]
    fn extensions(&mut self, operation: Operation) -> u8 {
        let position = operation.position();
        match operation {
            Operation::Send { extra: Extra::Invalidate(rkey), .. } if position.last => {
                self.word(rkey);
                SEND_LAST_INVALIDATE + u8::from(position.first)
            }
            Operation::Send { extra: Extra::Immediate(value), .. } if position.last => {
                self.word(value);
                SEND + form(position, true)
            }
            Operation::Send { .. } => SEND + form(position, false),
            Operation::Write { reth, last, immediate } => {
                if let Some(reth) = reth {
                    self.reth(reth);
                }
                self.optional(immediate.filter(|_| last));
                WRITE + form(position, immediate.is_some())
            }
            Operation::ReadRequest(reth) => {
                self.reth(reth);
                READ_REQUEST
            }
            Operation::ReadResponse { aeth, .. } => {
                let code = match (position.first, position.last) {
                    (false, false) => return READ_RESPONSE_MIDDLE,
                    (true, false) => READ_RESPONSE_FIRST,
                    (false, true) => READ_RESPONSE_LAST,
                    (true, true) => READ_RESPONSE_ONLY,
                };
                self.aeth(aeth);
                code
            }
            Operation::Acknowledge(aeth) => {
                self.aeth(aeth);
                ACKNOWLEDGE
            }
            Operation::AtomicAcknowledge { aeth, original } => {
                self.aeth(aeth);
                self.long(original);
                ATOMIC_ACKNOWLEDGE
            }
            Operation::Atomic { op, address, rkey } => {
                let (code, operand, compare) = match op {
                    AtomicOp::CompareSwap { compare, swap } => (COMPARE_SWAP, swap, compare),
                    AtomicOp::FetchAdd(addend) => (FETCH_ADD, addend, 0),
                };
                self.long(address);
                self.word(rkey);
                self.long(operand);
                self.long(compare);
                code
            }
            Operation::AtomicWrite(reth) => {
                self.reth(reth);
                ATOMIC_WRITE
            }
            Operation::Flush(feth, reth) => {
                self.word(u32::from(feth.selectivity & 3) << 4 | u32::from(feth.placement & 15));
                self.reth(reth);
                FLUSH
            }
            Operation::Datagram { deth, immediate } => {
                self.word(deth.qkey);
                self.word(deth.source.get());
                self.optional(immediate);
                SEND + form(position, immediate.is_some())
            }
        }
    }
}

struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
    #[inline]
    fn word(&mut self) -> Result<u32, Malformed> {
        let (word, rest) = self.0.split_first_chunk().ok_or(Malformed::Truncated)?;
        self.0 = rest;
        Ok(u32::from_be_bytes(*word))
    }

    #[inline]
    fn optional(&mut self, present: bool) -> Result<Option<u32>, Malformed> {
        present.then(|| self.word()).transpose()
    }

    #[inline]
    fn long(&mut self) -> Result<u64, Malformed> {
        Ok(u64::from(self.word()?) << 32 | u64::from(self.word()?))
    }

    #[inline]
    fn reth(&mut self) -> Result<Reth, Malformed> {
        Ok(Reth { address: self.long()?, rkey: self.word()?, len: self.word()? })
    }

    #[inline(always)]
    fn aeth(&mut self) -> Result<Aeth, Malformed> {
        let word = self.word()?;
        let syndrome = match (word >> 24) as u8 {
            credits @ 0x00..=0x1f => Syndrome::Ack { credits },
            code @ 0x20..=0x3f => Syndrome::RnrNak { timer: code & 31 },
            0x60 => Syndrome::Nak(Nak::Sequence),
            0x61 => Syndrome::Nak(Nak::InvalidRequest),
            0x62 => Syndrome::Nak(Nak::RemoteAccess),
            0x63 => Syndrome::Nak(Nak::RemoteOperation),
            reserved => return Err(Malformed::Syndrome(reserved)),
        };
        Ok(Aeth { syndrome, msn: word & 0xff_ffff })
    }

    #[inline(always)]
    fn extensions(&mut self, opcode: u8) -> Result<(QpType, Qpn, Operation), Malformed> {
        let code = opcode & 31;
        let qp_type = match (opcode >> 5, code) {
            (0, _) => QpType::Rc,
            (1, ..READ_REQUEST) => QpType::Uc,
            (3, 4 | 5) => QpType::Ud,
            (5, READ_RESPONSE_FIRST..=ATOMIC_ACKNOWLEDGE) => QpType::XrcRecv,
            (5, _) => QpType::XrcSend,
            _ => return Err(Malformed::Opcode(opcode)),
        };
        let srqn = Qpn::new(if qp_type == QpType::XrcSend { self.word()? } else { 0 });
        let operation = match code {
            _ if qp_type == QpType::Ud => Operation::Datagram {
                deth: Deth { qkey: self.word()?, source: Qpn::new(self.word()?) },
                immediate: self.optional(from_form(code).1)?,
            },
            SEND..WRITE => {
                let (position, immediate) = from_form(code - SEND);
                let extra = self.optional(immediate)?.map_or(Extra::None, Extra::Immediate);
                Operation::Send { position, extra }
            }
            WRITE..READ_REQUEST => {
                let (position, immediate) = from_form(code - WRITE);
                let reth = position.first.then(|| self.reth()).transpose()?;
                Operation::Write { reth, last: position.last, immediate: self.optional(immediate)? }
            }
            READ_REQUEST => Operation::ReadRequest(self.reth()?),
            READ_RESPONSE_FIRST..=READ_RESPONSE_ONLY => Operation::ReadResponse {
                position: Position {
                    first: matches!(code, READ_RESPONSE_FIRST | READ_RESPONSE_ONLY),
                    last: code >= READ_RESPONSE_LAST,
                },
                aeth: if code == READ_RESPONSE_MIDDLE { Aeth::default() } else { self.aeth()? },
            },
            ACKNOWLEDGE => Operation::Acknowledge(self.aeth()?),
            ATOMIC_ACKNOWLEDGE => {
                Operation::AtomicAcknowledge { aeth: self.aeth()?, original: self.long()? }
            }
            COMPARE_SWAP | FETCH_ADD => {
                let address = self.long()?;
                let rkey = self.word()?;
                let op = match (self.long()?, self.long()?) {
                    (addend, _) if code == FETCH_ADD => AtomicOp::FetchAdd(addend),
                    (swap, compare) => AtomicOp::CompareSwap { compare, swap },
                };
                Operation::Atomic { op, address, rkey }
            }
            SEND_LAST_INVALIDATE | SEND_ONLY_INVALIDATE => Operation::Send {
                position: Position { first: code == SEND_ONLY_INVALIDATE, last: true },
                extra: Extra::Invalidate(self.word()?),
            },
            FLUSH => {
                let bits = self.word()? as u8;
                let feth = Feth { placement: bits & 15, selectivity: bits >> 4 & 3 };
                Operation::Flush(feth, self.reth()?)
            }
            ATOMIC_WRITE => Operation::AtomicWrite(self.reth()?),
            _ => return Err(Malformed::Opcode(opcode)),
        };
        Ok((qp_type, srqn, operation))
    }
}

impl Header {
    /// Writes the headers of a packet with `payload_len` bytes, and returns their length.
    #[inline(always)]
    pub fn emit(&self, payload_len: usize, bytes: &mut [u8; MAX_HEADER]) -> usize {
        let mut writer = Writer { bytes, len: 12 };
        let qp_type = match self.qp_type {
            QpType::Rc => 0x00,
            QpType::Uc => 0x20,
            QpType::Ud => 0x60,
            QpType::XrcSend => {
                writer.word(self.srqn.get());
                0xa0
            }
            QpType::XrcRecv => 0xa0,
        };
        let opcode = qp_type | writer.extensions(self.operation);
        let len = std::mem::take(&mut writer.len);
        let flags = u32::from(self.solicited) << 7
            | u32::from(self.migrated) << 6
            | (padding(payload_len) as u32) << 4;
        writer.word(u32::from(opcode) << 24 | flags << 16 | u32::from(self.pkey));
        writer.word(self.destination.get());
        writer.word(u32::from(self.ack_request) << 31 | self.psn.get());
        len
    }

    /// Reads the headers at the start of `bytes`.
    #[inline(always)]
    pub fn parse(bytes: &[u8]) -> Result<Parsed, Malformed> {
        let mut reader = Reader(bytes);
        let first = reader.word()?;
        let destination = reader.word()?;
        let sequence = reader.word()?;
        let [opcode, flags, ..] = first.to_be_bytes();
        if flags & 0x0f != 0 {
            return Err(Malformed::Version);
        }
        let (qp_type, srqn, operation) = reader.extensions(opcode)?;
        let header = Self {
            qp_type,
            operation,
            destination: Qpn::new(destination),
            srqn,
            psn: Psn::new(sequence),
            pkey: first as u16,
            solicited: flags & 0x80 != 0,
            ack_request: sequence >> 31 != 0,
            migrated: flags & 0x40 != 0,
        };
        Ok(Parsed {
            header,
            len: bytes.len() - reader.0.len(),
            padding: usize::from(flags >> 4 & 3),
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_write_with_immediate_has_the_specified_bytes() {
        let reth = Reth { address: 0x1122_3344_5566_7788, rkey: 0xaabb_ccdd, len: 61 };
        let header = Header {
            qp_type: QpType::Rc,
            operation: Operation::Write {
                reth: Some(reth),
                last: true,
                immediate: Some(0x0102_0304),
            },
            destination: Qpn::new(0x11),
            psn: Psn::new(0x100),
            pkey: 0xffff,
            solicited: true,
            ack_request: true,
            migrated: true,
            srqn: Qpn::new(0),
        };
        let expected = [
            0x0b, 0xf0, 0xff, 0xff, 0, 0, 0, 0x11, 0x80, 0, 1, 0, 0x11, 0x22, 0x33, 0x44, 0x55,
            0x66, 0x77, 0x88, 0xaa, 0xbb, 0xcc, 0xdd, 0, 0, 0, 61, 1, 2, 3, 4,
        ];
        let mut bytes = [0; MAX_HEADER];
        let len = header.emit(61, &mut bytes);
        assert_eq!(bytes[..len], expected);
        assert_eq!(Header::parse(&expected), Ok(Parsed { header, len, padding: 3 }));
        assert_eq!(Header::parse(&expected[..31]), Err(Malformed::Truncated));
    }

    #[test]
    fn a_flush_has_its_feth_before_the_reth() {
        let bytes = [
            0x1c, 0, 0xff, 0xff, 0, 0, 0, 0x11, 0x80, 0, 0, 5, 0, 0, 0, 0x12, 0, 0, 0, 0, 0, 0, 1,
            0, 0, 0, 0, 7, 0, 0, 0, 9,
        ];
        let header = Header::parse(&bytes).unwrap().header;
        let feth = Feth { placement: Feth::PERSISTENT, selectivity: Feth::REGION };
        assert_eq!(
            header.operation,
            Operation::Flush(feth, Reth { address: 256, rkey: 7, len: 9 })
        );
        assert_eq!(12 + crate::native::extension_len(&header), bytes.len());
    }

    #[test]
    fn an_xrc_request_has_an_xrceth_behind_its_bth_and_a_response_has_none() {
        let bth = [0, 0xff, 0xff, 0, 0, 0, 0x11, 0, 0, 1, 0];
        let request = [&[0xb4], &bth[..], &[0, 0x12, 0x34, 0x56], &[7; 28]].concat();
        let Parsed { header, len, .. } = Header::parse(&request).unwrap();
        assert_eq!((header.qp_type, header.srqn, len), (QpType::XrcSend, Qpn::new(0x12_3456), 44));
        assert!(matches!(header.operation, Operation::Atomic { rkey: 0x0707_0707, .. }));
        let ack = [&[0xb1], &bth[..], &[0x1f, 0, 0, 5]].concat();
        let Parsed { header, len, .. } = Header::parse(&ack).unwrap();
        assert_eq!((header.qp_type, header.srqn, len), (QpType::XrcRecv, Qpn::new(0), 16));
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 4096, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default()
        })]

        #[test]
        fn whatever_parses_is_emitted_to_parse_the_same(mut bytes: [u8; MAX_HEADER]) {

            bytes[1] &= 0xf0;
            if let Ok(parsed) = Header::parse(&bytes) {
                let mut again = [0; MAX_HEADER];
                let len = parsed.header.emit(4 - parsed.padding, &mut again);
                prop_assert_eq!(again[0], bytes[0]);
                prop_assert_eq!(Header::parse(&again[..len]), Ok(parsed));
            }
        }
    }
}
