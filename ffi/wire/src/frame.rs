//! A packet as a loadable driver carries it: its route headers, its transport headers, its payload
//! and its padding. The lengths in the route headers count the ICRC, which a device may append.

use crate::ip::{self, GRH_LEN, ICRC_LEN};
use crate::native::{IBA_GLOBAL, IBA_LOCAL, IBA_TRANSPORT, LRH_LEN};
use crate::{Gid, Header, Lrh, MAX_HEADER, Mtu, Path, Qpn, padding};

/// The most bytes before a frame's payload.
pub const MAX_HEAD: usize = LRH_LEN + GRH_LEN + MAX_HEADER;
/// Subnet management packets travel on this virtual lane, and all others on lane 0.
const VL15: u8 = 15;

/// What the headers of a frame say.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Head {
    pub path: Path,
    pub header: Header,
    /// The payload starts after so many bytes.
    pub len: usize,
    pub payload_len: usize,
}

/// Writes the headers of a frame with `payload_len` bytes, and returns their length. On Ethernet
/// the path has no LRH, and the frame starts at its GRH.
#[inline]
pub fn emit(path: &Path, header: &Header, payload_len: usize, head: &mut [u8; MAX_HEAD]) -> usize {
    let lrh_len = path.lrh.map_or(0, |_| LRH_LEN);
    let is_global = path.lrh.is_none_or(|lrh| lrh.is_global);
    let bth = lrh_len + if is_global { GRH_LEN } else { 0 };
    let transport = head[bth..].first_chunk_mut().expect("there is room behind both route headers");
    let transport_len = header.emit(payload_len, transport);
    let following = transport_len + payload_len + padding(payload_len) + ICRC_LEN;
    if is_global {
        head[lrh_len..bth].copy_from_slice(&ip::ipv6_header(path, following, IBA_TRANSPORT));
    }
    if let Some(lrh) = path.lrh {
        let lane = if header.destination == Qpn::new(0) { VL15 } else { 0 };
        let next = if is_global { IBA_GLOBAL } else { IBA_LOCAL };
        head[..2].copy_from_slice(&[lane << 4, lrh.sl << 4 | next]);
        head[2..4].copy_from_slice(&lrh.dlid.to_be_bytes());
        head[4..6].copy_from_slice(&(((bth + following) / 4) as u16).to_be_bytes());
        head[6..8].copy_from_slice(&lrh.slid.to_be_bytes());
    }
    bth + transport_len
}

/// Makes a whole frame.
pub fn build(path: &Path, header: &Header, payload: &[u8]) -> Vec<u8> {
    let mut head = [0; MAX_HEAD];
    let len = emit(path, header, payload.len(), &mut head);
    [&head[..len], payload, &[0; 3][..padding(payload.len())]].concat()
}

/// Reads the headers of a frame of `frame_len` bytes. `start` is all of it, or its first
/// [`MAX_HEAD`] bytes at least. Gives `None` for a frame that is malformed.
#[inline]
pub fn parse(start: &[u8], frame_len: usize, is_infiniband: bool) -> Option<Head> {
    let mut path = Path::default();
    let mut rest = start;
    let field = |bytes: &[u8], at: usize| u16::from_be_bytes([bytes[at], bytes[at + 1]]);
    if is_infiniband {
        let lrh: &[u8; LRH_LEN];
        (lrh, rest) = rest.split_first_chunk()?;
        let words = usize::from(field(lrh, 4) & 0x7ff);
        if lrh[0] & 0xf != 0 || lrh[1] & 3 < IBA_LOCAL || 4 * words != frame_len + ICRC_LEN {
            return None;
        }
        let is_global = lrh[1] & 3 == IBA_GLOBAL;
        path.lrh =
            Some(Lrh { slid: field(lrh, 6), dlid: field(lrh, 2), sl: lrh[1] >> 4, is_global });
    }
    if path.lrh.is_none_or(|lrh| lrh.is_global) {
        let grh: &[u8; GRH_LEN];
        (grh, rest) = rest.split_first_chunk()?;
        let first = u32::from_be_bytes(*grh.first_chunk()?);
        let total = start.len() - rest.len() + usize::from(field(grh, 4));
        if first >> 28 != 6 || grh[6] != IBA_TRANSPORT || total != frame_len + ICRC_LEN {
            return None;
        }
        path.traffic_class = (first >> 20) as u8;
        path.flow_label = first & 0xf_ffff;
        path.hop_limit = grh[7];
        path.sgid = Gid(*grh[8..].first_chunk()?);
        path.dgid = Gid(*grh.last_chunk()?);
    }
    let parsed = Header::parse(rest).ok()?;
    let len = start.len() - rest.len() + parsed.len;
    let payload_len = frame_len.checked_sub(len + parsed.padding)?;
    let is_sound = payload_len <= Mtu::MAX.bytes() && padding(payload_len) == parsed.padding;
    is_sound.then_some(Head { path, header: parsed.header, len, payload_len })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Psn, native};

    fn samples() -> impl Iterator<Item = (Path, Header)> {
        let global = Path {
            sgid: Gid([1; 16]),
            dgid: Gid([2; 16]),
            flow_label: 0xf_1234,
            traffic_class: 0xb9,
            hop_limit: 7,
            sgid_index: 0,
            lrh: None,
        };
        let lrh = |is_global| Some(Lrh { slid: 3, dlid: 4, sl: 9, is_global });
        let paths = [
            global,
            Path { lrh: lrh(true), ..global },
            Path { lrh: lrh(false), ..Path::default() },
        ];
        let headers = (0..=u8::MAX).filter_map(|opcode| {
            let mut bytes = [0; MAX_HEADER];
            bytes[0] = opcode;
            let header = Header::parse(&bytes).ok()?.header;
            Some(Header { destination: Qpn::new(5), psn: Psn::new(6), ..header })
        });
        headers.flat_map(move |header| paths.map(|path| (path, header)))
    }

    #[test]
    fn a_frame_is_read_back_and_is_the_native_packet_without_its_crcs() {
        for (path, header) in samples() {
            for payload in [&b""[..], b"abcde", &[7; 4096]] {
                let frame = build(&path, &header, payload);
                let start = &frame[..frame.len().min(MAX_HEAD)];
                let head = parse(start, frame.len(), path.lrh.is_some()).unwrap();
                assert_eq!((head.path, head.header), (path, header));
                assert_eq!(&frame[head.len..][..head.payload_len], payload);
                if let Some(lrh) = &path.lrh {
                    let packet = native::packet(&path, lrh, &header, payload);
                    assert_eq!(frame, packet[..packet.len() - 6]);
                }
            }
        }
    }

    #[test]
    fn a_frame_of_the_wrong_length_is_refused() {
        for (path, header) in samples() {
            let mut frame = build(&path, &header, b"abcde");
            let whole = frame.len();
            frame.extend([0; 8]);
            for len in (0..frame.len()).filter(|&len| len != whole) {
                assert_eq!(parse(&frame[..len], len, path.lrh.is_some()), None);
            }
        }
    }
}
