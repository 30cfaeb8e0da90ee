use std::collections::BTreeSet;

use proptest::prelude::*;
use uhca_pages::device::GID_TABLE_LEN;

use super::gids::gid;
use super::*;
use crate::netdev::Address;

fn netdev(ips: &[&str]) -> Netdev {
    let addresses = ips.iter().map(|ip| Address { ip: ip.parse().unwrap(), prefix_len: 24 });
    Netdev {
        ifindex: 7,
        name: "v0".into(),
        mtu: 1500,
        admin_up: true,
        lower_up: true,
        addresses: addresses.collect(),
        ..Netdev::default()
    }
}

fn table(port: &Port) -> Vec<String> {
    port.gids().map(|(index, gid)| format!("{index} {}", std::net::Ipv6Addr::from(gid))).collect()
}

#[test]
fn ipv4_comes_first_and_no_entry_ever_moves() {
    let mut port = Port::new(&netdev(&["fe80::1", "10.0.0.1", "10.0.0.2", "10.0.0.1"]));
    assert_eq!(table(&port), ["0 ::ffff:10.0.0.1", "1 ::ffff:10.0.0.2", "2 fe80::1"]);
    let events = port.observe(Change::Present(&netdev(&["fe80::1", "10.0.0.2"])), Instant::now());
    assert_eq!(events.unwrap(), [Event { kind: EventKind::GidChange, cause: Cause::Address }]);
    assert_eq!(table(&port), ["1 ::ffff:10.0.0.2", "2 fe80::1"]);
}

#[test]
fn an_address_beyond_the_table_gets_the_next_slot_that_is_freed() {
    let ips: Vec<_> = (0..=GID_TABLE_LEN).map(|n| format!("10.0.0.{n}")).collect();
    let ips: Vec<_> = ips.iter().map(String::as_str).collect();
    let mut port = Port::new(&netdev(&ips));
    assert_eq!(port.gids().count(), GID_TABLE_LEN);
    port.observe(Change::Present(&netdev(&ips[1..])), Instant::now());
    assert_eq!(table(&port)[0], "0 ::ffff:10.0.0.128");
}

#[test]
fn the_mtu_leaves_room_for_the_headers() {
    let mtus = [68, 607, 608, 1119, 1120, 1500, 4191, 4192, 9000, 65536];
    assert_eq!(mtus.map(active_mtu), [1, 1, 2, 2, 3, 3, 4, 5, 5, 5]);
}

#[test]
fn a_hold_down_passes_on_the_first_loss_and_waits_for_a_steady_link() {
    let up = netdev(&[]);
    let start = Instant::now();
    let down = Netdev { lower_up: false, ..up.clone() };
    let flapped = Netdev { carrier_ups: 1, carrier_downs: 1, ..up.clone() };
    let at = |millis| start + Duration::from_millis(millis);
    let event = |kind| [Event { kind, cause: Cause::Carrier }];
    let mut port =
        Port::new(&Netdev { carrier_ups: u32::MAX, carrier_downs: u32::MAX, ..up.clone() });
    port.set_hold_down(Duration::from_millis(100));
    let lost = Netdev { carrier_ups: u32::MAX, ..down };
    assert_eq!(port.observe(Change::Present(&lost), at(0)).unwrap(), event(EventKind::PortErr));
    assert_eq!(port.observe(Change::Present(&up), at(10)).unwrap(), []);
    assert_eq!(port.observe(Change::Present(&flapped), at(90)).unwrap(), []);
    assert_eq!((port.deadline(), port.expire(at(189))), (Some(at(190)), vec![]));
    assert_eq!(port.state().phys_state, PortState::POLLING);
    assert_eq!(port.expire(at(190)), event(EventKind::PortActive));
    assert_eq!(port.deadline(), None);
}

#[test]
fn each_event_names_its_cause() {
    let up = netdev(&[]);
    let mut port = Port::new(&up);
    let causes = |events: Option<Vec<Event>>| events.unwrap().iter().map(|it| it.cause).collect();
    let mut see = |change| -> Vec<Cause> { causes(port.observe(change, Instant::now())) };
    let no_carrier = Netdev { lower_up: false, ..up.clone() };
    let down = Netdev { admin_up: false, ..no_carrier.clone() };
    let renamed = Netdev { name: "w0".into(), ..up.clone() };
    let returned = Netdev { ifindex: 9, ..renamed.clone() };
    assert_eq!(see(Change::Present(&no_carrier)), [Cause::Carrier]);
    assert_eq!(see(Change::Present(&down)), []);
    assert_eq!(see(Change::Present(&up)), [Cause::Admin]);
    assert_eq!(see(Change::Present(&renamed)), []);
    assert_eq!(see(Change::Gone(7)), [Cause::Removed]);
    assert_eq!(see(Change::Present(&returned)), [Cause::Removed]);
    assert_eq!(port.observe(Change::Present(&up), Instant::now()), None);
    assert_eq!(port.set_held(true), [Event { kind: EventKind::PortErr, cause: Cause::Held }]);
}

#[derive(Debug, Clone)]
enum Step {
    Link { admin_up: bool, carrier: bool, hosts: BTreeSet<u8> },
    Delete,
    Hold(bool),
}

fn step() -> impl Strategy<Value = Step> {
    let link = (any::<bool>(), any::<bool>(), prop::collection::btree_set(1..5u8, 0..4));
    prop_oneof![
        4 => link.prop_map(|(admin_up, carrier, hosts)| Step::Link { admin_up, carrier, hosts }),
        1 => Just(Step::Delete),
        1 => any::<bool>().prop_map(Step::Hold),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: prop::test_runner::RngSeed::Fixed(1),
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_consumer_that_follows_the_events_always_knows_the_state(
        steps in prop::collection::vec(step(), 0..40),
    ) {
        let mut link = netdev(&[]);
        let mut port = Port::new(&link);
        let mut held = false;
        let mut believed_active = true;
        for step in steps {
            let before = port.state().gids;
            let events = match step {
                Step::Link { admin_up, carrier, hosts } => {
                    let address = |n| Address { ip: [10, 0, 0, n].into(), prefix_len: 24 };
                    link.addresses = hosts.into_iter().map(address).collect();
                    link.admin_up = admin_up;
                    link.lower_up = admin_up && carrier;
                    port.observe(Change::Present(&link), Instant::now())
                }
                Step::Delete => {
                    let gone = Change::Gone(link.ifindex);
                    link = Netdev { ifindex: link.ifindex + 1, lower_up: false, ..netdev(&[]) };
                    port.observe(gone, Instant::now())
                }
                Step::Hold(now) => {
                    held = now;
                    Some(port.set_held(now))
                }
            };
            let (gid_events, state_events): (Vec<Event>, Vec<Event>) =
                events.into_iter().flatten().partition(|it| it.kind == EventKind::GidChange);
            for event in state_events {
                prop_assert_eq!(event.kind == EventKind::PortErr, believed_active);
                believed_active = !believed_active;
            }
            prop_assert_eq!(believed_active, link.lower_up && !held);
            prop_assert_eq!(believed_active, port.state().state == PortState::ACTIVE);

            let after = port.state().gids;
            prop_assert_eq!(gid_events.len(), usize::from(after != before));
            let wanted: BTreeSet<_> = link.addresses.iter().map(|it| gid(it.ip)).collect();
            prop_assert_eq!(port.gids().count(), wanted.len());
            prop_assert!(port.gids().all(|(_, gid)| wanted.contains(&gid)));
            prop_assert!(before.iter().zip(after).all(|(b, a)| !wanted.contains(b) || *b == a));
        }
    }
}
