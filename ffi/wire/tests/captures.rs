//! Packets that the kernel's Soft-RoCE sent, as the reference for ours.

use std::net::IpAddr;

use uhca_wire::cm::{self, IpHeader, Mad, Message};
use uhca_wire::roce::{Envelope, UDP_PORT, Verifier};
use uhca_wire::{Extra, Gid, Header, Mtu, Nak, Operation, Path, Psn, Qpn, Syndrome, ip};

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
            let path = Path {
                sgid,
                dgid,
                flow_label: 0,
                traffic_class: ip[1],
                hop_limit: ip[8],
                sgid_index: 0,
                lrh: None,
            };
            (20, u16::from_be_bytes(field(ip, 4)), path)
        } else {
            let [sgid, dgid] = [8, 24].map(|at| Gid(field(ip, at)));
            let word = u32::from_be_bytes(field(ip, 0));
            let (flow_label, traffic_class) = (word & 0xf_ffff, (word >> 20) as u8);
            (
                40,
                0,
                Path { sgid, dgid, flow_label, traffic_class, hop_limit: ip[7], ..Path::default() },
            )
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

/// The management datagrams of the `rping` run, each with its bytes.
fn mads() -> Vec<(Mad, Vec<u8>)> {
    let mad = |packet: &Captured| {
        let (header, payload) = packet.open(&mut Verifier::default());
        let Operation::Datagram { deth, .. } = header.operation else { return None };
        assert_eq!((header.destination, deth.source, deth.qkey), (cm::QP1, cm::QP1, cm::QP1_QKEY));
        Some((Mad::parse(payload).unwrap(), payload.to_vec()))
    };
    read("cm-rping-v4").iter().filter_map(mad).collect()
}

#[test]
fn the_cm_messages_are_emitted_again_byte_for_byte() {
    assert_eq!(mads().len(), 5);
    for (mad, bytes) in mads() {
        assert_eq!(mad.emit()[..], bytes, "{mad:?}");
    }
}

#[test]
fn the_cm_messages_read_as_the_connection_that_was_made() {
    let (client, server) = (0xd0ae_6123, 0xd3ae_6123);
    let [source, destination] = [1, 2].map(|host| IpAddr::from([192, 0, 2, host]));
    let header = IpHeader { source: (source, 58702).into(), destination };
    let plain = |local_id, remote_id| cm::Plain { local_id, remote_id, private: vec![0; 224] };
    let req = cm::Req {
        local_id: client,
        service_id: 0x0106 << 16 | 7174,
        guid: 0xff_fe00_0001,
        qpn: Qpn::new(0x1a),
        responder_resources: 1,
        initiator_depth: 1,
        remote_response_timeout: 20,
        transport: 0,
        flow_control: false,
        starting_psn: Psn::new(0x54_5dd9),
        local_response_timeout: 20,
        retry_count: 7,
        pkey: 0xffff,
        mtu: Mtu::from_code(3).unwrap(),
        rnr_retry_count: 7,
        max_retries: 15,
        srq: false,
        extended_transport: 0,
        primary: cm::ReqPath {
            local_lid: cm::PERMISSIVE_LID,
            remote_lid: cm::PERMISSIVE_LID,
            local_gid: source.into(),
            remote_gid: destination.into(),
            flow_label: 0xb_e078,
            hop_limit: 64,
            ack_timeout: 17,
            ..Default::default()
        },
        alternate: Default::default(),
        private: header.emit(&[0; 56]),
    };
    let rep = cm::Rep {
        local_id: server,
        remote_id: client,
        qpn: Qpn::new(0x1a),
        eecn: Qpn::default(),
        starting_psn: Psn::new(0x1a_b2c3),
        responder_resources: 1,
        initiator_depth: 1,
        ack_delay: 15,
        flow_control: false,
        rnr_retry_count: 7,
        srq: false,
        guid: 0xff_fe00_0002,
        private: vec![0; 196],
    };
    assert_eq!(IpHeader::parse(&req.private), Some((header, &[0; 56][..])));

    // Each side starts to send with the PSN that the other one named.
    let first_psn = |from: IpAddr| {
        let packets = read("cm-rping-v4").into_iter().filter(|it| it.path.sgid == from.into());
        let mut headers = packets.map(|packet| packet.open(&mut Verifier::default()).0);
        let is_request = |it: &Header| {
            !matches!(it.operation, Operation::Acknowledge(_)) && it.destination != cm::QP1
        };
        headers.find(is_request).unwrap().psn
    };
    assert_eq!([source, destination].map(first_psn), [rep.starting_psn, req.starting_psn]);

    let dreq = cm::Dreq {
        local_id: client,
        remote_id: server,
        remote_qpn: rep.qpn,
        private: vec![0; 220],
    };
    let expected = [
        Message::Req(req),
        Message::Rep(rep),
        Message::Rtu(plain(client, server)),
        Message::Dreq(dreq),
        Message::Drep(plain(server, client)),
    ];
    assert_eq!(
        mads().into_iter().map(|(mad, _)| mad).collect::<Vec<_>>(),
        expected.map(|message| Mad { transaction: 0x2_2361_aed0, message })
    );
}

#[test]
fn a_datagram_that_is_no_cm_message_is_refused() {
    let req = mads().remove(0).1;
    // The class, the method, the attribute, and an MTU that does not exist.
    for (at, byte) in [(1, 4), (3, 1), (17, 0x19), (24 + 50, 0x07)] {
        let mut bytes = req.clone();
        bytes[at] = byte;
        assert_eq!(Mad::parse(&bytes), None, "byte {at}");
    }
    assert!((0..req.len()).all(|len| Mad::parse(&req[..len]).is_none()));
}
