//! A link change reaches `ibv_get_async_event`.
//!
//! Events arrive in order, so each test reads them one by one and ends by deleting the device: an
//! event too many would be read in the place of a later one.

use uhca_tests::{Host, Sandbox, Watch};

const ERR: &str = Watch::ERR;
const ACTIVE: &str = Watch::ACTIVE;

/// A sandbox with the veth pair v0 and v1.
fn with_veth() -> Sandbox {
    let sandbox = Sandbox::isolated(&["ibv_asyncwatch", "ibv_devinfo"]);
    sandbox.veth("v0", "v1");
    sandbox.add_address("v0", "192.0.2.1/24");
    sandbox
}

fn delete(host: &Host, device: &str) {
    host.uhca(["link", "delete", device]).succeed();
}

/// Takes one end of the pair down and up three times, with the device on v0.
fn flap(end: &str) {
    let sandbox = with_veth();
    let mut watch = Watch::start(&sandbox, "v0", "uhca0");
    for _ in 0..3 {
        sandbox.ip(&format!("link set {end} down"));
        watch.expect(ERR);
        sandbox.ip(&format!("link set {end} up"));
        watch.expect(ACTIVE);
    }
    watch.expect_no_more(&sandbox, "uhca0");
}

#[test]
fn admin_down_and_up_give_one_event_each() {
    flap("v0");
}

#[test]
fn carrier_loss_and_return_give_one_event_each() {
    flap("v1");
}

#[test]
fn both_hosts_on_a_cable_hear_of_its_loss() {
    let sandbox = Sandbox::isolated(&["ibv_asyncwatch"]);
    let other = sandbox.add_host();
    let _foreground = other.start_daemon();
    sandbox.veth_to("v0", &other, "v0");
    let hosts = [&*sandbox, &other];
    let mut watches = hosts.map(|host| Watch::start(host, "v0", "uhca0"));
    assert_eq!(sandbox.daemons().len(), 2);
    for (state, event) in [("down", ERR), ("up", ACTIVE)] {
        other.ip(&format!("link set v0 {state}"));
        watches.iter_mut().for_each(|watch| watch.expect(event));
    }
    for (host, watch) in hosts.into_iter().zip(watches) {
        watch.expect_no_more(host, "uhca0");
    }
}

#[test]
fn carrier_loss_on_a_tap_gives_one_event_each_way() {
    let sandbox = Sandbox::isolated(&["ibv_asyncwatch"]);
    let mut tap = sandbox.tap("t0");
    let mut watch = Watch::start(&sandbox, "t0", "uhca0");
    tap.set_carrier(false);
    watch.expect(ERR);
    tap.set_carrier(true);
    watch.expect(ACTIVE);
    watch.expect_no_more(&sandbox, "uhca0");
}

#[test]
fn a_port_that_is_down_for_two_reasons_returns_when_both_are_gone() {
    let sandbox = with_veth();
    let mut watch = Watch::start(&sandbox, "v0", "uhca0");
    sandbox.ip("link set v1 down");
    watch.expect(ERR);
    sandbox.ip("link set v0 down");
    sandbox.ip("link set v0 up");
    let info = sandbox.run(["ibv_devinfo", "-d", "uhca0"]).succeed();
    assert_eq!(info.field("state"), "PORT_DOWN (1)");
    sandbox.ip("link set v1 up");
    watch.expect(ACTIVE);
    watch.expect_no_more(&sandbox, "uhca0");
}

#[test]
fn a_held_port_gives_the_same_events() {
    let sandbox = Sandbox::new(&["ibv_asyncwatch"]);
    let mut watch = Watch::start(&sandbox, "lo", "uhca0");
    for (state, event) in [("down", ERR), ("up", ACTIVE)] {
        for _ in 0..2 {
            sandbox.uhca(["link", "set", "uhca0/1", state]).succeed();
        }
        watch.expect(event);
    }
    watch.expect_no_more(&sandbox, "uhca0");
}

#[test]
fn every_process_on_the_device_gets_the_event_and_no_other_does() {
    let sandbox = with_veth();
    let mut watches = [(); 3].map(|()| Watch::start(&sandbox, "v0", "uhca0"));
    let bystander = Watch::start(&sandbox, "lo", "uhca1");
    sandbox.ip("link set v1 down");
    watches.iter_mut().for_each(|watch| watch.expect(ERR));

    // One is killed and one comes late, which must not be told of what went before.
    watches[0] = Watch::start(&sandbox, "v0", "uhca0");
    sandbox.ip("link set v1 up");
    watches.iter_mut().for_each(|watch| watch.expect(ACTIVE));

    delete(&sandbox, "uhca0");
    watches.into_iter().for_each(Watch::expect_removal);
    bystander.expect_no_more(&sandbox, "uhca1");
}

/// Three contexts of one process each get every event, and a query already agrees with it.
fn wait_on_async_fd(mode: &str) {
    let sandbox = with_veth();
    let program = sandbox.program("async_fd");
    let mut consumer = sandbox.run_with(["--netdev", "v0"], [&program, mode]).spawn();
    let mut round = |change: &dyn Fn(), line: &str| {
        assert_eq!(consumer.next_line(), "waiting");
        change();
        for _ in 0..3 {
            assert_eq!(consumer.next_line(), line);
        }
    };
    for end in ["v0", "v1"] {
        let set = |state| drop(sandbox.ip(&format!("link set {end} {state}")));
        round(&|| set("down"), "port error on port 1, which is down");
        round(&|| set("up"), "port active on port 1, which is up");
    }
    round(&|| delete(&sandbox, "uhca0"), "local catastrophic error");
    consumer.succeed();
}

#[test]
fn async_fd_works_blocking() {
    wait_on_async_fd("blocking");
}

#[test]
fn async_fd_works_non_blocking() {
    wait_on_async_fd("nonblocking");
}

#[test]
fn async_fd_works_under_epoll() {
    wait_on_async_fd("epoll");
}
