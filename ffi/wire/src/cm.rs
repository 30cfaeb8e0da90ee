//! The management datagrams of the communication manager, and the IP addressing inside them.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

pub use crate::mad::MAD_LEN;
use crate::mad::{Field, HEADER_LEN, gid_at};
use crate::{Gid, Mtu, Psn, Qpn};

/// Where management datagrams go, and the Q_Key that they need.
pub const QP1: Qpn = Qpn::new(1);
pub const QP1_QKEY: u32 = 0x8001_0000;

/// Base version 1, class 7, class version 2, method Send.
const CLASS: [u8; 4] = [1, 7, 2, 3];
const BODY_LEN: usize = MAD_LEN - HEADER_LEN;

/// A field of a message's body.
const fn at(byte: usize, bit: usize, width: usize) -> Field {
    Field::new(byte * 8 + bit, width)
}

struct Body([u8; BODY_LEN]);

impl Body {
    fn put(&mut self, offset: usize, bytes: &[u8]) {
        self.0[offset..].iter_mut().zip(bytes).for_each(|(slot, byte)| *slot = *byte);
    }
}

/// A value that a [`Field`] holds.
trait Bits: Sized {
    fn from_bits(bits: u64) -> Option<Self>;
    fn bits(&self) -> u64;
}

macro_rules! bits {
    ($($type:ty: $from:expr, $to:expr;)*) => {$(
        impl Bits for $type {
            fn from_bits(bits: u64) -> Option<Self> {
                $from(bits)
            }

            fn bits(&self) -> u64 {
                $to(*self)
            }
        }
    )*};
}

bits! {
    bool: |bits| Some(bits != 0), u64::from;
    u8: |bits| Some(bits as u8), u64::from;
    u16: |bits| Some(bits as u16), u64::from;
    u32: |bits| Some(bits as u32), u64::from;
    u64: Some, u64::from;
    Qpn: |bits| Some(Qpn::new(bits as u32)), |qpn: Qpn| qpn.get().into();
    Psn: |bits| Some(Psn::new(bits as u32)), |psn: Psn| psn.get().into();
    Mtu: |bits| Mtu::from_code(bits as u8), |mtu: Mtu| mtu.code().into();
}

/// One of the two paths in a REQ. "Local" is the sender.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct ReqPath {
    /// RoCE has [`PERMISSIVE_LID`] for both.
    pub local_lid: u16,
    pub remote_lid: u16,
    pub local_gid: Gid,
    pub remote_gid: Gid,
    pub flow_label: u32,
    pub rate: u8,
    pub traffic_class: u8,
    pub hop_limit: u8,
    pub sl: u8,
    pub is_subnet_local: bool,
    pub ack_timeout: u8,
}

impl ReqPath {
    const LOCAL_LID: Field = at(0, 0, 16);
    const REMOTE_LID: Field = at(2, 0, 16);
    const LOCAL_GID: usize = 4;
    const REMOTE_GID: usize = 20;
    const FLOW_LABEL: Field = at(36, 0, 20);
    const RATE: Field = at(39, 2, 6);
    const TRAFFIC_CLASS: Field = at(40, 0, 8);
    const HOP_LIMIT: Field = at(41, 0, 8);
    const SL: Field = at(42, 0, 4);
    const SUBNET_LOCAL: Field = at(42, 4, 1);
    const ACK_TIMEOUT: Field = at(43, 0, 5);

    fn parse(bytes: &[u8]) -> Self {
        Self {
            local_lid: Self::LOCAL_LID.get(bytes) as u16,
            remote_lid: Self::REMOTE_LID.get(bytes) as u16,
            local_gid: gid_at(bytes, Self::LOCAL_GID),
            remote_gid: gid_at(bytes, Self::REMOTE_GID),
            flow_label: Self::FLOW_LABEL.get(bytes) as u32,
            rate: Self::RATE.get(bytes) as u8,
            traffic_class: Self::TRAFFIC_CLASS.get(bytes) as u8,
            hop_limit: Self::HOP_LIMIT.get(bytes) as u8,
            sl: Self::SL.get(bytes) as u8,
            is_subnet_local: Self::SUBNET_LOCAL.get(bytes) != 0,
            ack_timeout: Self::ACK_TIMEOUT.get(bytes) as u8,
        }
    }

    fn emit(&self, bytes: &mut [u8]) {
        Self::LOCAL_LID.set(bytes, self.local_lid);
        Self::REMOTE_LID.set(bytes, self.remote_lid);
        bytes[Self::LOCAL_GID..][..16].copy_from_slice(&self.local_gid.0);
        bytes[Self::REMOTE_GID..][..16].copy_from_slice(&self.remote_gid.0);
        Self::FLOW_LABEL.set(bytes, self.flow_label);
        Self::RATE.set(bytes, self.rate);
        Self::TRAFFIC_CLASS.set(bytes, self.traffic_class);
        Self::HOP_LIMIT.set(bytes, self.hop_limit);
        Self::SL.set(bytes, self.sl);
        Self::SUBNET_LOCAL.set(bytes, self.is_subnet_local);
        Self::ACK_TIMEOUT.set(bytes, self.ack_timeout);
    }
}

