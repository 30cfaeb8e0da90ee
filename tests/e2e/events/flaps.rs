//! Every change of a link gives exactly one event, however fast the changes come.

use uhca_tests::{Signal, Watch};

use super::rig::{self, ACTIVE, ERR};

#[test]
fn phys_state_tells_disabled_from_polling() {
    let sandbox = rig::sandbox();
    rig::add_device(&sandbox, &["v0"]);
    let expect = |state, phys_state| {
        uhca_tests::wait_until(phys_state, || {
            let info = rig::devinfo(&sandbox, 1);
            (info.field("state"), info.field("phys_state")) == (state, phys_state)
        });
    };
    for (change, state, phys_state) in [
        ("v1 down", "PORT_DOWN (1)", "POLLING (2)"),
        ("v0 down", "PORT_DOWN (1)", "DISABLED (3)"),
        ("v0 up", "PORT_DOWN (1)", "POLLING (2)"),
        ("v1 up", "PORT_ACTIVE (4)", "LINK_UP (5)"),
    ] {
        sandbox.ip(&format!("link set {change}"));
        expect(state, phys_state);
    }
    sandbox.uhca(["link", "set", "uhca0/1", "down"]).succeed();
    expect("PORT_DOWN (1)", "DISABLED (3)");
}

#[test]
fn a_dormant_link_stays_active() {
    let sandbox = rig::sandbox();
    let events = rig::watch_new_device(&sandbox, &["v0"]);
    sandbox.ip("link set v0 mode dormant state dormant");
    sandbox.ip("link show v0").assert_contains("state DORMANT");
    assert_eq!(rig::show(&sandbox)["ports"][0]["state"], "ACTIVE");
    events.expect_no_more(&sandbox, "uhca0");
}

/// Two bursts of 100 flaps of one end of the pair: the first ends down, and the second up.
fn two_hundred_flaps(end: &str) {
    let sandbox = rig::sandbox();
    let mut events = rig::watch_new_device(&sandbox, &["v0"]);
    rig::ip_batch(&sandbox, &format!("{}link set {end} down\n", rig::flaps(end, 99)));
    events.expect_flaps(99);
    events.expect_on_port(ERR, 1);
    assert_eq!(rig::show(&sandbox)["ports"][0]["state"], "DOWN");

    rig::ip_batch(&sandbox, &format!("link set {end} up\n{}", rig::flaps(end, 100)));
    events.expect_on_port(ACTIVE, 1);
    events.expect_flaps(100);
    assert_eq!(rig::show(&sandbox)["ports"][0]["state"], "ACTIVE");
    events.expect_no_more(&sandbox, "uhca0");
}

#[test]
fn two_hundred_admin_flaps_give_two_hundred_pairs() {
    two_hundred_flaps("v0");
}

#[test]
fn two_hundred_carrier_flaps_give_two_hundred_pairs() {
    two_hundred_flaps("v1");
}

#[test]
fn flaps_of_a_tap_that_nobody_saw_are_reported() {
    let sandbox = rig::sandbox();
    let mut tap = sandbox.tap("t0");
    let mut events = rig::watch_new_device(&sandbox, &["t0"]);
    for count in [1, 1, 5] {
        // A stopped daemon cannot ask at the right moment by luck.
        sandbox.signal_daemon(Signal::SIGSTOP);
        for _ in 0..count {
            tap.set_carrier(false);
            tap.set_carrier(true);
        }
        sandbox.signal_daemon(Signal::SIGCONT);
        events.expect_flaps(count);
    }
    events.expect_no_more(&sandbox, "uhca0");
}

#[test]
fn a_context_hears_of_no_flap_from_before_it_opened() {
    let sandbox = rig::sandbox();
    let mut tap = sandbox.tap("t0");
    rig::add_device(&sandbox, &["t0"]);
    for on in [false, true, false, true, false] {
        tap.set_carrier(on);
    }
    let mut events = Watch::open(&sandbox, "uhca0");
    assert_eq!(rig::devinfo(&sandbox, 1).field("state"), "PORT_DOWN (1)");
    tap.set_carrier(true);
    events.expect_on_port(ACTIVE, 1);
    events.expect_no_more(&sandbox, "uhca0");
}

#[test]
fn contexts_that_open_during_flaps_miss_nothing_and_hear_nothing_twice() {
    const CONTEXTS: usize = 100;
    let sandbox = rig::sandbox();
    let mut events = rig::watch_new_device(&sandbox, &["v0"]);
    let mut opener = sandbox.run([sandbox.program("late_open")]).spawn();
    opener.wait_for("ready");
    let mut ip = sandbox.admin(["ip", "-batch", "-"]).spawn();
    for round in 0..CONTEXTS {
        ip.send_line(rig::flaps(["v0", "v1"][round % 2], 2).trim_end());
        // The open races with the three changes that follow the first.
        events.expect_on_port(ERR, 1);
        opener.send_line("open");
        opener.wait_for("opened");
        events.expect_on_port(ACTIVE, 1);
        events.expect_flaps(1);
    }
    ip.succeed();
    events.expect_no_more(&sandbox, "uhca0");
    opener.send_line("check");
    assert_eq!(opener.succeed().field("events"), (4 * CONTEXTS).to_string());
}
