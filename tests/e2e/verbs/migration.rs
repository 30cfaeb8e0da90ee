//! Automatic path migration, under a checked transfer in both directions.

use uhca_tests::{Cmd, Connection, Fabric, Process, Sandbox, Signal, wait_until};

const TWO_PORTS: &str = r#"
Switch 8 "left"
[1] "node0001"[1]
[2] "node0002"[1]
[3] "right"[3]

Switch 8 "right"
[1] "node0001"[2]
[2] "node0002"[2]
[3] "left"[3]

Hca 2 "node0001"
[1] "left"[1]
[2] "right"[1]

Hca 2 "node0002"
[1] "left"[2]
[2] "right"[2]
"#;

struct Transfer([Process; 2]);

impl Transfer {
    fn start(ends: [Cmd; 2]) -> Self {
        let mut transfer = Self(Connection::join(ends));
        transfer.0.iter_mut().for_each(|end| end.send_line("start"));
        transfer.expect("migrated", 0);
        transfer
    }

    /// Waits until both ends are in that state on that rail, and have received more there.
    #[track_caller]
    fn expect(&mut self, state: &str, rail: usize) {
        let prefix = format!("status {state} {rail} ");
        for end in &mut self.0 {
            let mut first = None;
            wait_until(&prefix, || {
                end.send_line("status");
                let line = end.wait_for("status");
                let count = line.strip_prefix(&prefix).map(|it| it.parse::<u32>().unwrap());
                count.is_some_and(|count| count > *first.get_or_insert(count) + 40)
            });
        }
    }

    /// Arms both ends on `rail`, and expects `cause` to take them to the other.
    #[track_caller]
    fn migrate_from(&mut self, rail: usize, cause: impl FnOnce(&mut Process)) {
        self.0.iter_mut().for_each(|end| end.send_line("rearm"));
        self.expect("armed", rail);
        cause(&mut self.0[0]);
        self.expect("migrated", 1 - rail);
    }

    #[track_caller]
    fn finish(mut self, migrations: usize) {
        self.0.iter_mut().for_each(|end| end.signal(Signal::SIGKILL));
        for output in self.0.map(Process::finish) {
            let events: Vec<_> =
                output.stdout.lines().filter(|it| it.starts_with("path")).collect();
            assert_eq!(events, vec!["path migrated"; migrations], "{output}");
            assert_eq!(output.stderr, "");
        }
    }
}

#[test]
fn a_transfer_outlasts_two_pulled_cables_and_a_restart_of_the_daemon() {
    let fabric = Fabric::load(Sandbox::new(&[]), TWO_PORTS);
    let _manager = fabric.manage("");
    let line = format!("{} -", fabric.sandbox.program("migration"));
    let mut transfer = Transfer::start(["node0001", "node0002"].map(|it| fabric.on(it, &line)));
    transfer.migrate_from(0, |_| fabric.cable("node0002/1", "down"));
    fabric.cable("node0002/1", "up");
    fabric.wait_active();
    fabric.sandbox.signal_daemon(Signal::SIGKILL);
    let _daemon = fabric.sandbox.start_daemon();
    transfer.migrate_from(1, |_| fabric.cable("node0001/2", "down"));
    transfer.finish(2);
}

#[test]
fn a_port_migrates_to_its_other_lid_on_command_under_strict() {
    let fabric = Fabric::new("one-switch", &[]);
    let _manager = fabric.manage("lmc 1");
    let program = fabric.sandbox.program("migration");
    let end = |node| fabric.sandbox.run_with(["--strict", "--node", node], [&program, "-", "lmc"]);
    let mut transfer = Transfer::start(["node0001", "node0002"].map(end));
    for rail in [0, 1] {
        transfer.migrate_from(rail, |end| end.send_line("migrate"));
    }
    transfer.finish(2);
}

#[test]
fn an_ethernet_device_migrates_between_its_ports_on_shared_memory() {
    let sandbox = Sandbox::isolated(&[]);
    for (number, netdev) in ["a1", "a2", "b1", "b2"].into_iter().enumerate() {
        sandbox.veth(netdev, &format!("{netdev}-far"));
        sandbox.add_address(netdev, &format!("192.0.2.{}/24", number + 1));
    }
    let ends = ["a", "b"].map(|name| {
        let add = format!("link add {name} netdev {name}1 netdev {name}2");
        sandbox.uhca(add.split(' ')).succeed();
        sandbox.run([&sandbox.program("migration"), name])
    });
    let mut transfer = Transfer::start(ends);
    transfer.migrate_from(0, |_| drop(sandbox.ip("link set a1-far down")));
    sandbox.ip("link set a1-far up");
    sandbox.uhca("wait port a/1 active".split(' ')).succeed();
    transfer.migrate_from(1, |_| drop(sandbox.ip("link set b2-far down")));
    transfer.finish(2);
}

#[test]
fn two_hosts_migrate_between_their_cables_on_the_wire() {
    let sandbox = Sandbox::isolated(&[]);
    let other = sandbox.add_host();
    let hosts = [&*sandbox, &other];
    for (netdev, network) in [("v0", "192.0.2"), ("v1", "198.51.100")] {
        sandbox.veth_to(netdev, &other, netdev);
        for (number, host) in (1..).zip(hosts) {
            host.add_address(netdev, &format!("{network}.{number}/24"));
        }
    }
    let mut transfer = Transfer::start(hosts.map(|host| {
        host.uhca("link add two netdev v0 netdev v1".split(' ')).succeed();
        host.run([&host.program("migration"), "two"])
    }));
    transfer.migrate_from(0, |_| drop(other.ip("link set v0 down")));
    other.ip("link set v0 up");
    for host in hosts {
        host.uhca("wait port two/1 active".split(' ')).succeed();
    }
    transfer.migrate_from(1, |_| drop(sandbox.ip("link set v1 down")));
    transfer.finish(2);
}