/// Declares a message by the places of its fields. Its private data fills the rest of the body.
macro_rules! message {
    ($(#[$doc:meta])* $name:ident, private at $private:literal {
        $($(#[$field_doc:meta])* $field:ident: $type:ty = $place:expr,)*
    } $(paths { $($(#[$path_doc:meta])* $path:ident = $offset:literal,)* })?) => {
        $(#[$doc])*
        #[derive(Debug, Clone, PartialEq, Eq)]
        pub struct $name {
            $($(#[$field_doc])* pub $field: $type,)*
            $($($(#[$path_doc])* pub $path: ReqPath,)*)?
            /// Padded with zeros on the wire, and so when it has been parsed.
            pub private: Vec<u8>,
        }

        impl $name {
            pub const PRIVATE_LEN: usize = BODY_LEN - $private;

            fn parse(body: &Body) -> Option<Self> {
                Some(Self {
                    $($field: Bits::from_bits($place.get(&body.0))?,)*
                    $($($path: ReqPath::parse(&body.0[$offset..]),)*)?
                    private: body.0[$private..].to_vec(),
                })
            }

            fn emit(&self, body: &mut Body) {
                $($place.set(&mut body.0, self.$field.bits());)*
                $($(self.$path.emit(&mut body.0[$offset..]);)*)?
                body.put($private, &self.private);
            }
        }
    };
}

message! {
    /// "Local" is the sender throughout. Timeouts are powers of two times 4.096 µs.
    Req, private at 140 {
        local_id: u32 = at(0, 0, 32),
        service_id: u64 = at(8, 0, 64),
        guid: u64 = at(16, 0, 64),
        qpn: Qpn = at(32, 0, 24),
        responder_resources: u8 = at(35, 0, 8),
        initiator_depth: u8 = at(39, 0, 8),
        remote_response_timeout: u8 = at(43, 0, 5),
        /// [`SERVICE_RC`], [`SERVICE_UC`] or [`SERVICE_EXTENDED`].
        transport: u8 = at(43, 5, 2),
        flow_control: bool = at(43, 7, 1),
        /// Linux takes this for the first PSN that the sender expects to *receive*.
        starting_psn: Psn = at(44, 0, 24),
        local_response_timeout: u8 = at(47, 0, 5),
        retry_count: u8 = at(47, 5, 3),
        pkey: u16 = at(48, 0, 16),
        mtu: Mtu = at(50, 0, 4),
        rnr_retry_count: u8 = at(50, 5, 3),
        max_retries: u8 = at(51, 0, 4),
        srq: bool = at(51, 4, 1),
        /// This is [`EXTENDED_XRC`], or 0.
        extended_transport: u8 = at(51, 5, 3),
    } paths {
        primary = 52,
        /// A local LID of 0 means that there is none.
        alternate = 96,
    }
}

message! {
    /// Asks the peer to wait longer.
    Mra, private at 10 {
        local_id: u32 = at(0, 0, 32),
        remote_id: u32 = at(4, 0, 32),
        /// [`ABOUT_REQ`] or [`ABOUT_REP`].
        about: u8 = at(8, 0, 2),
        service_timeout: u8 = at(9, 0, 5),
    }
}

message! {
    Rej, private at 84 {
        local_id: u32 = at(0, 0, 32),
        remote_id: u32 = at(4, 0, 32),
        about: u8 = at(8, 0, 2),
        information_len: u8 = at(9, 0, 7),
        reason: u16 = at(10, 0, 16),
        /// For [`REJECT_TIMEOUT`], the sender's GUID.
        information: u64 = at(12, 0, 64),
    }
}

message! {
    Rep, private at 36 {
        local_id: u32 = at(0, 0, 32),
        remote_id: u32 = at(4, 0, 32),
        qpn: Qpn = at(12, 0, 24),
        /// An XRC target gives its QP number here, in the field of RD's EE context.
        eecn: Qpn = at(16, 0, 24),
        starting_psn: Psn = at(20, 0, 24),
        responder_resources: u8 = at(24, 0, 8),
        initiator_depth: u8 = at(25, 0, 8),
        ack_delay: u8 = at(26, 0, 5),
        flow_control: bool = at(26, 7, 1),
        rnr_retry_count: u8 = at(27, 0, 3),
        srq: bool = at(27, 3, 1),
        guid: u64 = at(28, 0, 64),
    }
}

message! {
    /// An RTU or a DREP.
    Plain, private at 8 {
        local_id: u32 = at(0, 0, 32),
        remote_id: u32 = at(4, 0, 32),
    }
}

message! {
    Dreq, private at 12 {
        local_id: u32 = at(0, 0, 32),
        remote_id: u32 = at(4, 0, 32),
        remote_qpn: Qpn = at(8, 0, 24),
    }
}

message! {
    /// Asks which datagram QP offers a service.
    SidrReq, private at 16 {
        request_id: u32 = at(0, 0, 32),
        pkey: u16 = at(4, 0, 16),
        service_id: u64 = at(8, 0, 64),
    }
}

message! {
    SidrRep, private at 96 {
        request_id: u32 = at(0, 0, 32),
        /// 0, [`SIDR_UNSUPPORTED`] or [`SIDR_REJECTED`].
        status: u8 = at(4, 0, 8),
        qpn: Qpn = at(8, 0, 24),
        service_id: u64 = at(12, 0, 64),
        qkey: u32 = at(20, 0, 32),
    }
}

pub const PERMISSIVE_LID: u16 = 0xffff;
pub const SERVICE_RC: u8 = 0;
pub const SERVICE_UC: u8 = 1;
pub const SERVICE_EXTENDED: u8 = 3;
pub const EXTENDED_XRC: u8 = 1;
pub const ABOUT_REQ: u8 = 0;
pub const ABOUT_REP: u8 = 1;
pub const ABOUT_OTHER: u8 = 2;
pub const REJECT_TIMEOUT: u16 = 4;
pub const REJECT_INVALID_SERVICE: u16 = 8;
pub const REJECT_INVALID_TRANSPORT: u16 = 9;
pub const REJECT_STALE: u16 = 10;
pub const REJECT_INVALID_ALT_GID: u16 = 18;
pub const REJECT_CONSUMER: u16 = 28;
pub const SIDR_UNSUPPORTED: u8 = 1;
pub const SIDR_REJECTED: u8 = 2;

macro_rules! messages {
    ($($variant:ident($type:ty) = $attribute:literal,)*) => {
        #[derive(Debug, Clone, PartialEq, Eq)]
        pub enum Message {
            $($variant($type),)*
        }

        impl Message {
            fn parse(attribute: u16, body: &Body) -> Option<Self> {
                match attribute {
                    $($attribute => <$type>::parse(body).map(Self::$variant),)*
                    _ => None,
                }
            }

            /// Returns the attribute's number.
            fn emit(&self, body: &mut Body) -> u16 {
                match self {
                    $(Self::$variant(message) => {
                        message.emit(body);
                        $attribute
                    })*
                }
            }
        }
    };
}

messages! {
    Req(Req) = 0x10,
    Mra(Mra) = 0x11,
    Rej(Rej) = 0x12,
    Rep(Rep) = 0x13,
    Rtu(Plain) = 0x14,
    Dreq(Dreq) = 0x15,
    Drep(Plain) = 0x16,
    SidrReq(SidrReq) = 0x17,
    SidrRep(SidrRep) = 0x18,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Mad {
    pub transaction: u64,
    pub message: Message,
}

impl Mad {
    /// `None` for a datagram of another class or size, and for a message that is not known.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (header, body) =
            bytes.split_first_chunk::<HEADER_LEN>().filter(|(header, _)| header[..4] == CLASS)?;
        let message = Message::parse(
            u16::from_be_bytes([header[16], header[17]]),
            &Body(body.try_into().ok()?),
        )?;
        Some(Self { transaction: u64::from_be_bytes(*header[8..].first_chunk()?), message })
    }

    pub fn emit(&self) -> [u8; MAD_LEN] {
        let mut bytes = [0; MAD_LEN];
        let mut body = Body([0; BODY_LEN]);
        bytes[..4].copy_from_slice(&CLASS);
        bytes[8..16].copy_from_slice(&self.transaction.to_be_bytes());
        bytes[16..18].copy_from_slice(&self.message.emit(&mut body).to_be_bytes());
        bytes[HEADER_LEN..].copy_from_slice(&body.0);
        bytes
    }
}

/// What the RDMA IP CM service puts at the start of a request's private data.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct IpHeader {
    pub source: SocketAddr,
    pub destination: IpAddr,
}

impl IpHeader {
    pub const LEN: usize = 36;

    /// The header, and the consumer's own data behind it.
    pub fn parse(private: &[u8]) -> Option<(Self, &[u8])> {
        let (header, rest) = private.split_first_chunk::<{ Self::LEN }>()?;
        let address = |offset: usize| match (header[0], header[1] >> 4) {
            (0, 4) => header[offset + 12..].first_chunk().map(|ip| Ipv4Addr::from(*ip).into()),
            (0, 6) => header[offset..].first_chunk().map(|ip| Ipv6Addr::from(*ip).into()),
            _ => None,
        };
        let source = SocketAddr::new(address(4)?, u16::from_be_bytes([header[2], header[3]]));
        Some((Self { source, destination: address(20)? }, rest))
    }

    pub fn emit(&self, own_data: &[u8]) -> Vec<u8> {
        let octets = |ip| match ip {
            IpAddr::V4(ip) => ip.to_ipv6_compatible().octets(),
            IpAddr::V6(ip) => ip.octets(),
        };
        let version = if self.destination.is_ipv4() { 0x40 } else { 0x60 };
        let port = self.source.port().to_be_bytes();
        [&[0, version][..], &port, &octets(self.source.ip()), &octets(self.destination), own_data]
            .concat()
    }
}
