//! What becomes of a port when its netdev changes, goes away, or is of another kind.

use uhca_tests::{Host, Watch, wait_until};

use super::rig::{self, ACTIVE, ERR, GID_CHANGE};

/// Sets a netdev down and up, and each must give its event on `port`.
#[track_caller]
fn flap(host: &Host, events: &mut Watch, netdev: &str, port: u8) {
    for (state, event) in [("down", ERR), ("up", ACTIVE)] {
        host.ip(&format!("link set {netdev} {state}"));
        events.expect_on_port(event, port);
    }
}

#[test]
fn gid_change_follows_the_table_and_entries_keep_their_index() {
    let sandbox = rig::sandbox();
    sandbox.add_address("v0", "192.0.2.1/32");
    let mut watch = sandbox.run_with(["--netdev", "v0"], [sandbox.program("gid_watch")]).spawn();
    watch.wait_for("ready");
    let mut expect = |change: &str, event: &str, table: &str| {
        sandbox.ip(change);
        assert_eq!(watch.next_line(), format!("{event}: {table}"), "after `ip {change}`");
    };
    let changed = "GID table change";
    expect("address add 192.0.2.2/32 dev v0", changed, "0=::ffff:192.0.2.1 1=::ffff:192.0.2.2");
    expect("address del 192.0.2.1/32 dev v0", changed, "1=::ffff:192.0.2.2");
    expect("address add 2001:db8::1/64 dev v0 nodad", changed, "0=2001:db8::1 1=::ffff:192.0.2.2");
    sandbox.add_address("v1", "192.0.2.9/32");
    expect("link set v1 down", "port error", "0=2001:db8::1 1=::ffff:192.0.2.2");
    expect("address del 192.0.2.2/32 dev v0", changed, "0=2001:db8::1");
}

#[test]
fn active_mtu_follows_the_netdev_without_an_event() {
    let sandbox = rig::sandbox();
    let events = rig::watch_new_device(&sandbox, &["v0"]);
    for (mtu, active) in [(9000, "4096 (5)"), (2143, "1024 (3)"), (2144, "2048 (4)")] {
        sandbox.ip(&format!("link set v0 mtu {mtu}"));
        wait_until(active, || rig::devinfo(&sandbox, 1).field("active_mtu") == active);
    }
    events.expect_no_more(&sandbox, "uhca0");
}

#[test]
fn a_port_follows_its_netdev_through_a_rename() {
    let sandbox = rig::sandbox();
    sandbox.add_address("v0", "192.0.2.1/24");
    let mut events = rig::watch_new_device(&sandbox, &["v0"]);
    let mut wanted = rig::show(&sandbox);
    // Before Linux 6.2 only a netdev that is down can be renamed.
    rig::ip_batch(&sandbox, "link set v0 down\nlink set v0 name new0\nlink set new0 up\n");
    events.expect_flaps(1);
    wanted["ports"][0]["netdev"] = "new0".into();
    assert_eq!(rig::show(&sandbox)["ports"], wanted["ports"]);

    // Another netdev that takes the old name is nothing to the port.
    sandbox.veth("v0", "other");
    sandbox.ip("link set v0 down");
    flap(&sandbox, &mut events, "v1", 1);
    events.expect_no_more(&sandbox, "uhca0");
}

#[test]
fn a_deleted_netdev_takes_its_port_down_until_one_of_that_name_comes() {
    let sandbox = rig::sandbox();
    sandbox.add_address("v0", "192.0.2.1/24");
    let mut events = rig::watch_new_device(&sandbox, &["v0"]);
    for _ in 0..2 {
        sandbox.ip("link delete v0");
        events.expect_on_port(ERR, 1);
        events.expect_on_port(GID_CHANGE, 1);
        assert_eq!(rig::devinfo(&sandbox, 1).field("phys_state"), "DISABLED (3)");
        sandbox.veth("v0", "v1");
        events.expect_on_port(ACTIVE, 1);
        sandbox.add_address("v0", "192.0.2.1/24");
        events.expect_on_port(GID_CHANGE, 1);
        flap(&sandbox, &mut events, "v1", 1);
    }
    events.expect_no_more(&sandbox, "uhca0");
}

