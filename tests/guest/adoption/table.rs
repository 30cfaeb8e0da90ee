//! The rows of the Soft-RoCE table in docs/reference/events.md, with adoption.
//!
//! With `--nocapture`, each row also prints what a program without uhca got at the same time.
//! On a tap that is more than usual, since the daemon's polling hurries the kernel's events too.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use uhca_tests::{Process, Signal, wait_until};

use super::rig::{ACTIVE, ERR, Events, FATAL, GID_CHANGE, MARK, NETDEV, Rig, read};
use crate::rig::RXE_PORT;

const FLAPS: usize = 200;

/// Programs that have the adopted rxe0 open. They end ahead of the rig, which deletes the device.
struct Table {
    adopted: Events,
    kernel: Events,
    query: Process,
    _daemon: Process,
    rig: Rig,
}

impl Table {
    fn new(rig: Rig) -> Self {
        let _daemon = rig.adopt();
        let mut query = rig.run([&rig.program("soft_roce_events"), "query"]).spawn();
        let (adopted, kernel) = (rig.watch(), rig.watch_kernel());
        query.wait_for("ready");
        Self { adopted, kernel, query, _daemon, rig }
    }

    #[track_caller]
    fn assert_state(&mut self, state: &str) {
        self.query.send_line("");
        assert_eq!(self.query.next_line(), state);
    }

    /// Runs `ip` commands, which must give these events.
    #[track_caller]
    fn change(&mut self, lines: &str, events: &[&str]) {
        self.rig.ip(lines);
        self.adopted.expect(events);
    }

    /// Checks the port's state, and that the row gave no further event.
    #[track_caller]
    fn end_row(&mut self, row: &str, state: &str) {
        self.assert_state(state);
        let kernel_state = read(&format!("{RXE_PORT}/state"));
        self.rig.expect_no_more(&mut self.adopted);
        let events = self.kernel.until_gid_change();
        let count = |name| events.iter().filter(|event| *event == name).count();
        let repeats = events.windows(2).filter(|pair| pair[0] == pair[1]).count();
        let last = &events[events.len().saturating_sub(4)..];
        println!(
            "{row}, without adoption: {} {ERR}, {} {ACTIVE}, {repeats} repeats, ending {last:?}; \
             state {kernel_state}",
            count(ERR),
            count(ACTIVE)
        );
    }

    #[track_caller]
    fn ping_pong(&self) {
        self.rig.ping_pong(|argv| self.rig.run(argv));
    }
}

#[test]
fn admin_state_and_carrier() {
    let mut table = Table::new(Rig::on_veth());
    table.rig.ip("link set near0 down");
    // Without waiting for the event.
    table.assert_state("down");
    table.adopted.expect(&[ERR]);
    table.change("link set near0 up", &[ACTIVE]);
    table.end_row("admin down, up", "active");

    table.rig.ip("link set far0 down");
    table.assert_state("down");
    table.adopted.expect(&[ERR]);
    table.change("link set near0 down", &[]);
    table.end_row("carrier loss, then admin down", "down");

    table.change("link set near0 up", &[]);
    assert_eq!(table.rig.state("rxe0"), "PORT_DOWN");
    table.end_row("admin up without carrier", "down");

    table.change("link set far0 up", &[ACTIVE]);
    table.end_row("carrier returns", "active");
    table.ping_pong();
}

#[test]
fn flaps_and_bursts() {
    let mut table = Table::new(Rig::on_veth());
    for (kind, end) in [("admin", NETDEV), ("carrier", "far0")] {
        let flap = format!("link set {end} down\nlink set {end} up\n");
        table.change(&flap.repeat(FLAPS), &[ERR, ACTIVE].repeat(FLAPS));
        table.end_row(&format!("{FLAPS} {kind} flaps"), "active");

        let burst = format!("{}link set {end} down", flap.repeat(10));
        table.change(&burst, &[[ERR, ACTIVE].repeat(10), vec![ERR]].concat());
        table.end_row(&format!("a burst of {kind} flaps that ends down"), "down");
        table.change(&format!("link set {end} up"), &[ACTIVE]);
        table.end_row(&format!("{kind} up"), "active");
    }
    table.ping_pong();
}

