//! The IP headers of RoCE v2.

use std::net::IpAddr;

use crate::Path;

/// The bytes before the payload in a datagram's receive buffer.
pub const GRH_LEN: usize = 40;
pub const UDP_LEN: usize = 8;
pub const ICRC_LEN: usize = 4;

const UDP: u8 = 17;
const DONT_FRAGMENT: u8 = 0x40;

/// The IP header of a packet whose UDP datagram, with its own header, is `udp_len` bytes long.
///
/// It is laid out as a UD receiver gets it in place of a GRH: an IPv6 header fills the 40 bytes,
/// and an IPv4 header takes the last 20. The second value is where it starts.
#[inline(always)]
pub fn header(path: &Path, udp_len: usize, identification: u16) -> ([u8; GRH_LEN], usize) {
    let mut grh = [0; GRH_LEN];
    let (IpAddr::V4(source), IpAddr::V4(destination)) = (path.sgid.ip(), path.dgid.ip()) else {
        return (ipv6_header(path, udp_len, UDP), 0);
    };
    let v4 = &mut grh[20..];
    v4[..2].copy_from_slice(&[0x45, path.traffic_class]);
    v4[2..4].copy_from_slice(&((20 + udp_len) as u16).to_be_bytes());
    v4[4..6].copy_from_slice(&identification.to_be_bytes());
    v4[6..10].copy_from_slice(&[DONT_FRAGMENT, 0, path.hop_limit, UDP]);
    v4[12..16].copy_from_slice(&source.octets());
    v4[16..].copy_from_slice(&destination.octets());
    let checksum = checksum(v4);
    v4[10..12].copy_from_slice(&checksum.to_be_bytes());
    (grh, 20)
}

/// An IPv6 header, whose layout a GRH shares.
pub(crate) fn ipv6_header(path: &Path, payload_len: usize, next_header: u8) -> [u8; GRH_LEN] {
    let mut header = [0; GRH_LEN];
    let first = 6 << 28 | u32::from(path.traffic_class) << 20 | path.flow_label & 0xf_ffff;
    header[..4].copy_from_slice(&first.to_be_bytes());
    header[4..6].copy_from_slice(&(payload_len as u16).to_be_bytes());
    header[6..8].copy_from_slice(&[next_header, path.hop_limit]);
    header[8..24].copy_from_slice(&path.sgid.0);
    header[24..].copy_from_slice(&path.dgid.0);
    header
}

/// Sets the traffic class, the flow label and the hop limit to all ones, for the ICRC.
pub(crate) fn mask_ipv6(header: &mut [u8]) {
    header[0] |= 0x0f;
    for index in [1, 2, 3, 7] {
        header[index] = 0xff;
    }
}

/// RFC 1071, over at most 128 KiB.
#[inline(always)]
pub fn checksum(bytes: &[u8]) -> u16 {
    let word = |pair: &[u8]| u32::from(pair[0]) << 8 | u32::from(*pair.get(1).unwrap_or(&0));
    let sum: u32 = bytes.chunks(2).map(word).sum();
    let folded = (sum & 0xffff) + (sum >> 16);
    !((folded + (folded >> 16)) as u16)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_ipv4_header_takes_the_second_half_and_checks_out() {
        let gid = |text: &str| text.parse::<IpAddr>().unwrap().into();
        let path = Path {
            sgid: gid("192.0.2.1"),
            dgid: gid("192.0.2.2"),
            hop_limit: 64,
            ..Path::default()
        };
        let (grh, start) = header(&path, 24, 0);
        assert_eq!((start, &grh[..20]), (20, &[0; 20][..]));
        let expected =
            [0x45, 0, 0, 44, 0, 0, 0x40, 0, 64, 17, 0xb6, 0xbd, 192, 0, 2, 1, 192, 0, 2, 2];
        assert_eq!(grh[20..], expected);
    }
}
