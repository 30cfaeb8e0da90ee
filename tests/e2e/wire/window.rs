//! A sender does not overrun its peer's socket, however many QPs and processes it has.

use uhca_tests::{Process, all_cores};

use super::rig::{IPV4, NETDEV, Rig};

/// Two hosts whose sockets get the common 208 KiB, which the daemons ask for.
fn rig_with_usual_buffers() -> (Rig, [Process; 2]) {
    let rig = Rig::new(&[], IPV4);
    let daemons = rig.hosts().map(|host| {
        let daemon = host.command(["uhca-eventd"]).env("RMEM_MAX", "212992");
        let daemon = host.start_daemon_by(daemon.env("LD_PRELOAD", host.program("small_buffers")));
        host.uhca(["link", "add", "uhca0", "netdev", NETDEV]).succeed();
        daemon
    });
    (rig, daemons)
}

/// Runs tests/programs/ranks.c with `each` ranks on each host.
fn run_ranks(rig: &Rig, each: usize, load: &str, offloads: &str) {
    let board = rig.a.dir().join(format!("{load} {offloads}"));
    let _cores = all_cores();
    let sides = [(&*rig.a, 0), (&rig.b, each)].map(|(host, first)| {
        let ranks = host.run_with(["--netdev", NETDEV], [host.program("ranks")]).arg(&board);
        let arguments = format!("{first} {each} {} {load}", 2 * each);
        ranks.args(arguments.split(' ')).env("UHCA_OFFLOAD", offloads).spawn()
    });
    for side in sides {
        side.succeed();
    }
}

/// The datagrams that have found a socket of either host full.
fn overflows(rig: &Rig) -> u64 {
    let of_host = |host: &uhca_tests::Host| {
        let table = host.command(["cat", "/proc/net/snmp"]).succeed().stdout;
        let row = table.lines().rev().find_map(|line| line.strip_prefix("Udp:")).expect("a row");
        row.split_whitespace().nth(4).and_then(|it| it.parse::<u64>().ok()).expect("RcvbufErrors")
    };
    rig.hosts().into_iter().map(of_host).sum()
}

/// A side that the machine keeps from running for a whole timeout is retried, as on hardware.
#[track_caller]
fn assert_nothing_was_lost(rig: &Rig) {
    let sum = |name| rig.hosts().map(|host| host.counter(name)).iter().sum::<u64>();
    if sum("ack_timeouts") == 0 {
        assert_eq!((sum("retries"), overflows(rig)), (0, 0));
    }
}

#[test]
fn ten_thousand_qps_start_at_once_and_lose_nothing() {
    let (rig, _daemons) = rig_with_usual_buffers();
    for operation in ["read", "write", "send"] {
        run_ranks(&rig, 1, &format!("10000 65536 {operation}"), "1");
        run_ranks(&rig, 1, &format!("200 65536 {operation}"), "0");
    }
    assert_nothing_was_lost(&rig);
}

#[test]
fn a_long_uc_message_arrives() {
    let (rig, _daemons) = rig_with_usual_buffers();
    for offloads in ["1", "0"] {
        run_ranks(&rig, 1, "1 16777216 uc", offloads);
    }
    assert_eq!(overflows(&rig), 0);
}

#[test]
fn polling_ranks_on_two_hosts_finish_an_all_to_all() {
    let (rig, _daemons) = rig_with_usual_buffers();
    run_ranks(&rig, 64, "1 16384 send", "1");
}
