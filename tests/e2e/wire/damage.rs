//! Packets that must be dropped and counted, and change nothing.

use std::collections::BTreeMap;
use std::net::IpAddr;

use uhca_tests::wait_until;
use uhca_wire::roce::{Envelope, UDP_PORT};
use uhca_wire::{Deth, Extra, Header, Operation, Path, Position, Psn, QpType, Qpn};

use super::rig::{IPV4, IPV6, NETDEV, Rig, add_address, peer, udp_socket};

const SOURCE_PORT: u16 = 50_000;
/// That of tests/programs/operations.h.
const QKEY: u32 = 0x1234;

fn with_envelope<T>(from: &str, to: &str, make: impl FnOnce(Envelope) -> T) -> T {
    let gid = |address: &str| address.parse::<IpAddr>().expect("an address").into();
    let path = &Path { sgid: gid(from), dgid: gid(to), ..Path::default() };
    make(Envelope { path, source_port: SOURCE_PORT, destination_port: UDP_PORT, identification: 0 })
}

fn packet(from: &str, to: &str, header: &Header, text: &str) -> Vec<u8> {
    with_envelope(from, to, |envelope| envelope.packet(header, text.as_bytes()))
}

fn datagram(qkey: u32) -> Operation {
    Operation::Datagram { deth: Deth { qkey, source: Qpn::new(17) }, immediate: None }
}

fn only_the_sound_packet_arrives(qp_type: QpType, [own, friend]: [&str; 2], stranger: &str) {
    let rig = Rig::new(&[], [own, friend]);
    add_address(&rig.b, NETDEV, stranger);
    let is_rc = qp_type == QpType::Rc;
    let mut receiver = peer(&rig.a, NETDEV, if is_rc { "rc" } else { "ud" }, own).spawn();
    let address = receiver.wait_for("address");
    let qpn: u32 = address.split(' ').nth(2).and_then(|qpn| qpn.parse().ok()).expect("a QP number");
    if is_rc {
        receiver.send_line(&format!("address {friend} 17 0 0"));
    }
    receiver.wait_for("connected");
    receiver.perform("post");

    let mut sockets = BTreeMap::from(
        [friend, stranger].map(|from| (from, udp_socket(&rig.b, from, SOURCE_PORT))),
    );
    let mut send = |from: &str, bytes: &[u8]| {
        let hex: String = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
        sockets.get_mut(from).expect("a socket").send_line(&format!("{own} {UDP_PORT} {hex}"));
    };
    let rc_send = Operation::Send { position: Position::ONLY, extra: Extra::None };
    let sound = Header {
        qp_type,
        operation: if is_rc { rc_send } else { datagram(QKEY) },
        destination: Qpn::new(qpn),
        psn: Psn::new(0),
        pkey: 0xffff,
        solicited: false,
        ack_request: false,
        migrated: false,
        srqn: Qpn::new(0),
    };
    let spoilt = |header| packet(friend, own, &header, "spoilt packet");
    let whole = spoilt(sound);
    let flipped = |index: usize| {
        let mut bytes = whole.clone();
        bytes[index] ^= 0x10;
        bytes
    };
    let to_qp = |qpn| spoilt(Header { destination: Qpn::new(qpn), ..sound });
    let mut cases = vec![
        ("malformed", friend, Vec::new()),
        ("malformed", friend, whole[..5].to_vec()),
        ("malformed", friend, whole[..14].to_vec()),
        ("bad_icrc", friend, whole[..whole.len() - 4].to_vec()),
        ("bad_icrc", friend, flipped(11)),
        ("bad_icrc", friend, flipped(24)),
        ("bad_icrc", friend, flipped(whole.len() - 1)),
        // One goes to the receiver's socket, and one to the daemon's.
        ("unknown_qp", friend, to_qp(qpn ^ 1)),
        ("unknown_qp", friend, to_qp(qpn ^ 0x40_0000)),
        ("bad_pkey", friend, spoilt(Header { pkey: 0x8001, ..sound })),
    ];
    cases.push(match is_rc {
        true => ("wrong_address", stranger, packet(stranger, own, &sound, "spoilt packet")),
        false => ("bad_qkey", friend, spoilt(Header { operation: datagram(QKEY + 1), ..sound })),
    });

    let mut expected = rig.a.counters();
    for (reason, from, bytes) in cases {
        send(from, &bytes);
        wait_until("a count", || rig.a.counters() != expected);
        *expected.entry(format!("dropped_{reason}")).or_default() += 1;
        assert_eq!(rig.a.counters(), expected, "{bytes:02x?}");
    }
    // A congestion notification: its opcode, the BTH's other fields, 16 reserved bytes and the ICRC.
    let mut cnp = [&[0x81], &whole[1..12], &[0; 20]].concat();
    with_envelope(friend, own, |envelope| envelope.seal(&mut cnp));
    send(friend, &cnp);
    expected.insert("rp_cnp_ignored".into(), 1);
    wait_until("the CNP's count", || rig.a.counters() == expected);

    // The one receive, and the PSN, are still to be had.
    send(friend, &packet(friend, own, &sound, "sound packet"));
    assert_eq!(receiver.ask("take"), "got sound packet");
    assert_eq!(receiver.succeed().stderr, "");
}

#[test]
fn an_rc_qp_takes_only_the_sound_packet() {
    only_the_sound_packet_arrives(QpType::Rc, IPV4, "192.0.2.3");
    only_the_sound_packet_arrives(QpType::Rc, IPV6, "2001:db8::3");
}

#[test]
fn a_ud_qp_takes_only_the_sound_packet() {
    only_the_sound_packet_arrives(QpType::Ud, IPV4, "192.0.2.3");
    only_the_sound_packet_arrives(QpType::Ud, IPV6, "2001:db8::3");
}