#[test]
fn a_bond() {
    let rig = Rig::empty(&["bonding"]);
    rig.add_veth("a0", "a1");
    rig.add_veth("b0", "b1");
    rig.ip("link add near0 type bond mode active-backup miimon 20\n\
            link set a0 master near0\n\
            link set b0 master near0");
    rig.add_rxe();
    wait_until("the backup", || read("/sys/class/net/b0/bonding_slave/mii_status") == "up");
    let mut table = Table::new(rig);

    table.rig.ip("link set b1 down");
    wait_until("the loss", || read("/sys/class/net/b0/bonding_slave/mii_status") == "down");
    table.end_row("a bond loses one member", "active");
    // The kernel rebuilds the GIDs, with any number of events, when the active member changes.
    for (change, event, state) in [
        ("a1 down", ERR, "down"),
        ("a1 up", ACTIVE, "active"),
        ("near0 down", ERR, "down"),
        ("near0 up", ACTIVE, "active"),
    ] {
        table.rig.ip(&format!("link set {change}"));
        assert_eq!(table.adopted.next_but_gids(), event);
        table.assert_state(state);
    }
    table.ping_pong();
    table.rig.tell("inject event rxe0/1 sm-change");
    assert_eq!(table.adopted.next_but_gids(), MARK);

    table.kernel.0.signal(Signal::SIGTERM);
    let output = table.kernel.0.finish().stdout;
    let events: Vec<_> = output.split_whitespace().filter(|word| word.contains("PORT_")).collect();
    println!("a bond loses every member, then goes admin down, without adoption: {events:?}");
}

#[test]
fn carrier_loss_on_a_tap() {
    let rig = Rig::empty(&["tun"]);
    // The ordinary user may attach to a tap that is made for it.
    rig.ip("tuntap add near0 mode tap user 65534");
    fs::set_permissions("/dev/net/tun", Permissions::from_mode(0o666)).expect("chmod");
    let mut tap = rig.command([&rig.program("tap"), NETDEV]).spawn();
    tap.wait_for("ready");
    let mut set_carrier = |carrier| {
        tap.send_line(carrier);
        tap.wait_for("done");
    };
    rig.add_rxe();
    let mut table = Table::new(rig);

    // Soon after another change, the kernel holds a loss back for up to a second.
    for _ in 0..3 {
        set_carrier("off");
        table.adopted.expect(&[ERR]);
        set_carrier("on");
        table.adopted.expect(&[ACTIVE]);
        set_carrier("off");
        table.adopted.expect(&[ERR]);
        table.assert_state("down");
        set_carrier("on");
        table.adopted.expect(&[ACTIVE]);
    }
    table.end_row("6 losses of carrier on a tap", "active");
    set_carrier("off");
    set_carrier("on");
    table.adopted.expect(&[ERR, ACTIVE]);
    table.end_row("a short flap on a tap", "active");
    table.ping_pong();
}

#[test]
fn addresses_mtu_and_dormancy() {
    let mut table = Table::new(Rig::on_veth());
    for verb in ["add", "delete"] {
        table.change(&format!("address {verb} 198.51.100.1/24 dev near0"), &[GID_CHANGE]);
        table.kernel.expect(&[GID_CHANGE]);
    }
    table.end_row("an address added and removed", "active");

    let mtu =
        |rig: &Rig| rig.run(["ibv_devinfo", "-d", "rxe0"]).succeed().field("active_mtu").to_owned();
    assert_eq!(mtu(&table.rig), "1024 (3)");
    table.change("link set near0 mtu 9000", &[]);
    assert_eq!(mtu(&table.rig), "4096 (5)");
    table.end_row("MTU 1500 to 9000", "active");

    table.change("link set near0 state dormant", &[]);
    table.end_row("dormant", "active");
    table.ping_pong();
}

#[test]
fn the_netdev_is_deleted_while_the_device_is_open() {
    let table = Table::new(Rig::on_veth());
    let Table { rig, _daemon, query, kernel, mut adopted } = table;
    let mut deletion = Command::new("ip").args(["link", "delete", NETDEV]).spawn().expect("ip");
    assert_eq!(adopted.next_but_gids(), ERR);
    // On Linux 6.1, Soft-RoCE cannot take a device from its users, and waits for them instead.
    let mut survivor = (!read("/proc/sys/kernel/osrelease").starts_with("6.")).then_some(adopted);
    if let Some(events) = &mut survivor {
        assert_eq!(events.next_but_gids(), FATAL);
    }
    drop((query, kernel));
    assert!(deletion.wait().expect("waitpid").success());

    rig.add_veth(NETDEV, "far0");
    rig.add_rxe();
    wait_until("the new device's adoption", || rig.tell("link show").contains(" adopted"));
    // Nothing is left that could tell the old context of the new device's port.
    if let Some(events) = survivor {
        wait_until("the end of the plugin's thread", || events.threads() == 1);
    }
    rig.ping_pong(|argv| rig.run(argv));
}
