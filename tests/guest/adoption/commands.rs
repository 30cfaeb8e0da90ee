//! The `uhca` command on the kernel's devices.

use super::rig::{ACTIVE, ERR, GID_CHANGE, NETDEV, Rig, rdma, read};
use crate::rig::RXE_PORT;

#[test]
fn holds_and_injected_events_reach_programs_but_not_the_device() {
    let (rig, _daemon) = Rig::adopted();
    let (mut events, mut kernel) = (rig.watch(), rig.watch_kernel());
    rig.tell("link set rxe0/1 down");
    events.expect(&[ERR]);
    assert_eq!(rig.state("rxe0"), "PORT_DOWN");
    assert_eq!(read(&format!("{RXE_PORT}/state")), "4: ACTIVE");
    rig.ping_pong(|argv| rig.run(argv));
    rig.tell("link set rxe0/1 up");
    events.expect(&[ACTIVE]);

    rig.tell("inject flap rxe0/1 --count 3 --down 1ms --up 1ms");
    events.expect(&[ERR, ACTIVE].repeat(3));
    rig.tell("inject event rxe0/1 port-active --spurious");
    rig.tell("inject event rxe0/1 gid-change");
    events.expect(&[ACTIVE, GID_CHANGE]);
    assert_eq!(rig.state("rxe0"), "PORT_ACTIVE");
    rig.expect_no_more(&mut events);
    assert_eq!(kernel.until_gid_change(), [""; 0]);

    let packets = rig.uhca("inject packets rxe0/1 --loss 1%".split(' ')).output();
    assert!(!packets.status.success(), "{packets}");
    packets.assert_contains("rxe0");
}

#[test]
fn show_lists_kernel_devices_beside_uhcas() {
    let rig = Rig::on_veth();
    let line = |state: &str, kind: &str| {
        let listing = rig.tell("link show");
        let line = listing.lines().find(|line| line.starts_with("link rxe0/1 "));
        let line = line.unwrap_or_else(|| panic!("no rxe0 in {listing:?}"));
        assert!(line.contains(&format!(" state {state} ")), "{line}");
        assert!(line.contains(&format!(" netdev {NETDEV}")) && line.ends_with(kind), "{line}");
    };
    let adopted = || {
        let devices = rig.uhca(["link", "show", "rxe0", "--json"]).succeed().json();
        assert_eq!(devices[0]["kind"], "kernel");
        devices[0]["adopted"].as_bool().expect("a boolean")
    };
    line("ACTIVE", " kernel");
    rig.tell("link add uhca0 netdev lo");
    assert!(!adopted());
    rig.tell("link adopt rxe0");
    line("ACTIVE", " adopted");
    assert!(adopted());
    rig.ip("link set far0 down");
    line("DOWN", " adopted");
    rig.tell("link release rxe0");
    line("DOWN", " kernel");

    rdma("link delete rxe0");
    let listing = rig.tell("link show");
    assert!(listing.contains("uhca0/1") && !listing.contains("rxe0"), "{listing}");
    let absent = rig.uhca(["link", "adopt", "rxe0"]).output();
    assert!(!absent.status.success(), "{absent}");
    absent.assert_contains("rxe0");
}

#[test]
fn monitor_follows_arrival_and_removal() {
    let (rig, _daemon) = Rig::adopted();
    let mut monitor = rig.uhca(["monitor"]).spawn();
    let mut expect = |wanted: &str| {
        // The line on standard error has no fixed place among the others.
        let line = monitor.wait_for(" cause ");
        assert_eq!(line.split_once(' ').expect("a time").1, wanted);
    };
    expect("rxe0 DEVICE_ADDED cause present");
    rig.ip("link set far0 down");
    expect("rxe0/1 PORT_ERR cause carrier");
    rig.ip("link set far0 up");
    expect("rxe0/1 PORT_ACTIVE cause carrier");
    rig.add_veth("a0", "a1");
    rdma("link add rxe1 type rxe netdev a0");
    expect("rxe1 DEVICE_ADDED cause added");
    rdma("link delete rxe1");
    expect("rxe1 DEVICE_REMOVED cause removed");
    rdma("link delete rxe0");
    monitor.wait_for(" rxe0 DEVICE_REMOVED cause removed");
}

#[test]
fn the_rdma_tool_shows_the_kernels_device_as_before_and_uhcas_beside_it() {
    let rig = Rig::on_veth();
    let listing = |line: &str| {
        let argv = || ["rdma", "-j", "-d"].into_iter().chain(line.split(' '));
        let kernels = rig.command(argv()).succeed().json();
        let both = rig.run(argv()).succeed().json();
        assert_eq!((&both[0], &both[1]["ifname"]), (&kernels[0], &"uhca0".into()), "{line}");
    };
    ["dev", "link", "resource", "statistic"].into_iter().for_each(listing);

    rig.run(["rdma", "link", "add", "twin", "type", "rxe", "netdev", NETDEV]).succeed();
    for index in 0..2 {
        let gid = rig.run(["cat", &format!("/sys/class/infiniband/twin/ports/1/gids/{index}")]);
        assert_eq!(gid.succeed().stdout.trim(), read(&format!("{RXE_PORT}/gids/{index}")));
    }
    rig.run(["rdma", "link", "delete", "twin"]).succeed();
}
