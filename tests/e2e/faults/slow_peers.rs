//! On one host, a peer that is alive and does not run costs no connection.

use nix::sys::signal::Signal;
use uhca_tests::{Sandbox, Setting, all_cores};

use super::case;

/// Runs a case with direct access and without.
fn passes(name: &str) {
    let setting = Setting::shared_memory(&[]);
    for direct in ["1", "0"] {
        case(&setting, "slow_peers", name).env("UHCA_DIRECT", direct).succeed();
    }
}

#[test]
fn requests_to_a_stopped_peer_complete_late() {
    ["stopped", "stopped_before_any_packet", "stopped_midway"].into_iter().for_each(passes);
}

#[test]
fn a_stopped_requester_finds_its_responses() {
    passes("requester_stopped");
}

#[test]
fn a_dead_peer_is_noticed_although_its_child_holds_the_link() {
    passes("killed_behind_child");
}

#[test]
fn a_backlog_is_taken_when_the_program_asks_for_an_event() {
    passes("backlog_at_notification");
}

#[test]
fn a_down_port_or_injected_loss_fails_a_request_to_a_stopped_peer() {
    for fault in ["link set uhca0/1 down", "inject packets uhca0/1 --loss 100%"] {
        let setting = Setting::shared_memory(&[]);
        let mut program = case(&setting, "slow_peers", "stopped_under_fault").spawn();
        program.wait_for("posted");
        setting.sandbox.uhca(fault.split(' ')).succeed();
        program.send_line("go");
        program.succeed();
    }
}

#[test]
fn far_more_polling_ranks_than_cpus_finish_an_all_to_all() {
    let setting = Setting::shared_memory(&[]);
    let _cores = all_cores();
    case(&setting, "ranks", "board").args("0 128 128 1 64 send".split(' ')).succeed();
}

#[test]
fn no_post_or_poll_waits_for_a_stopped_daemon() {
    let sandbox = Sandbox::new(&[]);
    let mut program = sandbox.run([sandbox.program("daemon_stopped")]).spawn();
    program.wait_for("ready");
    sandbox.signal_daemon(Signal::SIGSTOP);
    program.send_line("post");
    program.wait_for("posted");
    sandbox.signal_daemon(Signal::SIGCONT);
    program.send_line("receive");
    program.succeed();
}
