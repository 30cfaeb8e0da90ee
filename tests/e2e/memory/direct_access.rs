//! Direct access to a peer's memory. Each test is a case of a C program that runs as two processes.

use std::fs;

use uhca_tests::{Cmd, Output, Sandbox, Setting, Signal, all_cores, skip, wait_until};

/// Ways for one of the two to do without: `UHCA_DIRECT=0`, or a seccomp filter.
const RESTRICTIONS: [&str; 4] = ["parent off", "child off", "parent filtered", "child filtered"];

fn case(sandbox: &Sandbox, name: &str) -> Cmd {
    sandbox.run([&sandbox.program("direct"), name]).env("UHCA_LOG", "warn")
}

fn passes(sandbox: &Sandbox, name: &str, restrictions: &[&str]) {
    let _cores = all_cores();
    for restriction in restrictions {
        println!("{name}: {restriction}");
        case(sandbox, name).env("RESTRICTION", restriction).succeed();
    }
}

fn unrestricted(setting: &Setting, name: &str) {
    passes(&setting.sandbox, name, &["none"]);
}

cases! {
    on [shared_memory] {
        every_byte_arrives_around_each_threshold => unrestricted("every_byte"),
        the_last_bytes_of_a_write_arrive_last => unrestricted("last_bytes"),
        no_access_follows_deregistration => unrestricted("deregistered"),
        no_access_follows_the_destruction_of_the_qp => unrestricted("qp_destroyed"),
        no_access_follows_the_error_state => unrestricted("qp_failed"),
        a_stopped_peer_neither_delays_deregistration_nor_goes_on_afterwards =>
            unrestricted("peer_stopped"),
        a_killed_peer_does_not_delay_deregistration => unrestricted("peer_killed"),
        a_lent_buffer_is_not_read_after_its_deregistration => unrestricted("loan_deregistered"),
        unmapped_memory_fails_the_request => unrestricted("unmapped"),
    }
}

#[test]
fn every_byte_arrives_when_one_side_has_no_access() {
    passes(&Sandbox::new(&[]), "every_byte", &RESTRICTIONS);
}

#[test]
fn every_byte_arrives_when_access_is_lost_after_connecting() {
    passes(&Sandbox::new(&[]), "every_byte", &["parent filtered late", "child filtered late"]);
}

#[test]
fn order_and_protection_hold_without_access() {
    for name in ["last_bytes", "deregistered", "unmapped"] {
        passes(&Sandbox::new(&[]), name, &["child off", "parent filtered"]);
    }
}

#[test]
fn streams_of_short_requests_keep_their_order_and_end_at_a_bad_one() {
    passes(&Sandbox::new(&[]), "streams", &["none", "child off", "child filtered"]);
}

#[test]
fn order_and_protection_hold_with_mapped_memory() {
    let sandbox = Sandbox::new(&[]);
    let _cores = all_cores();
    let names = "every_byte last_bytes streams deregistered qp_destroyed peer_stopped \
                 peer_stopped_qp_failed peer_killed";
    for name in names.split(' ') {
        println!("{name}");
        sandbox.run_with(["--map-memory"], [&sandbox.program("direct"), name]).succeed();
    }
}

#[test]
fn only_with_access_does_a_write_complete_while_its_target_is_stopped() {
    let sandbox = Sandbox::new(&[]);
    let _cores = all_cores();
    for restriction in RESTRICTIONS {
        let output = case(&sandbox, "target_stopped").env("RESTRICTION", restriction).succeed();
        assert_eq!(output.field("completed"), "0", "{restriction}");
    }
    assert_granted(&case(&sandbox, "target_stopped").succeed());
}

#[test]
fn peers_that_begin_at_once_get_access_too() {
    let sandbox = Sandbox::new(&[]);
    let _cores = all_cores();
    let mut program = case(&sandbox, "target_stopped").env("AT_ONCE", "1").spawn();
    let line = program.wait_for("created: ");
    let peers: Vec<_> = line.split(' ').skip(1).collect();
    assert_eq!(peers.len(), 2, "{line}");
    assert!(peers.iter().all(|pid| mapped_links(pid) == 0), "a link precedes the connection");

    // The daemon passes links on, so while it is stopped neither peer can learn of the other's.
    sandbox.signal_daemon(Signal::SIGSTOP);
    program.send_line("write");
    wait_until("each peer to make a link", || peers.iter().all(|pid| mapped_links(pid) == 1));
    sandbox.signal_daemon(Signal::SIGCONT);
    program.wait_for("written");
    wait_until("each peer to have both links", || peers.iter().all(|pid| mapped_links(pid) == 2));
    program.send_line("go on");
    assert_granted(&program.succeed());
}

/// The number of shared-memory links that a process has mapped.
fn mapped_links(pid: &str) -> usize {
    let maps = fs::read_to_string(format!("/proc/{pid}/maps")).expect("a running peer");
    maps.matches("memfd:uhca-link").count()
}

/// Checks the output of the case `target_stopped`.
#[track_caller]
fn assert_granted(output: &Output) {
    if output.field("permitted") == "0" {
        skip("the kernel denies access to another process's memory");
    }
    assert_eq!(output.field("completed"), "1");
}

#[test]
fn a_held_port_stops_granted_writes() {
    let sandbox = Sandbox::new(&[]);
    let _cores = all_cores();
    let mut program = case(&sandbox, "port_held").spawn();
    program.wait_for("granted");
    sandbox.uhca(["link", "set", "uhca0/1", "down"]).succeed();
    program.send_line("held");
    program.succeed();
}
