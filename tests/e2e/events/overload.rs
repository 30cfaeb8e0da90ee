//! A daemon or a consumer that falls behind, and a daemon with nothing to do.

use std::fs;
use std::time::Duration;

use uhca_tests::{Host, Process, Signal, Watch, wait_until};

use super::rig::{self, ACTIVE, ERR, FATAL, GID_CHANGE};

/// How many messages the kernel has dropped for the netlink sockets of a host.
fn netlink_drops(host: &Host) -> u64 {
    let table = host.command(["cat", "/proc/net/netlink"]).succeed().stdout;
    let drops = |line: &str| line.split_whitespace().nth(8).unwrap().parse::<u64>().unwrap();
    table.lines().skip(1).map(drops).sum()
}

#[test]
fn after_a_netlink_overrun_the_events_lead_to_the_truth() {
    let sandbox = rig::sandbox();
    for name in ["w", "x", "y", "noise"] {
        sandbox.veth(&format!("{name}0"), &format!("{name}1"));
    }
    sandbox.ip("link set x1 down");
    let mut events = rig::watch_new_device(&sandbox, &["v0", "w0", "x0", "y0"]);

    sandbox.signal_daemon(Signal::SIGSTOP);
    let noise = "link set noise0 mtu 1400\nlink set noise0 mtu 1500\n".repeat(1000);
    wait_until("an overrun", || {
        rig::ip_batch(&sandbox, &noise);
        netlink_drops(&sandbox) > 0
    });
    sandbox.ip("link set v1 down");
    sandbox.ip("link delete w0");
    sandbox.ip("link set x1 up");
    sandbox.add_address("y0", "192.0.2.1/24");
    sandbox.signal_daemon(Signal::SIGCONT);

    let mut found = [(); 4].map(|()| events.read());
    found.sort_by_key(|(_, port)| *port);
    let wanted = [(ERR, 1), (ERR, 2), (ACTIVE, 3), (GID_CHANGE, 4)];
    assert_eq!(found, wanted.map(|(name, port)| (name.to_owned(), port)));
    sandbox.ip("link set v1 up");
    events.expect_on_port(ACTIVE, 1);
    events.expect_no_more(&sandbox, "uhca0");
}

/// Reads events of port 1 that alternate from PORT_ERR on, up to `end`, and counts them.
#[track_caller]
fn count_alternating_until(watch: &mut Watch, end: &str) -> usize {
    let mut count = 0;
    loop {
        let (name, port) = watch.read();
        if name == end {
            return count;
        }
        assert_eq!((&*name, port), ([ERR, ACTIVE][count % 2], 1), "after {count} events");
        count += 1;
    }
}

#[test]
fn a_consumer_that_never_reads_loses_only_whole_pairs_and_slows_nobody() {
    const BURSTS: usize = 130;
    const FLAPS: usize = 100;
    const EVENTS: usize = 2 * BURSTS * FLAPS + 1;
    let sandbox = rig::sandbox();
    let mut tap = sandbox.tap("t0");
    let mut reader = rig::watch_new_device(&sandbox, &["t0"]);
    let mut stalled = Watch::open(&sandbox, "uhca0");
    stalled.0.signal(Signal::SIGSTOP);
    for _ in 0..BURSTS {
        for _ in 0..FLAPS {
            tap.set_carrier(false);
            tap.set_carrier(true);
        }
        reader.expect_flaps(FLAPS);
    }
    tap.set_carrier(false);
    reader.expect_on_port(ERR, 1);
    let dropped = rig::show(&sandbox)["dropped_events"].as_u64().expect("a count") as usize;
    reader.expect_no_more(&sandbox, "uhca0");

    stalled.0.signal(Signal::SIGCONT);
    let kept = count_alternating_until(&mut stalled, FATAL);
    assert!((10_000..25_000).contains(&kept), "{kept} events were kept");
    assert_eq!(kept % 2, 1, "the last event must be PORT_ERR");
    assert_eq!(kept + dropped, EVENTS);
}

/// How often the threads of a process have been given a CPU.
fn context_switches(process: &Process) -> u64 {
    let threads = fs::read_dir(format!("/proc/{}/task", process.pid())).unwrap();
    let statuses: String = threads
        .filter_map(|thread| fs::read_to_string(thread.ok()?.path().join("status")).ok())
        .collect();
    let counts = statuses.lines().filter_map(|line| line.split_once("ctxt_switches:"));
    counts.map(|(_, count)| count.trim().parse::<u64>().unwrap()).sum()
}

#[test]
fn the_daemon_wakes_only_while_a_context_is_open() {
    let sandbox = rig::sandbox();
    let daemon = sandbox.start_daemon();
    let events = rig::watch_new_device(&sandbox, &["v0"]);
    let start = context_switches(&daemon);
    wait_until("the daemon to poll", || context_switches(&daemon) > start + 10);
    drop(events);
    // Nothing announces an absence, so this watches for longer than a once-a-second timer takes.
    wait_until("a daemon that sleeps", || {
        let before = context_switches(&daemon);
        std::thread::sleep(Duration::from_millis(1200));
        context_switches(&daemon) == before
    });
}
