//! Packets that the kernel's Soft-RoCE sent, as the reference for ours.

use std::net::IpAddr;

use uhca_wire::roce::{Envelope, UDP_PORT, Verifier};
use uhca_wire::{Extra, Gid, Header, Nak, Operation, Path, Psn, Syndrome, ip};

const FILES: [&str; 10] = [
    "cm-rping-v4",
    "rc-atomic-v4",
    "rc-nak-v4",
    "rc-read-v4",
    "rc-rnr-v4",
    "rc-send-v4",
    "rc-send-v6",
    "rc-write-v4",
    "ud-send-v4",
    "ud-send-v6",
];

struct Captured {
    path: Path,
    source_port: u16,
    identification: u16,
    ip_header: Vec<u8>,
    udp_payload: Vec<u8>,
}

fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    *bytes[at..].first_chunk().unwrap()
}

impl Captured {
    fn new(ip: &[u8]) -> Self {
        let (len, identification, path) = if ip[0] >> 4 == 4 {
            let [sgid, dgid] = [12, 16].map(|at| IpAddr::from(field::<4>(ip, at)).into());
            let path = Path { sgid, dgid, flow_label: 0, traffic_class: ip[1], hop_limit: ip[8] };
            (20, u16::from_be_bytes(field(ip, 4)), path)
        } else {
            let [sgid, dgid] = [8, 24].map(|at| Gid(field(ip, at)));
            let word = u32::from_be_bytes(field(ip, 0));
            let (flow_label, traffic_class) = (word & 0xf_ffff, (word >> 20) as u8);
            (40, 0, Path { sgid, dgid, flow_label, traffic_class, hop_limit: ip[7] })
        };
        let (ip_header, udp) = ip.split_at(len);
        assert_eq!(field(udp, 2), UDP_PORT.to_be_bytes());
        Self {
            path,
            source_port: u16::from_be_bytes(field(udp, 0)),
            identification,
            ip_header: ip_header.to_vec(),
            udp_payload: udp[ip::UDP_LEN..].to_vec(),
        }
    }

    fn envelope(&self, identification: u16) -> Envelope<'_> {
        let (path, source_port) = (&self.path, self.source_port);
        Envelope { path, source_port, destination_port: UDP_PORT, identification }
    }

    /// As a receiver does it, who is not told the identification.
    fn open(&self, verifier: &mut Verifier) -> (Header, &[u8]) {
        verifier.open(&self.envelope(0), &self.udp_payload).unwrap()
    }
}

/// Reads a little-endian pcap of Ethernet frames.
fn read(name: &str) -> Vec<Captured> {
    let file = format!("{}/tests/captures/{name}.pcap", env!("CARGO_MANIFEST_DIR"));
    let bytes = std::fs::read(file).unwrap();
    let (mut rest, mut packets) = (&bytes[24..], Vec::new());
    while !rest.is_empty() {
        let frame;
        (frame, rest) = rest[16..].split_at(u32::from_le_bytes(field(rest, 8)) as usize);
        packets.push(Captured::new(&frame[14..]));
    }
    packets
}

#[test]
fn every_packet_verifies_and_is_emitted_again_byte_for_byte() {
    let (mut verifier, mut count, mut identified) = (Verifier::default(), 0, 0);
    for name in FILES {
        for (index, packet) in read(name).iter().enumerate() {
            let (header, payload) = packet.open(&mut verifier);
            let again = packet.envelope(packet.identification).packet(&header, payload);
            assert_eq!(again, packet.udp_payload, "{name}, packet {index}: {header:?}");
            let (grh, start) =
                ip::header(&packet.path, ip::UDP_LEN + again.len(), packet.identification);
            assert_eq!(grh[start..], packet.ip_header, "{name}, packet {index}");
            count += 1;
            identified += usize::from(packet.identification != 0);
        }
    }
    assert_eq!(count, 154);
    assert!(identified > 100, "only {identified} packets put the verifier to work");
}

/// Emitting what was parsed would not notice a field that both get wrong alike.
#[test]
fn the_sends_read_as_the_messages_that_were_posted() {
    for name in ["rc-send-v4", "rc-send-v6"] {
        let (mut psn, mut message, mut seen) = (Psn::new(0x100), Vec::new(), Vec::new());
        for packet in read(name) {
            let (header, payload) = packet.open(&mut Verifier::default());
            let Operation::Send { position, extra } = header.operation else { continue };
            assert_eq!((header.psn, header.pkey), (psn, 0xffff));
            assert_eq!(position.first, message.is_empty());
            psn = psn + 1;
            message.extend_from_slice(payload);
            if position.last {
                assert!(message.iter().enumerate().all(|(index, &byte)| byte == index as u8));
                seen.push((std::mem::take(&mut message).len(), extra));
            }
        }
        assert_eq!(seen.len(), 10);
        for len in [0, 1, 61, 1024, 3501] {
            for extra in [Extra::None, Extra::Immediate(0x0102_0304)] {
                assert!(seen.contains(&(len, extra)), "{name}: {seen:?}");
            }
        }
    }
}

#[test]
fn the_naks_read_as_what_was_provoked() {
    let has = |name, wanted: fn(Syndrome) -> bool| {
        read(name).iter().any(|packet| {
            let operation = packet.open(&mut Verifier::default()).0.operation;
            matches!(operation, Operation::Acknowledge(aeth) if wanted(aeth.syndrome))
        })
    };
    assert!(has("rc-nak-v4", |syndrome| syndrome == Syndrome::Nak(Nak::RemoteAccess)));
    assert!(has("rc-rnr-v4", |syndrome| matches!(syndrome, Syndrome::RnrNak { .. })));
}
