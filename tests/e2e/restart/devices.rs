//! Devices, contexts and QP numbers.

use nix::sys::signal::Signal;
use uhca_tests::{Connection, Sandbox, Watch, wait_until};

const ENDINGS: [Signal; 2] = [Signal::SIGKILL, Signal::SIGTERM];

fn uhca(sandbox: &Sandbox, line: &str) -> String {
    sandbox.uhca(line.split(' ')).succeed().stdout
}

/// Waits until the program is back, and checks that it has had no other event before this one.
#[track_caller]
fn expect_nothing_more(sandbox: &Sandbox, watch: &mut Watch) {
    wait_until("the context to return", || {
        uhca(sandbox, "link show --json").contains("\"contexts\": 1")
    });
    uhca(sandbox, "inject event dev/1 SM_CHANGE");
    watch.expect("IBV_EVENT_SM_CHANGE (13), port 1");
}

#[test]
fn a_consumer_gets_the_events_that_it_has_missed_and_no_other() {
    let sandbox = Sandbox::isolated(&["ibv_asyncwatch"]);
    sandbox.veth("v0", "v1");
    let mut daemon = sandbox.start_daemon();
    uhca(&sandbox, "link add dev netdev v0");
    let mut watch = Watch::start(&sandbox, "v0", "dev");
    let [down, up] = ["link set v1 down", "link set v1 up"];
    let meanwhile: [(&[&str], &[&str]); 7] = [
        (&[], &[]),
        (&[down, up], &[Watch::ERR, Watch::ACTIVE]),
        (&[down, up, down], &[Watch::ERR, Watch::ACTIVE, Watch::ERR]),
        (&[], &[]),
        (&[up, down], &[Watch::ACTIVE, Watch::ERR]),
        (&[up], &[Watch::ACTIVE]),
        (&["address add 192.0.2.1/24 dev v0"], &[Watch::GID_CHANGE]),
    ];
    for ((changes, events), signal) in meanwhile.into_iter().zip(ENDINGS.into_iter().cycle()) {
        daemon.signal(signal);
        daemon.finish();
        changes.iter().for_each(|change| drop(sandbox.ip(change)));
        daemon = sandbox.start_daemon();
        events.iter().for_each(|event| watch.expect(event));
        expect_nothing_more(&sandbox, &mut watch);
    }
    sandbox.ip("link set v1 down");
    watch.expect(Watch::ERR);
}

#[test]
fn settings_guids_and_gid_indexes_are_taken_back_until_the_daemon_is_stopped() {
    let sandbox = Sandbox::isolated(&[]);
    sandbox.veth("v0", "v1");
    let mut daemon = sandbox.start_daemon();
    ["192.0.2.1/32", "192.0.2.2/32"].iter().for_each(|address| sandbox.add_address("v0", address));
    uhca(&sandbox, "link add dev netdev v0 netdev v1");
    sandbox.ip("address del 192.0.2.1/32 dev v0");
    sandbox.ip("link set v0 address 02:00:00:00:00:07");
    uhca(&sandbox, "link set dev/2 down");
    uhca(&sandbox, "inject packets dev/1 --loss 1% --seed 5");
    let before = uhca(&sandbox, "link show --json");
    for signal in ENDINGS {
        daemon.signal(signal);
        daemon.finish();
        daemon = sandbox.start_daemon();
        assert_eq!(uhca(&sandbox, "link show --json"), before);
    }
    uhca(&sandbox, "stop");
    daemon.succeed();
    let _fresh = sandbox.start_daemon();
    assert_eq!(uhca(&sandbox, "link show"), "");
}

#[test]
fn a_device_that_the_new_configuration_lacks_is_removed() {
    let sandbox = Sandbox::new(&["ibv_asyncwatch"]);
    let start = |text: &str| {
        let file = sandbox.write("uhca.toml", text);
        sandbox.start_daemon_by(sandbox.command(["uhca-eventd", "--config"]).arg(file))
    };
    let with_device = "version = 1\n[[device]]\nname = \"dev\"\nnetdevs = [\"lo\"]\n";
    let mut daemon = start(with_device);
    let mut watch = Watch::start(&sandbox, "lo", "dev");
    daemon.signal(Signal::SIGTERM);
    daemon.succeed();
    let mut daemon = start(with_device);
    expect_nothing_more(&sandbox, &mut watch);
    daemon.signal(Signal::SIGTERM);
    daemon.succeed();
    let _daemon = start("version = 1\n");
    watch.expect_removal();
}

#[test]
fn traffic_goes_on_and_keeps_its_qp_numbers() {
    let sandbox = Sandbox::new(&[]);
    let mut daemon = sandbox.start_daemon();
    let mut connection = Connection::on_loopback(&sandbox);
    let numbers = || {
        let listing = uhca(&sandbox, "resource show qp");
        let after = |line: &str| line.split(" lqpn ").nth(1)?.split(' ').next().map(str::to_owned);
        listing.lines().filter_map(after).collect::<std::collections::BTreeSet<_>>()
    };
    let before = numbers();
    assert_eq!(before.len(), 2);
    connection.exchange(1, 64);
    for signal in ENDINGS {
        connection.ends[1].send_line("recv 300 40000");
        connection.ends[0].send_line("send 300 40000");
        daemon.signal(signal);
        daemon.finish();
        connection.ends.iter_mut().for_each(|end| assert_eq!(end.next_line(), "status success"));
        daemon = sandbox.start_daemon();
        connection.exchange(10, 100_000);
        wait_until("both processes to return", || numbers() == before);
    }
    // The pages are the new daemon's.
    uhca(&sandbox, "link set uhca0/1 down");
    connection.expect_sends_to_fail();
    connection.close();
}
