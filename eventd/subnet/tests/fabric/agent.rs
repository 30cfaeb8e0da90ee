//! What the subnet management agent accepts, refuses and announces.

use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use uhca_control::event::EventKind::*;
use uhca_subnet::fabric::Packet;
use uhca_subnet::port::State;
use uhca_wire::mad::attributes::port_info::*;
use uhca_wire::mad::attributes::{id, notice};
use uhca_wire::mad::{Mad, class, header, method};

use crate::line::{A, B, Line, ROUTES, port};

const TO_B: &[u8] = ROUTES[3];

#[test]
fn events_come_when_hardware_would_send_them() {
    let mut line = Line::managed();
    assert_eq!(line.take_events(B), [LidChange, SmChange, PortActive]);
    line.change_port(TO_B, 1, &[]);
    line.write(TO_B, id::PKEY_TABLE, 0, &[0xff, 0xff]);
    assert_eq!(line.take_events(B), []);
    line.change_port(TO_B, 1, &[(GID_PREFIX, 7), (CLIENT_REREGISTER, 1)]);
    line.write(TO_B, id::PKEY_TABLE, 1, &[0x80, 0x01]);
    line.write(TO_B, id::GUID_INFO, 0, &[9; 16]);
    assert_eq!(line.take_events(B), [GidChange, ClientReregister, PkeyChange, GidChange]);
    assert_eq!(line.fabric.port(B).guids()[..3], [0x203, 0x0909_0909_0909_0909, 0]);
    for plugged in [false, false, true] {
        line.fabric.set_cable(B, plugged, line.now);
    }
    assert_eq!((line.take_events(B), line.fabric.port(B).state()), (vec![PortErr], State::Init));
}

#[test]
fn a_refused_set_changes_nothing() {
    let mut line = Line::new();
    let before = line.read(TO_B, id::PORT_INFO, 1);
    let bad = [(PORT_STATE, 4), (PORT_STATE, 2), (NEIGHBOR_MTU, 6), (LINK_WIDTH_ENABLED, 8)];
    for field in bad.into_iter().chain([(MASTER_SM_LID, 0xc000), (PORT_PHYSICAL_STATE, 5)]) {
        assert_eq!(line.change(TO_B, id::PORT_INFO, 1, &[(LID, 9), field]), 0x1c, "{field:?}");
    }
    assert_eq!(line.read(TO_B, id::PORT_INFO, 1), before);
    let statuses = [(id::NODE_INFO, 0), (id::SWITCH_INFO, 0), (0x99, 0), (id::PKEY_TABLE, 2)]
        .map(|(attribute, modifier)| line.write(TO_B, attribute, modifier, &[]).unwrap());
    assert_eq!(statuses, [0x0c, 0x0c, 0x0c, 0x1c]);
}

#[test]
fn a_link_trains_to_what_both_ends_enable_and_stays_down_while_disabled() {
    let mut line = Line::managed();
    let narrow = [(LINK_WIDTH_ENABLED, 1), (LINK_SPEED_EXT_ENABLED, 30), (PORT_PHYSICAL_STATE, 2)];
    line.change_port(ROUTES[2], 2, &narrow);
    let active = [PORT_STATE, LINK_WIDTH_ACTIVE, LINK_SPEED_ACTIVE, LINK_SPEED_EXT_ACTIVE];
    assert_eq!(active.map(|field| line.fabric.port(B).get(field)), [2, 1, 4, 0]);
    line.change_port(ROUTES[2], 2, &[(PORT_PHYSICAL_STATE, 3)]);
    line.fabric.set_cable(B, false, line.now);
    line.fabric.set_cable(B, true, line.now);
    assert_eq!(line.read(TO_B, id::NODE_INFO, 0), None);
    line.change_port(ROUTES[2], 2, &[(PORT_PHYSICAL_STATE, 2)]);
    assert_eq!(line.fabric.port(B).state(), State::Init);
}

#[test]
fn the_m_key_protects_until_its_lease_runs_out() {
    let mut line = Line::new();
    line.change_port(TO_B, 1, &[(M_KEY, 5), (M_KEY_PROTECT_BITS, 1)]);
    assert_eq!(M_KEY.get(&line.read(TO_B, id::PORT_INFO, 1).unwrap()), 0);
    assert_eq!(line.write(TO_B, id::PKEY_TABLE, 0, &[]), None);
    line.m_key = 5;
    line.change_port(TO_B, 1, &[(M_KEY_PROTECT_BITS, 2), (M_KEY_LEASE_PERIOD, 10)]);
    let seen = [(0, 0), (9, 5), (9, 0), (9, 0), (1, 0)].map(|(seconds, m_key)| {
        (line.now, line.m_key) = (line.now + Duration::from_secs(seconds), m_key);
        line.read(TO_B, id::PORT_INFO, 1).map(|data| M_KEY.get(&data))
    });
    assert_eq!(seen, [None, Some(5), None, None, Some(5)]);
    assert_eq!(line.fabric.port(B).get(M_KEY_VIOLATIONS), 4);
}

#[test]
fn a_trap_is_repeated_until_it_is_repressed() {
    let mut line = Line::managed();
    line.fabric.set_is_sm(B, true, line.now);
    line.fabric.set_cable(B, false, line.now);
    let traps = line.delivered();
    let summary =
        |(_, packet): &(_, Packet)| (packet.slid, notice::TRAP_NUMBER.get(packet.mad.smp_data()));
    assert_eq!(traps.iter().map(summary).collect::<Vec<_>>(), [(4, 144), (3, 128)]);
    line.fabric.expire(line.fabric.deadline().unwrap());
    assert_eq!(line.delivered(), traps[1..]);

    let mut repress = traps[1].1.mad.clone();
    repress.set(header::METHOD, method::TRAP_REPRESS);
    line.ask(3, repress);
    for _ in 0..10 {
        line.now += Duration::from_secs(1);
        line.fabric.expire(line.now);
    }
    assert_eq!((line.delivered(), line.fabric.deadline()), (vec![], None));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(9), ..ProptestConfig::default() })]

    /// Whatever is set, both ends of a cable agree on the link, and port events alternate.
    #[test]
    fn random_requests_leave_the_fabric_whole(
        requests in prop::collection::vec(
            (0..4usize, 0x10..0x1eu16, 0..6u32, prop::collection::vec(prop_oneof![4 => Just(0u8), 1 => any::<u8>()], 64)),
            1..40,
        ),
    ) {
        let mut line = Line::managed();
        for (node, attribute, modifier, data) in requests {
            line.write(ROUTES[node], attribute, modifier, &data);
            let mut counters = Mad::new(class::PERFORMANCE, method::SET, attribute, modifier);
            counters.0[Mad::DATA..][..64].copy_from_slice(&data);
            line.ask(node as u16 + 1, counters);
        }
        for end in [A, port(1, 2), B] {
            let is_down = |port| line.fabric.port(port).state() == State::Down;
            prop_assert_eq!(is_down(end), is_down(line.fabric.peer(end).unwrap()));
        }
        let mut events = line.take_events(B);
        events.retain(|kind| matches!(kind, PortActive | PortErr));
        prop_assert!(events.windows(2).all(|pair| pair[0] != pair[1]));
        prop_assert_eq!(events.last() == Some(&PortActive), line.fabric.port(B).state() == State::Active);
    }
}
