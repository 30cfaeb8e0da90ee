//! Capture files: pcap with times in nanoseconds, and Linux cooked headers for the direction.

use std::time::Duration;

use crate::ip::{self, UDP_LEN};
use crate::roce::{Envelope, UDP_PORT};
use crate::{Header, Path};

const MAGIC_NANOSECONDS: u32 = 0xa1b2_3c4d;
/// 2.4, as two little-endian halves.
const VERSION: u32 = 4 << 16 | 2;
const SNAPSHOT_LEN: u32 = 65_535;
const LINKTYPE_LINUX_SLL: u32 = 113;
const COOKED_LEN: usize = 16;
const ARPHRD_NONE: u16 = 0xfffe;

/// The packet types of a cooked header.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Received = 0,
    Sent = 4,
}

/// What a file begins with.
pub fn file_header() -> Vec<u8> {
    [MAGIC_NANOSECONDS, VERSION, 0, 0, SNAPSHOT_LEN, LINKTYPE_LINUX_SLL]
        .map(u32::to_le_bytes)
        .concat()
}

/// Appends the record of one packet to `out`. `time` counts from the Unix epoch.
pub fn record(
    out: &mut Vec<u8>,
    time: Duration,
    direction: Direction,
    path: &Path,
    header: &Header,
    payload: &[u8],
) {
    // Made up from what both ends know, so that they record a packet alike.
    let source_port = 0xc000 | header.destination.get() as u16;
    let envelope = Envelope { path, source_port, destination_port: UDP_PORT, identification: 0 };
    let packet = envelope.packet(header, payload);
    let udp_len = UDP_LEN + packet.len();
    let (network, start) = ip::header(path, udp_len, envelope.identification);
    let ether_type = if start == 0 { 0x86dd } else { 0x0800 };
    let len = (COOKED_LEN + network.len() - start + udp_len) as u32;
    let record = [time.as_secs() as u32, time.subsec_nanos(), len, len];
    let cooked = [direction as u16, ARPHRD_NONE, 0, 0, 0, 0, 0, ether_type];
    let udp = [source_port, UDP_PORT, udp_len as u16, 0];
    out.extend_from_slice(record.map(u32::to_le_bytes).as_flattened());
    out.extend_from_slice(cooked.map(u16::to_be_bytes).as_flattened());
    out.extend_from_slice(&network[start..]);
    out.extend_from_slice(udp.map(u16::to_be_bytes).as_flattened());
    out.extend_from_slice(&packet);
}
