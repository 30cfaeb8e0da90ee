//! Capture files: pcap with times in nanoseconds.

use std::time::Duration;

use crate::ip::{self, UDP_LEN};
use crate::roce::{Envelope, UDP_PORT};
use crate::{Header, Path, native};

const MAGIC_NANOSECONDS: u32 = 0xa1b2_3c4d;
/// 2.4, as two little-endian halves.
const VERSION: u32 = 4 << 16 | 2;
const SNAPSHOT_LEN: u32 = 65_535;
/// The length of a cooked header, and also of an ERF header.
const PREFIX_LEN: usize = 16;
const ARPHRD_NONE: u16 = 0xfffe;
const ERF_VARYING_LENGTH: u8 = 4;

/// What comes before each packet, numbered as pcap's link types.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    /// A Linux cooked header, which has no type for InfiniBand's own packets.
    Cooked = 113,
    /// Endace's extensible record format, whose capture interface is 0 for received, 1 for sent.
    Erf = 197,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Received,
    Sent,
}

/// Numbered as ERF's types.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Protocol {
    InfiniBand = 21,
    Ipv4 = 22,
    Ipv6 = 23,
}

impl Format {
    /// What a file begins with.
    pub fn file_header(self) -> Vec<u8> {
        [MAGIC_NANOSECONDS, VERSION, 0, 0, SNAPSHOT_LEN, self as u32].map(u32::to_le_bytes).concat()
    }

    pub fn holds(self, path: &Path) -> bool {
        self == Self::Erf || path.lrh.is_none()
    }

    /// Appends to `out` the record of one packet, which the format [holds](Self::holds). `time`
    /// counts from the Unix epoch.
    pub fn record(
        self,
        out: &mut Vec<u8>,
        time: Duration,
        direction: Direction,
        path: &Path,
        header: &Header,
        payload: &[u8],
    ) {
        let (protocol, packet) = match &path.lrh {
            Some(lrh) => (Protocol::InfiniBand, native::packet(path, lrh, header, payload)),
            None => ip_packet(path, header, payload),
        };
        let len = (PREFIX_LEN + packet.len()) as u32;
        let is_sent = direction == Direction::Sent;
        let record = [time.as_secs() as u32, time.subsec_nanos(), len, len];
        out.extend_from_slice(record.map(u32::to_le_bytes).as_flattened());
        match self {
            Self::Cooked => {
                let ether_type = if protocol == Protocol::Ipv6 { 0x86dd } else { 0x0800 };
                let cooked = [if is_sent { 4 } else { 0 }, ARPHRD_NONE, 0, 0, 0, 0, 0, ether_type];
                out.extend_from_slice(cooked.map(u16::to_be_bytes).as_flattened());
            }
            Self::Erf => {
                let fraction = (u64::from(time.subsec_nanos()) << 32) / 1_000_000_000;
                out.extend((time.as_secs() << 32 | fraction).to_le_bytes());
                out.extend([protocol as u8, ERF_VARYING_LENGTH | u8::from(is_sent)]);
                let lengths = [len as u16, 0, packet.len() as u16];
                out.extend_from_slice(lengths.map(u16::to_be_bytes).as_flattened());
            }
        }
        out.extend_from_slice(&packet);
    }
}

fn ip_packet(path: &Path, header: &Header, payload: &[u8]) -> (Protocol, Vec<u8>) {
    // The source port is made up from what both ends know, so that they record a packet alike.
    let source_port = 0xc000 | header.destination.get() as u16;
    let envelope = Envelope { path, source_port, destination_port: UDP_PORT, identification: 0 };
    let packet = envelope.packet(header, payload);
    let udp_len = UDP_LEN + packet.len();
    let (network, start) = ip::header(path, udp_len, envelope.identification);
    let udp = [source_port, UDP_PORT, udp_len as u16, 0].map(u16::to_be_bytes);
    let protocol = if start == 0 { Protocol::Ipv6 } else { Protocol::Ipv4 };
    (protocol, [&network[start..], udp.as_flattened(), &packet].concat())
}
