//! Port events from VLANs, bonds and taps.
//!
//! Events arrive in order, so each test reads them one by one and ends by deleting the device: an
//! event too many would be read in the place of a later one.

use uhca_tests::{Host, Output, Sandbox, Watch, wait_until};

const PROGRAMS: [&str; 2] = ["ibv_asyncwatch", "ibv_devinfo"];

/// Runs several `ip` commands in one process, since emulation makes each start slow.
#[track_caller]
fn ip(host: &Host, commands: &[&str]) {
    let batch = host.write("ip-batch", commands.join("\n") + "\n");
    host.admin(["ip", "-batch"]).arg(batch).succeed();
}

fn devinfo(host: &Host, device: &str) -> Output {
    host.run(["ibv_devinfo", "-v", "-d", device]).succeed()
}

#[track_caller]
fn assert_down(host: &Host, phys_state: &str) {
    let info = devinfo(host, "uhca0");
    assert_eq!([info.field("state"), info.field("phys_state")], ["PORT_DOWN (1)", phys_state]);
}

#[track_caller]
fn assert_gids(host: &Host, device: &str, wanted: &[&str]) {
    let info = devinfo(host, device);
    let lines = info.stdout.lines().filter(|line| line.trim_start().starts_with("GID["));
    let gids = lines.filter_map(|line| line.split_once("]:")?.1.trim().strip_suffix(", RoCE v2"));
    assert_eq!(gids.collect::<Vec<_>>(), wanted, "{info}");
}

/// uhca0 on the VLAN v0.7, and uhca1 on its lower link v0, whose peer is v1.
fn with_vlan() -> (Sandbox, Watch, Watch) {
    let sandbox = crate::sandbox(&["veth", "8021q"], &PROGRAMS);
    ip(
        &sandbox,
        &[
            "link add v0 type veth peer name v1",
            "link add v0.7 link v0 type vlan id 7",
            // An automatic link-local address would change the GID table in its own time.
            "link set v0 addrgenmode none",
            "link set v0.7 addrgenmode none",
            "address add 192.0.2.1/24 dev v0",
            "address add 198.51.100.1/24 dev v0.7",
            "link set v1 up",
            "link set v0 up",
            "link set v0.7 up",
        ],
    );
    wait_for_link(&sandbox, "v0.7", "LOWER_UP");
    let vlan = Watch::start(&sandbox, "v0.7", "uhca0");
    let lower = Watch::start(&sandbox, "v0", "uhca1");
    (sandbox, vlan, lower)
}

/// VLANs and bonds learn of the links below them a little later.
#[track_caller]
fn wait_for_link(host: &Host, netdev: &str, text: &str) {
    wait_until(&format!("{text:?} on {netdev}"), || {
        host.ip(&format!("-details link show {netdev}")).stdout.contains(text)
    });
}

#[test]
fn a_vlan_follows_its_lower_link_and_its_own_admin_state() {
    let (sandbox, mut vlan, mut lower) = with_vlan();
    for end in ["v1", "v0"] {
        for (state, event) in [("down", Watch::ERR), ("up", Watch::ACTIVE)] {
            sandbox.ip(&format!("link set {end} {state}"));
            vlan.expect(event);
            lower.expect(event);
        }
    }
    sandbox.ip("link set v0.7 down");
    vlan.expect(Watch::ERR);
    assert_down(&sandbox, "DISABLED (3)");
    sandbox.ip("link set v0.7 up");
    vlan.expect(Watch::ACTIVE);
    vlan.expect_no_more(&sandbox, "uhca0");
    lower.expect_no_more(&sandbox, "uhca1");
}

