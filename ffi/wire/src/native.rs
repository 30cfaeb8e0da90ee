//! A packet as it crosses an InfiniBand link: an LRH, perhaps a GRH, the transport headers, the
//! payload, the ICRC and the VCRC.

use crate::ip::{self, GRH_LEN, ICRC_LEN};
use crate::{Header, Lrh, MAX_HEADER, Path, padding};

pub(crate) const LRH_LEN: usize = 8;
const BTH_LEN: usize = 12;
/// The GRH's next header when a BTH follows.
pub(crate) const IBA_TRANSPORT: u8 = 0x1b;
/// The LRH's next header.
pub(crate) const IBA_LOCAL: u8 = 2;
pub(crate) const IBA_GLOBAL: u8 = 3;
/// x^16 + x^12 + x^3 + x + 1, with the coefficient of x^0 in the top bit.
const VCRC_POLYNOMIAL: u16 = 0xd008;

impl Lrh {
    /// The bytes from the LRH to the ICRC that every packet has beside its payload.
    #[inline]
    pub fn overhead(&self) -> usize {
        LRH_LEN + if self.is_global { GRH_LEN } else { 0 } + BTH_LEN + ICRC_LEN
    }
}

/// The bytes of the XRCETH, which every packet of a burst has if any does.
#[inline(always)]
pub fn xrceth_len(header: &Header) -> usize {
    4 * usize::from(header.qp_type == crate::QpType::XrcSend)
}

/// The bytes of a burst's other extension headers, which only one of its packets has.
#[inline(always)]
pub fn extension_len(header: &Header) -> usize {
    use crate::{Extra, Operation::*};
    match header.operation {
        Send { extra, .. } => 4 * usize::from(extra != Extra::None),
        Write { reth, immediate, .. } => reth.map_or(0, |_| 16) + immediate.map_or(0, |_| 4),
        ReadRequest(_) | AtomicWrite(_) => 16,
        Flush(..) => 20,
        ReadResponse { position, .. } => 4 * usize::from(position.first || position.last),
        Acknowledge(_) => 4,
        Atomic { .. } => 28,
        AtomicAcknowledge { .. } => 12,
        Datagram { immediate, .. } => 8 + immediate.map_or(0, |_| 4),
    }
}

/// The GRH of a packet with `len` bytes of payload.
pub fn grh(path: &Path, header: &Header, len: usize) -> [u8; GRH_LEN] {
    let following =
        BTH_LEN + xrceth_len(header) + extension_len(header) + len + padding(len) + ICRC_LEN;
    ip::ipv6_header(path, following, IBA_TRANSPORT)
}

/// A whole packet, on VL0.
pub fn packet(path: &Path, lrh: &Lrh, header: &Header, payload: &[u8]) -> Vec<u8> {
    let mut headers = [0; MAX_HEADER];
    let headers_len = header.emit(payload.len(), &mut headers);
    let padding = padding(payload.len());
    let words = (lrh.overhead() + headers_len - BTH_LEN + payload.len() + padding) / 4;
    let next = if lrh.is_global { IBA_GLOBAL } else { IBA_LOCAL };
    let fields = [u16::from(lrh.sl << 4 | next), lrh.dlid, words as u16, lrh.slid];
    let mut packet = fields.map(u16::to_be_bytes).concat();
    if lrh.is_global {
        packet.extend(grh(path, header, payload.len()));
    }
    packet.extend([&headers[..headers_len], payload, &[0; 3][..padding]].concat());
    seal(&mut packet);
    packet
}

/// Appends both CRCs. In the ICRC, fields that switches and routers may change count as all ones.
fn seal(packet: &mut Vec<u8>) {
    let mut masked = packet.clone();
    let mut bth = LRH_LEN;
    masked[0] |= 0xf0;
    if packet[1] & 3 == IBA_GLOBAL {
        masked[..LRH_LEN].fill(0xff);
        ip::mask_ipv6(&mut masked[LRH_LEN..]);
        bth += GRH_LEN;
    }
    masked[bth + 4] = 0xff;
    packet.extend(crc32fast::hash(&masked).to_le_bytes());
    let shift = |crc: u16, _| crc >> 1 ^ if crc & 1 == 0 { 0 } else { VCRC_POLYNOMIAL };
    let vcrc = packet.iter().fold(!0, |crc, &byte| (0..8).fold(crc ^ u16::from(byte), shift));
    packet.extend((!vcrc).to_le_bytes());
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Gid, Psn, Qpn};

    /// A read request from a real subnet, as quoted in a mail on NFS over RDMA. The quotation lacks
    /// the BTH's last word, which was solved for from the ICRC; the VCRC is an independent check.
    #[test]
    fn a_captured_packet_gets_its_crcs() {
        let words: [u32; 5] = [0x0002_000b, 0x000a_0005, 0x0c40_ffff, 0x240, 0x809e_782d];
        let mut packet = words.map(u32::to_be_bytes).concat();
        packet.extend(11_104_011_393_315_758_080_u64.to_be_bytes());
        packet.extend([1_879_114_618_u32, 4015].map(u32::to_be_bytes).concat());
        seal(&mut packet);
        assert_eq!(packet[36..], [0xd4, 0x92, 0xa3, 0xe1, 0x87, 0x36]);
    }

    #[test]
    fn the_lengths_in_both_route_headers_are_true_for_every_opcode() {
        let path = Path { sgid: Gid([1; 16]), dgid: Gid([2; 16]), ..Path::default() };
        let opcodes = (0..=u8::MAX).filter_map(|opcode| {
            let mut bytes = [0; MAX_HEADER];
            bytes[0] = opcode;
            Header::parse(&bytes).ok()
        });
        let mut seen = 0;
        for (parsed, is_global) in opcodes.flat_map(|it| [(it, false), (it, true)]) {
            let header = Header { destination: Qpn::new(5), psn: Psn::new(6), ..parsed.header };
            let lrh = Lrh { slid: 3, dlid: 4, sl: 9, is_global };
            let bytes = packet(&path, &lrh, &header, b"abcde");
            let field = |at: usize| usize::from(u16::from_be_bytes([bytes[at], bytes[at + 1]]));
            assert_eq!([0, 2, 6].map(field), [0x92 + usize::from(is_global), 4, 3]);
            assert_eq!(field(4) * 4 + 2, bytes.len(), "{header:?}");
            assert!(!is_global || field(12) + 50 == bytes.len() && bytes[14] == IBA_TRANSPORT);
            seen += 1;
        }
        assert!(seen > 60);
    }
}
