//! RoCE v2: an InfiniBand packet, padded and closed by its ICRC, as the payload of a UDP datagram.

use std::net::IpAddr;
use std::time::Duration;

use crate::identification::Senders;
use crate::ip::{self, GRH_LEN, ICRC_LEN, UDP_LEN};
use crate::{Header, MAX_HEADER, Malformed, Path, padding};

pub const UDP_PORT: u16 = 4791;
/// The most that a packet adds to its payload.
pub const MAX_OVERHEAD: usize = MAX_HEADER + 3 + ICRC_LEN;

const BTH_LEN: usize = 12;
/// The eight bytes of ones that stand for the LRH.
const LRH_LEN: usize = 8;

/// What the ICRC covers of the IP and UDP headers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Envelope<'a> {
    pub path: &'a Path,
    pub source_port: u16,
    pub destination_port: u16,
    /// IPv4's identification field.
    pub identification: u16,
}

impl Envelope<'_> {
    /// The ICRC of `packet`, which holds a BTH and does not hold its ICRC. Fields that routers may
    /// change count as all ones.
    fn icrc(&self, packet: &[u8]) -> u32 {
        let udp_len = UDP_LEN + packet.len() + ICRC_LEN;
        let (ip, start) = ip::header(self.path, udp_len, self.identification);
        let mut masked = [0xff; LRH_LEN + GRH_LEN + UDP_LEN + BTH_LEN];
        let (network, transport) = masked[LRH_LEN..].split_at_mut(GRH_LEN);
        network[start..].copy_from_slice(&ip[start..]);
        if start == 0 {
            ip::mask_ipv6(network);
        } else {
            for index in [1, 8, 10, 11] {
                network[start + index] = 0xff;
            }
        }
        transport[..2].copy_from_slice(&self.source_port.to_be_bytes());
        transport[2..4].copy_from_slice(&self.destination_port.to_be_bytes());
        transport[4..6].copy_from_slice(&(udp_len as u16).to_be_bytes());
        transport[UDP_LEN..].copy_from_slice(&packet[..BTH_LEN]);
        transport[UDP_LEN + 4] = 0xff;
        let mut crc = crc32fast::Hasher::new();
        crc.update(&masked[start..]);
        crc.update(&packet[BTH_LEN..]);
        crc.finalize()
    }

    /// Fills in the last four bytes of a packet that is otherwise complete.
    pub fn seal(&self, packet: &mut [u8]) {
        let (covered, icrc) = packet.split_at_mut(packet.len() - ICRC_LEN);
        icrc.copy_from_slice(&self.icrc(covered).to_le_bytes());
    }

    /// The whole UDP payload for a header and its payload.
    pub fn packet(&self, header: &Header, payload: &[u8]) -> Vec<u8> {
        let mut headers = [0; MAX_HEADER];
        let len = header.emit(payload.len(), &mut headers);
        let mut packet =
            [&headers[..len], payload, &[0; 8][..padding(payload.len()) + ICRC_LEN]].concat();
        self.seal(&mut packet);
        packet
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum RxError {
    #[error(transparent)]
    Malformed(#[from] Malformed),
    #[error("the ICRC is wrong")]
    Icrc,
    /// The packet is valid, but carries nothing for a QP.
    #[error("it is a congestion notification")]
    Cnp,
}

const CNP: u8 = 0x81;

/// Checks packets that came through a UDP socket, which does not tell IPv4's identification field.
///
/// A CRC is linear, so a wrong guess at that field leaves a difference from which the right value
/// can be worked out. A packet passes if its sender can have used that value.
#[derive(Debug, Default)]
pub struct Verifier {
    /// A count of bytes, and the polynomial that undoes running the CRC over so many.
    rewind: (usize, u32),
    senders: Senders,
    /// The time on any monotonic clock. Set it before each batch of packets.
    pub now: Duration,
}

// Polynomials modulo that of CRC-32, with the coefficient of x^0 in the top bit.
const POLYNOMIAL: u32 = 0xedb8_8320;
const ONE: u32 = 1 << 31;
const ONE_OVER_X: u32 = (ONE ^ POLYNOMIAL) << 1 | 1;

fn multiply(a: u32, mut b: u32) -> u32 {
    (0..32).fold(0, |product, power| {
        let term = if a << power & ONE == 0 { 0 } else { b };
        b = b >> 1 ^ if b & 1 == 0 { 0 } else { POLYNOMIAL };
        product ^ term
    })
}

fn power(base: u32, exponent: usize) -> u32 {
    (0..usize::BITS - exponent.leading_zeros()).rev().fold(ONE, |result, bit| {
        let square = multiply(result, result);
        if exponent >> bit & 1 == 0 { square } else { multiply(square, base) }
    })
}

impl Verifier {
    /// The header and payload of a packet. The envelope's identification is only a first guess.
    pub fn open<'a>(
        &mut self,
        envelope: &Envelope,
        packet: &'a [u8],
    ) -> Result<(Header, &'a [u8]), RxError> {
        let (covered, icrc) = packet
            .split_last_chunk()
            .filter(|(covered, _)| covered.len() >= BTH_LEN)
            .ok_or(Malformed::Truncated)?;
        let difference = envelope.icrc(covered) ^ u32::from_le_bytes(*icrc);
        let is_sound = match envelope.path.sgid.ip() {
            IpAddr::V6(_) => difference == 0,
            IpAddr::V4(source) => {
                self.error_in_guess(difference, covered.len()).is_some_and(|error| {
                    let flow = (source, envelope.source_port);
                    self.senders.admit(flow, envelope.identification ^ error, self.now)
                })
            }
        };
        if !is_sound {
            return Err(RxError::Icrc);
        }
        if covered[0] == CNP {
            return Err(RxError::Cnp);
        }
        let parsed = Header::parse(covered)?;
        let end = covered.len() - parsed.padding;
        let payload = covered.get(parsed.len..end).filter(|_| covered.len().is_multiple_of(4));
        Ok((parsed.header, payload.ok_or(Malformed::Truncated)?))
    }

    /// The bits of the identification that were guessed wrong, if that explains `difference`.
    fn error_in_guess(&mut self, difference: u32, covered: usize) -> Option<u16> {
        if difference == 0 {
            return Some(0);
        }
        // From the field to the end: the rest of the IPv4 header, the UDP header and the packet.
        let distance = 16 + UDP_LEN + covered;
        if self.rewind.0 != distance {
            self.rewind = (distance, power(ONE_OVER_X, 8 * distance));
        }
        u16::try_from(multiply(difference, self.rewind.1)).ok().map(u16::swap_bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Extra, Operation, Position, Psn, QpType, Qpn};

    const HEADER: Header = Header {
        qp_type: QpType::Rc,
        operation: Operation::Send { position: Position::ONLY, extra: Extra::Immediate(7) },
        destination: Qpn::new(0x1234),
        psn: Psn::new(0x100),
        pkey: 0xffff,
        solicited: false,
        ack_request: true,
        migrated: false,
        srqn: Qpn::new(0),
    };

    /// One over IPv4 and one over IPv6.
    fn paths() -> [Path; 2] {
        [["192.0.2.1", "192.0.2.2"], ["2001:db8::1", "2001:db8::2"]].map(|ends| {
            let [sgid, dgid] = ends.map(|text| text.parse::<IpAddr>().unwrap().into());
            Path { sgid, dgid, hop_limit: 64, ..Path::default() }
        })
    }

    fn envelope(path: &Path, identification: u16) -> Envelope<'_> {
        Envelope { path, source_port: 0xc123, destination_port: UDP_PORT, identification }
    }

    #[test]
    fn a_counted_identification_passes_at_any_length() {
        let ([path, _], mut verifier) = (paths(), Verifier::default());
        let by_value = (0..=u16::MAX).map(|identification| (identification, 5));
        let by_len = (0..=4096).map(|len| (len, usize::from(len)));
        for (identification, len) in by_value.chain(by_len) {
            let payload = &[0xa5; 4096][..len];
            let packet = envelope(&path, identification).packet(&HEADER, payload);
            assert_eq!(verifier.open(&envelope(&path, 3), &packet), Ok((HEADER, payload)));
        }
    }

    /// Each of these is what some damage to the payload looks like.
    #[test]
    fn a_sender_of_zeros_is_not_believed_to_have_sent_anything_else() {
        let ([path, _], mut verifier) = (paths(), Verifier::default());
        let sound = envelope(&path, 0).packet(&HEADER, &[9; 8]);
        for identification in 2..=u16::MAX {
            assert!(verifier.open(&envelope(&path, 0), &sound).is_ok());
            let damaged = envelope(&path, identification).packet(&HEADER, &[9; 8]);
            assert_eq!(verifier.open(&envelope(&path, 0), &damaged), Err(RxError::Icrc));
        }
    }

    #[test]
    fn a_flipped_bit_fails_unless_it_is_in_the_byte_that_switches_may_change() {
        for path in paths() {
            let (packet, mut verifier) =
                (envelope(&path, 0xbeef).packet(&HEADER, &[9; 61]), Verifier::default());
            for bit in 0..8 * packet.len() {
                let mut damaged = packet.clone();
                damaged[bit / 8] ^= 1 << (bit % 8);
                let expected = if bit / 8 == 4 { Ok(HEADER) } else { Err(RxError::Icrc) };
                let opened = verifier.open(&envelope(&path, 0), &damaged);
                assert_eq!(opened.map(|(header, _)| header), expected, "bit {bit}");
            }
        }
    }

    #[test]
    fn a_truncated_packet_fails() {
        for path in paths() {
            let (envelope, mut verifier) = (envelope(&path, 0), Verifier::default());
            let packet = envelope.packet(&HEADER, &[9; 61]);
            for len in 0..packet.len() {
                assert!(verifier.open(&envelope, &packet[..len]).is_err(), "{len} bytes");
            }
            // With a right ICRC: inside the immediate, without room for the padding, and ragged.
            for len in [12, 16, 21] {
                let mut short = packet[..len + ICRC_LEN].to_vec();
                envelope.seal(&mut short);
                assert_eq!(verifier.open(&envelope, &short), Err(Malformed::Truncated.into()));
            }
        }
    }

    #[test]
    fn addresses_and_ports_are_covered_and_what_routers_change_is_not() {
        for path in paths() {
            let packet = envelope(&path, 77).packet(&HEADER, &[]);
            let passes = |envelope| Verifier::default().open(&envelope, &packet).is_ok();
            let routed = Path { hop_limit: 3, traffic_class: 0xb9, flow_label: 0xabcde, ..path };
            let reversed = Path { sgid: path.dgid, dgid: path.sgid, ..path };
            assert!(passes(envelope(&routed, 0)));
            assert!(!passes(envelope(&reversed, 0)));
            assert!(!passes(Envelope { source_port: 0xc124, ..envelope(&path, 0) }));
            assert!(!passes(Envelope { destination_port: 4792, ..envelope(&path, 0) }));
        }
    }

    #[test]
    fn ipv6_does_not_forgive_what_an_identification_would_explain() {
        let [v4, v6] = paths();
        let [plain, other] = [0, 0xbeef].map(|id| envelope(&v4, id).packet(&HEADER, &[1; 8]));
        let mut packet = envelope(&v6, 0).packet(&HEADER, &[1; 8]);
        (0..packet.len()).for_each(|index| packet[index] ^= plain[index] ^ other[index]);
        assert_eq!(Verifier::default().open(&envelope(&v6, 0), &packet), Err(RxError::Icrc));
    }
}
