//! uhca against the kernel's Soft-RoCE, each as client and as server, over IPv4 and IPv6.

use crate::rig::{Family, Rig, Side};

const ITERATIONS: u64 = 10;
const PINGPONGS: [(&str, u64); 3] =
    [("ibv_rc_pingpong", 5001), ("ibv_uc_pingpong", 5001), ("ibv_ud_pingpong", 1001)];
const PERFTESTS: [(&str, u64); 3] =
    [("ib_write_bw -s 8192", 8192), ("ib_read_bw -s 8192", 8192), ("ib_atomic_bw", 8)];

fn pingpong(rig: &Rig, server: Side, family: Family, (program, size): (&str, u64)) {
    let line = format!("{program} -e -c -s {size} -n {ITERATIONS} -g");
    let (server, client) = rig.pair(server, family, &line).succeed();
    let gids = [Side::Uhca, Side::SoftRoce].map(|side| format!("{}\n", side.address(family)));
    for side in [server, client] {
        side.assert_contains(&gids[0]).assert_contains(&gids[1]);
        side.assert_contains(&format!("\n{} bytes in ", 2 * size * ITERATIONS));
        // A failed check of -c leaves the exit status at 0.
        assert!(!side.stdout.contains("invalid data"), "{side}");
    }
}

fn perftest(rig: &Rig, server: Side, family: Family, (command, size): (&str, u64)) {
    // -u: an emulated CPU can stall for longer than the default ACK timeout.
    let line = format!("{command} -F -u 20 -n {ITERATIONS} -x");
    let (_, client) = rig.pair(server, family, &line).succeed();
    let result = [size, ITERATIONS].map(|number| number.to_string());
    let is_result = |line: &str| line.split_whitespace().take(2).eq(&result);
    assert!(client.stdout.lines().any(is_result), "{client}");
}

/// The stock programs do not look at what writes, reads and atomics leave in memory.
fn checked_operations(rig: &Rig, server: Side, family: Family) {
    let program = rig.sandbox.program("interop");
    let mut ends = [(server, "respond"), (server.other(), "request")].map(|(side, role)| {
        rig.command(side, &[&program, side.device(), &rig.gid_index(side, family), role]).spawn()
    });
    loop {
        let lines = ends.each_mut().map(|end| end.next_line());
        let words = lines.each_ref().map(|line| line.split(' ').next());
        assert_eq!(words[0], words[1], "{lines:?}");
        if lines[0] == "done" {
            break;
        }
        ends[0].send_line(&lines[1]);
        ends[1].send_line(&lines[0]);
    }
    for end in ends {
        end.succeed();
    }
}

/// Soft-RoCE has no counter of bad ICRCs, so each side must have taken all that the other sent.
#[track_caller]
fn assert_nothing_lost(rig: &Rig) {
    let uhca = rig.sandbox.counters();
    assert!(uhca["tx_packets"] > 0 && uhca["rx_packets"] > 0, "{uhca:?}");
    assert_eq!(rig.soft_roce_counter("rcvd_pkts"), uhca["tx_packets"], "{uhca:?}");
    assert_eq!(rig.soft_roce_counter("sent_pkts"), uhca["rx_packets"], "{uhca:?}");
    for name in ["duplicate_request", "completer_retry_err", "rcvd_rnr_err", "send_rnr_err"] {
        assert_eq!(rig.soft_roce_counter(name), 0, "Soft-RoCE's {name}");
    }
    let is_traffic = |name: &str| name.starts_with("rx_") || name.starts_with("tx_");
    assert!(uhca.iter().all(|(name, &count)| is_traffic(name) || count == 0), "{uhca:?}");
    assert_no_faults(rig);
}

/// The counters that a stalled CPU cannot explain.
#[track_caller]
fn assert_no_faults(rig: &Rig) {
    for name in [
        "out_of_seq_request",
        "rcvd_seq_err",
        "retry_exceeded_err",
        "retry_rnr_exceeded_err",
        "send_err",
    ] {
        assert_eq!(rig.soft_roce_counter(name), 0, "Soft-RoCE's {name}");
    }
    let uhca = rig.sandbox.counters();
    for name in ["dropped_bad_icrc", "dropped_malformed", "invalid_requests", "out_of_sequence"] {
        assert_eq!(uhca[name], 0, "uhca's {name}");
    }
}

fn run_everything(server: Side, family: Family) {
    let commands = PINGPONGS.iter().chain(&PERFTESTS);
    let programs: Vec<_> = commands.filter_map(|(command, _)| command.split(' ').next()).collect();
    let rig = Rig::new(&programs);
    checked_operations(&rig, server, family);
    PERFTESTS.into_iter().for_each(|test| perftest(&rig, server, family, test));
    assert_nothing_lost(&rig);
    // Their ACK timeout is fixed at 67 ms, so under emulation they may well send a packet twice.
    PINGPONGS.into_iter().for_each(|test| pingpong(&rig, server, family, test));
    assert_no_faults(&rig);
}

#[test]
fn uhca_serves_over_ipv4() {
    run_everything(Side::Uhca, Family::Ipv4);
}

#[test]
fn uhca_serves_over_ipv6() {
    run_everything(Side::Uhca, Family::Ipv6);
}

#[test]
fn uhca_is_the_client_over_ipv4() {
    run_everything(Side::SoftRoce, Family::Ipv4);
}

#[test]
fn uhca_is_the_client_over_ipv6() {
    run_everything(Side::SoftRoce, Family::Ipv6);
}