#[test]
fn a_vlan_has_its_own_gids() {
    let (sandbox, mut vlan, mut lower) = with_vlan();
    sandbox.add_address("v0.7", "2001:db8:7::1/64");
    vlan.expect(Watch::GID_CHANGE);
    sandbox.add_address("v0", "2001:db8::1/64");
    lower.expect(Watch::GID_CHANGE);
    assert_gids(&sandbox, "uhca0", &["::ffff:198.51.100.1", "2001:db8:7::1"]);
    assert_gids(&sandbox, "uhca1", &["::ffff:192.0.2.1", "2001:db8::1"]);
    vlan.expect_no_more(&sandbox, "uhca0");
    lower.expect_no_more(&sandbox, "uhca1");
}

/// uhca0 on the active-backup bond lag0. Its members are a0, which is active, and b0; their peers
/// are a1 and b1.
fn with_bond() -> (Sandbox, Watch) {
    let sandbox = crate::sandbox(&["veth", "bonding"], &PROGRAMS);
    ip(
        &sandbox,
        &[
            "link add lag0 type bond mode active-backup miimon 20",
            "link set lag0 addrgenmode none",
            "address add 192.0.2.1/24 dev lag0",
            "link add a0 type veth peer name a1",
            "link add b0 type veth peer name b1",
            "link set a1 up",
            "link set b1 up",
            "link set a0 master lag0",
            "link set b0 master lag0",
            "link set lag0 up",
        ],
    );
    wait_for_link(&sandbox, "b0", "mii_status UP");
    wait_for_link(&sandbox, "lag0", "active_slave a0");
    let watch = Watch::start(&sandbox, "lag0", "uhca0");
    (sandbox, watch)
}

#[test]
fn a_bond_gives_no_port_event_on_failover() {
    let (sandbox, mut watch) = with_bond();
    sandbox.ip("link set a1 down");
    wait_for_link(&sandbox, "lag0", "active_slave b0");
    sandbox.ip("link set a1 up");
    wait_for_link(&sandbox, "a0", "mii_status UP");
    sandbox.ip("link del b0");
    wait_for_link(&sandbox, "lag0", "active_slave a0");
    // Netlink keeps its order, so by this event the daemon has seen all of the above.
    sandbox.add_address("lag0", "198.51.100.1/24");
    watch.expect(Watch::GID_CHANGE);
    watch.expect_no_more(&sandbox, "uhca0");
}

#[test]
fn a_bond_gives_one_event_when_its_last_member_goes_and_one_when_it_returns() {
    let (sandbox, mut watch) = with_bond();
    sandbox.ip("link set a1 down");
    wait_for_link(&sandbox, "lag0", "active_slave b0");
    sandbox.ip("link set b1 down");
    watch.expect(Watch::ERR);
    assert_down(&sandbox, "POLLING (2)");
    sandbox.ip("link set b1 up");
    watch.expect(Watch::ACTIVE);
    sandbox.ip("link set a1 up");
    wait_for_link(&sandbox, "a0", "mii_status UP");
    watch.expect_no_more(&sandbox, "uhca0");
}

#[test]
fn a_bond_follows_its_admin_state() {
    let (sandbox, mut watch) = with_bond();
    sandbox.ip("link set lag0 down");
    watch.expect(Watch::ERR);
    assert_down(&sandbox, "DISABLED (3)");
    sandbox.ip("link set lag0 up");
    watch.expect(Watch::ACTIVE);
    watch.expect_no_more(&sandbox, "uhca0");
}

#[test]
fn a_tap_reports_every_loss_of_carrier() {
    let sandbox = crate::sandbox(&["tun"], &PROGRAMS);
    let mut tap = sandbox.tap("t0");
    let mut watch = Watch::start(&sandbox, "t0", "uhca0");
    for _ in 0..3 {
        tap.set_carrier(false);
        watch.expect(Watch::ERR);
        tap.set_carrier(true);
        watch.expect(Watch::ACTIVE);
    }
    // So soon after other changes the kernel holds a loss back, and then says only "up".
    tap.set_carrier(false);
    tap.set_carrier(true);
    watch.expect(Watch::ERR);
    watch.expect(Watch::ACTIVE);
    watch.expect_no_more(&sandbox, "uhca0");
}
