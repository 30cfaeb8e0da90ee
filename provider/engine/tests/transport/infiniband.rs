//! Ports with LIDs and partitions.

use std::time::Duration;

use uhca_engine::qp::{Mask, State};
use uhca_engine::{Destination, Error, LrhSource, Opcode, Status};
use uhca_pages::counters::Counter;
use uhca_pages::device::SubnetState;
use uhca_pages::flows::{Flow, Totals};
use uhca_wire::{Gid, Lrh, Path, QpType, Qpn};

use crate::pair::{LIDS, Node, Options, Pair, QKEY, QP, SEND};

const FULL: u16 = 0x8005;
const LIMITED: u16 = 0x0005;

fn options(qp_type: QpType) -> Options {
    Options { infiniband: true, ..Options::of(qp_type) }
}

fn manage(node: &Node, change: impl FnOnce(&mut SubnetState)) {
    let mut state = node.port.page().read(1);
    change(&mut state.subnet);
    node.port.page().publish(1, &state);
}

fn datagram(path: Path, qpn: Qpn) -> Opcode {
    Opcode::Datagram { to: Destination { path, qpn, qkey: QKEY }, immediate: None }
}

/// Sends seven bytes from `a` to the start of the memory of `b`.
fn exchange(pair: &mut Pair, opcode: Opcode) -> Option<uhca_engine::Completion> {
    pair.a.write(0, b"payload");
    pair.b.post_recv(1, &[pair.b.sge(0, 47)]);
    pair.a.post(2, opcode, &[pair.a.sge(0, 7)]);
    pair.settle();
    pair.b.completions().pop()
}

#[test]
fn a_datagram_has_a_grh_only_if_it_was_sent_with_one() {
    let mut pair = Pair::new(options(QpType::Ud));
    let [sgid, dgid] = [&pair.a, &pair.b].map(|node| Gid(node.port.page().read(1).gids[0]));
    for node in [&pair.a, &pair.b] {
        manage(node, |subnet| subnet.lmc = 2);
    }
    pair.a.port.page().set_reach(1, LIDS[1] + 3, 1);
    pair.b.write(0, &[9; 40]);
    // The LMC leaves room for two of the three path bits.
    let lrh = Lrh { slid: 6, dlid: LIDS[1] + 3, sl: 7, ..Lrh::default() };
    let local = Path { lrh: Some(lrh), ..Path::default() };
    let done = exchange(&mut pair, datagram(local, QP)).unwrap();
    let lrh_source = LrhSource { slid: LIDS[0] + 2, sl: 7, dlid_path_bits: 3, pkey_index: 0 };
    assert_eq!((done.lrh_source, done.grh, done.len), (Some(lrh_source), false, 47));
    assert_eq!(pair.b.read(0, 47), [&[9; 40][..], b"payload"].concat());

    let lrh = Some(Lrh { is_global: true, ..lrh });
    let global = Path {
        sgid,
        dgid,
        flow_label: 0x12345,
        traffic_class: 0xab,
        hop_limit: 3,
        sgid_index: 0,
        lrh,
    };
    assert!(exchange(&mut pair, datagram(global, QP)).unwrap().grh);
    let grh = [&[0x6a, 0xb1, 0x23, 0x45, 0, 32, 0x1b, 3][..], &sgid.0, &dgid.0, b"payload"];
    assert_eq!(pair.b.read(0, 47), grh.concat());

    assert_eq!(exchange(&mut pair, datagram(Path { dgid: sgid, ..global }, QP)), None);
    assert_eq!(pair.b.counted(Counter::DroppedWrongAddress), 1);
    let flow = Flow { row: 0, dlid: LIDS[1] + 3, pkey: 0xffff, inbound: false };
    let totals = Totals { packets: 3, bytes: 40 + 2 * 80 };
    assert_eq!(pair.a.port.flows().iter().collect::<Vec<_>>(), [(flow, totals)]);
}