#[test]
fn a_netdev_in_another_namespace_is_absent_until_it_returns() {
    let sandbox = rig::sandbox();
    let other = sandbox.add_host();
    // `ip` names a namespace by a process in it.
    let mut residents = [&*sandbox, &other].map(|host| {
        let mut resident = host.admin(["sh", "-c", "echo ready; exec cat"]).spawn();
        resident.wait_for("ready");
        resident
    });
    let [here, there] = residents.each_mut().map(|resident| resident.pid());
    let mut events = rig::watch_new_device(&sandbox, &["v0"]);

    sandbox.ip(&format!("link set v0 netns {there}"));
    events.expect_on_port(ERR, 1);
    rig::ip_batch(&other, &rig::flaps("v0", 3));
    assert!(rig::show(&sandbox)["ports"][0]["netdev_index"].is_null());

    other.ip(&format!("link set v0 netns {here}"));
    sandbox.admin(["ip", "link", "set", "v0", "addrgenmode", "none"]).output();
    sandbox.ip("link set v0 up");
    events.expect_on_port(ACTIVE, 1);
    flap(&sandbox, &mut events, "v1", 1);
    events.expect_no_more(&sandbox, "uhca0");
}

#[test]
fn deleting_the_device_wakes_readers_and_lets_everything_be_destroyed() {
    let sandbox = rig::sandbox();
    let mut consumer = sandbox.run([sandbox.program("removal")]).spawn();
    consumer.wait_for("asleep");
    rig::delete_device(&sandbox);
    consumer.succeed();
}

#[test]
fn each_port_of_a_device_has_its_own_events() {
    let sandbox = rig::sandbox();
    sandbox.veth("w0", "w1");
    sandbox.veth("x0", "x1");
    let mut events = rig::watch_new_device(&sandbox, &["v0", "w0", "x0"]);
    sandbox.ip("link set w1 down");
    events.expect_on_port(ERR, 2);
    let states = [1, 2, 3].map(|port| rig::devinfo(&sandbox, port).field("state").to_owned());
    assert_eq!(states, ["PORT_ACTIVE (4)", "PORT_DOWN (1)", "PORT_ACTIVE (4)"]);
    flap(&sandbox, &mut events, "x0", 3);
    flap(&sandbox, &mut events, "v1", 1);
    sandbox.add_address("x0", "192.0.2.1/24");
    events.expect_on_port(GID_CHANGE, 3);
    sandbox.ip("link set w1 up");
    events.expect_on_port(ACTIVE, 2);
    events.expect_no_more(&sandbox, "uhca0");
}

/// Sets a new netdev up without an automatic address, and opens a device once it has carrier.
fn open_on_upper(host: &Host, netdev: &str) -> Watch {
    host.admin(["ip", "link", "set", netdev, "addrgenmode", "none"]).output();
    host.ip(&format!("link set {netdev} up"));
    wait_until("carrier", || host.ip(&format!("link show {netdev}")).stdout.contains("state UP"));
    rig::watch_new_device(host, &[netdev])
}

#[test]
fn a_bridge_is_down_only_without_any_member() {
    let sandbox = rig::sandbox();
    sandbox.veth("w0", "w1");
    rig::ip_batch(
        &sandbox,
        "link add br0 type bridge\nlink set v0 master br0\nlink set w0 master br0\n",
    );
    let mut events = open_on_upper(&sandbox, "br0");
    sandbox.ip("link set v1 down");
    flap(&sandbox, &mut events, "w1", 1);
    flap(&sandbox, &mut events, "br0", 1);
    events.expect_no_more(&sandbox, "uhca0");
}

#[test]
fn joining_and_leaving_a_bridge_is_no_event_for_the_member() {
    let sandbox = rig::sandbox();
    let mut events = rig::watch_new_device(&sandbox, &["v0"]);
    rig::ip_batch(
        &sandbox,
        "link add br0 type bridge\nlink set v0 master br0\nlink set v0 nomaster\n",
    );
    flap(&sandbox, &mut events, "v1", 1);
    events.expect_no_more(&sandbox, "uhca0");
}

#[test]
fn a_macvlan_follows_the_veth_or_the_tap_below_it() {
    let sandbox = rig::sandbox();
    sandbox.ip("link add m0 link v0 type macvlan");
    let mut events = open_on_upper(&sandbox, "m0");
    flap(&sandbox, &mut events, "v1", 1);
    flap(&sandbox, &mut events, "m0", 1);
    events.expect_no_more(&sandbox, "uhca0");

    let mut tap = sandbox.tap("t0");
    sandbox.ip("link add m1 link t0 type macvlan");
    let mut events = open_on_upper(&sandbox, "m1");
    for (on, event) in [(false, ERR), (true, ACTIVE)] {
        tap.set_carrier(on);
        events.expect_on_port(event, 1);
    }
    events.expect_no_more(&sandbox, "uhca0");
}
