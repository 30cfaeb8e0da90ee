use std::time::Duration;

use proptest::prelude::*;
use uhca_control::event::EventKind::{self, PortActive, PortErr};
use uhca_pages::device::PortState;

use super::*;
use crate::netdev::{Address, Change};

fn link(lower_up: bool) -> Netdev {
    Netdev { ifindex: 7, name: "v0".into(), admin_up: true, lower_up, ..Netdev::default() }
}

fn see(port: &mut Port, netdev: &Netdev) -> Vec<Event> {
    port.observe(Change::Present(netdev), Instant::now()).unwrap()
}

fn event(kind: EventKind, cause: Cause) -> [Event; 1] {
    [Event { kind, cause }]
}

#[test]
fn a_port_comes_up_only_when_the_driver_agrees() {
    let mut port = Port::adopted(&link(true), true);
    assert_eq!(see(&mut port, &link(false)), event(PortErr, Cause::Carrier));
    assert_eq!(port.set_driver_state(true), []);
    assert_eq!(see(&mut port, &link(true)), []);
    assert_eq!(port.set_driver_state(true), event(PortActive, Cause::Carrier));
    assert_eq!(port.set_driver_state(false), event(PortErr, Cause::Hardware));
    assert_eq!(see(&mut port, &Netdev { carrier_ups: 9, carrier_downs: 9, ..link(true) }), []);
    assert_eq!(port.set_driver_state(false), []);
    assert_eq!(port.set_driver_state(true), event(PortActive, Cause::Hardware));
}

#[test]
fn a_driver_that_has_yet_to_hear_of_the_link_hides_no_flap() {
    let lagging = Netdev { watcher_lags: true, ..link(true) };
    let mut returned = Port::adopted(&link(false), false);
    see(&mut returned, &lagging);
    for mut port in [returned, Port::adopted(&lagging, false)] {
        assert_eq!(port.set_driver_state(false), []);
        assert_eq!(port.state().state, PortState::DOWN);
        let flap = [event(PortActive, Cause::Carrier), event(PortErr, Cause::Carrier)].concat();
        assert_eq!(see(&mut port, &link(false)), flap);
    }
}

#[test]
fn such_a_driver_is_asked_again_when_it_has_heard_and_is_then_believed() {
    let mut port = Port::adopted(&link(false), false);
    see(&mut port, &Netdev { watcher_lags: true, ..link(true) });
    port.set_driver_state(false);
    let epoch = port.link_epoch();
    assert!(!port.awaits_driver());
    assert_eq!(see(&mut port, &link(true)), []);
    assert!(port.awaits_driver() && port.link_epoch() != epoch);
    assert_eq!(port.set_driver_state(false), []);
    assert_eq!(see(&mut port, &link(false)), []);
}

#[test]
fn the_hold_down_time_and_the_driver_both_have_to_allow_it() {
    let mut port = Port::adopted(&link(false), false);
    port.set_hold_down(Duration::from_secs(1));
    see(&mut port, &link(true));
    assert_eq!(port.set_driver_state(true), []);
    assert_eq!(port.expire(port.deadline().unwrap()), event(PortActive, Cause::Carrier));
    see(&mut port, &link(false));
    see(&mut port, &link(true));
    assert_eq!(port.expire(port.deadline().unwrap()), []);
    assert_eq!(port.set_driver_state(true), event(PortActive, Cause::Carrier));
}

#[test]
fn only_the_kernel_says_which_netdev_a_port_has() {
    let mut port = Port::adopted(&link(true), true);
    let now = Instant::now();
    let other = Netdev { ifindex: 8, ..link(true) };
    assert_eq!(port.rebind(Some(&other), now), []);
    assert_eq!(port.rebind(None, now), event(PortErr, Cause::Removed));
    assert_eq!(port.observe(Change::Present(&other), now), None);
    assert_eq!(port.rebind(Some(&other), now), []);
    assert_eq!(port.rebind(None, now), []);
    port.rebind(Some(&other), now);
    assert_eq!(port.set_driver_state(true), event(PortActive, Cause::Removed));
}

#[derive(Debug, Clone, Copy)]
enum Step {
    /// The carrier changes, and the kernel keeps that to itself for now.
    Carrier,
    Announce,
    /// The hardware fails or recovers, and the daemon finds out if the link is up.
    Hardware(bool),
    Ask,
    Hold(bool),
    Address(u8),
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let step = prop_oneof![
        8 => Just(Step::Carrier),
        4 => Just(Step::Announce),
        2 => prop::bool::weighted(0.7).prop_map(Step::Hardware),
        2 => Just(Step::Ask),
        1 => prop::bool::weighted(0.3).prop_map(Step::Hold),
        1 => any::<u8>().prop_map(Step::Address),
    ];
    prop::collection::vec(step, 0..80)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 500, rng_seed: prop::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default()
    })]

    #[test]
    fn every_true_change_gives_one_event_however_late_the_driver_is_asked(steps in steps()) {
        let mut netdev = link(true);
        let mut port = Port::adopted(&netdev, true);
        let mut sound = true;
        let mut held = false;
        let mut active = true;
        let mut truth = Vec::new();
        let mut events = Vec::new();
        for step in steps.into_iter().chain([Step::Ask]) {
            if !matches!(step, Step::Carrier) {
                events.extend(see(&mut port, &netdev));
            }
            if matches!(step, Step::Ask | Step::Hold(_) | Step::Hardware(_)) {
                events.extend(port.set_driver_state(sound && netdev.lower_up));
                prop_assert_eq!(port.state().state == PortState::ACTIVE, active);
            }
            match step {
                Step::Carrier => {
                    netdev.lower_up = !netdev.lower_up;
                    netdev.carrier_ups += u32::from(netdev.lower_up);
                    netdev.carrier_downs += u32::from(!netdev.lower_up);
                }
                Step::Hardware(now) if netdev.lower_up => {
                    sound = now;
                    events.extend(port.set_driver_state(sound));
                }
                Step::Hold(now) => {
                    held = now;
                    events.extend(port.set_held(held));
                }
                Step::Address(host) => {
                    netdev.addresses = vec![Address { ip: [10, 0, 0, host].into(), prefix_len: 8 }];
                }
                Step::Announce | Step::Ask | Step::Hardware(_) => {}
            }
            if active != (netdev.lower_up && sound && !held) {
                active = !active;
                truth.push(if active { PortActive } else { PortErr });
            }
            prop_assert!(sound || port.state().state == PortState::DOWN);
        }
        prop_assert_eq!(events.iter().map(|it| it.kind).collect::<Vec<_>>(), truth);
    }
}