#[test]
fn a_qp_follows_its_pkey_and_two_limited_members_cannot_talk() {
    let mut options = options(QpType::Uc);
    options.attributes.pkey_index = 63;
    let mut pair = Pair::new(options);
    for (from, to, arrives) in [
        (FULL, FULL, true),
        (LIMITED, LIMITED, false),
        (LIMITED, FULL, true),
        (FULL, FULL + 1, false),
        (FULL, LIMITED, true),
        (0x8000, 0x8000, false),
    ] {
        manage(&pair.a, |subnet| subnet.pkeys[63] = from);
        manage(&pair.b, |subnet| subnet.pkeys[63] = to);
        let index = exchange(&mut pair, SEND).map(|done| done.lrh_source.unwrap().pkey_index);
        assert_eq!(index, arrives.then_some(63), "{from:#x} to {to:#x}");
    }
    assert_eq!(pair.b.counted(Counter::DroppedBadPkey), 3);
    pair.a.port.page().set_reach(1, LIDS[1], u64::MAX >> 1);
    assert_eq!(exchange(&mut pair, SEND), None);
    assert_eq!(pair.a.counted(Counter::DroppedNoRoute), 1);

    pair.a.bring_to(State::Init);
    pair.a.options.attributes.pkey_index = 64;
    assert!(matches!(pair.a.modify(State::Init, Mask::PKEY_INDEX), Err(Error::Invalid(_))));
}

#[test]
fn rc_outlasts_a_short_loss_of_either_direction_and_not_a_long_one() {
    let mut pair = Pair::new(options(QpType::Rc));
    let bytes: Vec<u8> = (0..100_000u32).map(|n| (n % 251) as u8).collect();
    pair.a.write(0, &bytes);
    pair.b.post_recv(1, &[pair.b.sge(0, bytes.len())]);
    pair.a.post(2, SEND, &[pair.a.sge(0, bytes.len())]);
    for (port, dlid) in [(pair.a.port.clone(), LIDS[1]), (pair.b.port.clone(), LIDS[0])] {
        pair.run_for(Duration::from_micros(30));
        port.page().set_reach(1, dlid, 0);
        pair.run_for(Duration::from_millis(150));
        port.page().set_reach(1, dlid, 1);
        assert!(port.counted(Counter::DroppedNoRoute) > 0);
        // Until the next attempt is under way.
        pair.wire.advance(pair.a.engine.deadline().unwrap());
    }
    pair.settle();
    assert_eq!(pair.a.outcomes(), [(2, Status::Success)]);
    assert_eq!(pair.b.completions()[0].lrh_source.unwrap().slid, LIDS[0]);
    assert!(pair.b.read(0, bytes.len()) == bytes);

    pair.a.port.page().set_reach(1, LIDS[1], 0);
    assert_eq!(exchange(&mut pair, SEND), None);
    assert_eq!(pair.a.outcomes(), [(2, Status::RetryExceeded)]);
}

#[test]
fn a_connection_takes_only_packets_between_its_lids() {
    for moved in [0, 1] {
        let mut pair = Pair::new(options(QpType::Uc));
        assert!(exchange(&mut pair, SEND).is_some());
        manage([&pair.a, &pair.b][moved], |subnet| subnet.lid = 99);
        assert_eq!(exchange(&mut pair, SEND), None);
        assert_eq!(pair.b.counted(Counter::DroppedWrongAddress), 1);
    }
}

#[test]
fn a_multicast_packet_needs_a_multicast_lid() {
    let (mut pair, group) = (Pair::new(options(QpType::Ud)), Gid([0xff; 16]));
    pair.b.engine.attach(QP, group).unwrap();
    for (dlid, arrives) in [(0xc001, true), (LIDS[1], false)] {
        let lrh = Some(Lrh { dlid, is_global: true, ..Lrh::default() });
        let opcode = datagram(Path { dgid: group, lrh, ..Path::default() }, Qpn::MULTICAST);
        assert_eq!(exchange(&mut pair, opcode).map(|done| done.grh), arrives.then_some(true));
    }
}

#[test]
fn the_link_layers_do_not_mix() {
    for infiniband in [false, true] {
        let [own, other] = [infiniband, !infiniband]
            .map(|infiniband| Options { infiniband, ..Options::of(QpType::Ud) });
        let mut pair = Pair::unlike([own, other]);
        // The GIDs are right.
        let opcode = datagram(pair.a.options.attributes.path, QP);
        assert_eq!(exchange(&mut pair, opcode), None);
        assert_eq!(pair.b.counted(Counter::DroppedWrongAddress), 1);
        let foreign = datagram(pair.b.options.attributes.path, QP);
        assert_eq!(exchange(&mut pair, foreign), None);
        assert_eq!(pair.a.outcomes(), [(2, Status::Success), (2, Status::LocalQpOperation)]);
    }
}
