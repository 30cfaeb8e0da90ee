//! `uhca inject qp` and `uhca inject cq`.

use std::time::{Duration, Instant};

use uhca_tests::{Cmd, Process, Setting, Signal};

const EXHAUSTED: &str = "transport retry counter exceeded";
const FLUSHED: &str = "Work Request Flushed Error";
const QP_FATAL: &str = "local work queue catastrophic error";
/// These are numbers of `enum ibv_qp_state`.
const RTS: &str = "3";
const ERR: &str = "6";

fn uhca(setting: &Setting, line: &str) -> Cmd {
    setting.sandbox.uhca(line.split(' '))
}

/// Starts two processes of fault_target.c. On shared memory each has granted the other its memory.
fn connect(setting: &Setting) -> [Process; 2] {
    let program = setting.sandbox.program("fault_target");
    let mut ends = [(); 2].map(|()| setting.server(&[&program]).spawn());
    for _ in 0..4 {
        let [a, b] = ends.each_mut().map(Process::next_line);
        ends[0].send_line(&b);
        ends[1].send_line(&a);
    }
    for end in &mut ends {
        for line in ["write 0", "write 1", "write 0", "write 1"] {
            assert_eq!(end.ask(line), "success");
        }
    }
    ends
}

fn inject(setting: &Setting, end: &mut Process, kind: &str, index: u32, fault: &str) {
    let qpn = end.ask(&format!("qpn {index}"));
    uhca(setting, &format!("inject {kind} uhca0 --qpn {qpn} {fault}")).succeed();
}

fn a_qp_fails_alone(setting: Setting) {
    let [mut a, mut b] = connect(&setting);
    a.ask("recv 0");
    inject(&setting, &mut a, "qp", 0, "--error");
    assert_eq!(a.ask("event"), format!("{QP_FATAL} 0"));
    assert_eq!([a.ask("state 0"), a.ask("poll 0"), a.ask("write 0")], [ERR, FLUSHED, FLUSHED]);
    assert_eq!([b.ask("write 0"), b.ask("write 1")], [EXHAUSTED, "success"]);
    assert_eq!([a.ask("write 1"), a.ask("event")], ["success", "none"]);

    inject(&setting, &mut a, "qp", 2, "--error");
    assert_eq!(a.ask("event"), format!("{QP_FATAL} 2"));
    assert_eq!(a.ask("event"), "last WQE reached 2");
}

#[test]
fn a_qp_fails_alone_on_shared_memory() {
    a_qp_fails_alone(Setting::shared_memory(&[]));
}

#[test]
fn a_qp_fails_alone_on_the_wire() {
    a_qp_fails_alone(Setting::wire(&[]));
}

fn one_qps_packets_are_delayed_and_lost(setting: Setting) {
    let [mut a, mut b] = connect(&setting);
    inject(&setting, &mut a, "qp", 0, "--delay 30ms");
    for end in [&mut a, &mut b] {
        let start = Instant::now();
        assert_eq!(end.ask("write 0"), "success");
        assert!(start.elapsed() >= Duration::from_millis(30));
    }
    inject(&setting, &mut a, "qp", 0, "--loss 100%");
    inject(&setting, &mut a, "qp", 0, "--clear");
    let lost = setting.sandbox.counter("injected_losses");
    assert_eq!([a.ask("write 0"), b.ask("write 0")], ["success"; 2]);
    assert_eq!(setting.sandbox.counter("injected_losses"), lost);

    // Only the ACKs are lost, so a grant or a receipt would let this write succeed.
    inject(&setting, &mut a, "qp", 0, "--loss 100%");
    assert_eq!(b.ask("write 0"), EXHAUSTED);
    assert_eq!([a.ask("write 1"), b.ask("write 1")], ["success"; 2]);
    assert!(setting.sandbox.counter("injected_losses") > lost);
}

#[test]
fn one_qps_packets_are_delayed_and_lost_on_shared_memory() {
    one_qps_packets_are_delayed_and_lost(Setting::shared_memory(&[]));
}

#[test]
fn one_qps_packets_are_delayed_and_lost_on_the_wire() {
    one_qps_packets_are_delayed_and_lost(Setting::wire(&[]));
}

#[test]
fn a_scripts_faults_end_with_it_and_a_commands_outlast_the_daemon() {
    let setting = Setting::shared_memory(&[]);
    let [mut a, _b] = connect(&setting);
    inject(&setting, &mut a, "qp", 0, "--delay 30ms");
    let script = "uhca-script 1\nqp uhca0/1 comm fault_target peer 127.0.0.1 loss 100%\n";
    uhca(&setting, "inject script").arg(setting.sandbox.write("script", script)).succeed();
    assert_eq!(a.ask("write 1"), "success");

    let old = setting.sandbox.daemon_pid();
    setting.sandbox.signal_daemon_alone(Signal::SIGKILL);
    uhca_tests::wait_until("a new daemon", || {
        setting.sandbox.daemon_pid().is_some_and(|new| Some(new) != old)
    });
    uhca(&setting, "wait qps uhca0 --count 4").succeed();
    let start = Instant::now();
    assert_eq!(a.ask("write 0"), "success");
    assert!(start.elapsed() >= Duration::from_millis(30));
}

#[test]
fn a_cq_overruns_and_takes_only_its_own_qps_with_it() {
    overrun_a_cq(Setting::shared_memory(&[]));
}

#[test]
fn an_injected_overrun_is_no_misuse() {
    overrun_a_cq(Setting { run_options: &["--strict"], ..Setting::shared_memory(&[]) });
}

fn overrun_a_cq(setting: Setting) {
    let [mut a, mut b] = connect(&setting);
    let mut monitor = uhca(&setting, "monitor").spawn();
    monitor.wait_for("listening");
    inject(&setting, &mut a, "cq", 1, "--overrun");
    let events = [(); 3].map(|()| a.ask("event"));
    assert_eq!(events, ["CQ error 1", &format!("{QP_FATAL} 1"), "none"]);
    assert_eq!([a.ask("state 0"), a.ask("state 1"), b.ask("event")], [RTS, ERR, "none"]);
    assert_eq!(a.ask("write 0"), "success");
    monitor.wait_for(&format!("pid {} overrun", a.pid()));
}

#[test]
fn selectors_choose_and_one_that_matches_nothing_is_an_error() {
    let setting = Setting::shared_memory(&[]);
    let [mut a, mut b] = connect(&setting);
    for (words, cause) in [
        ("qp uhca0 --error --comm other", "no QP outside RESET and ERR on uhca0 matches"),
        ("qp uhca0 --loss 1% --peer 192.0.2.9", "no QP on uhca0 matches"),
        ("qp uhca0 --error --qpn 0x1000000", "below 2^24"),
        ("qp uhca0/2 --error", "has no port 2"),
        ("cq uhca0 --overrun --cqn 999", "no CQ"),
        ("connection uhca0 --cut", "no established connection matches"),
    ] {
        let output = uhca(&setting, &format!("inject {words}")).output();
        assert!(!output.assert_contains(cause).status.success(), "{output}");
    }
    uhca(
        &setting,
        &format!("inject qp uhca0 --pid {} --peer 127.0.0.1 --count 1 --error", b.pid()),
    )
    .succeed();
    let mut states = [b.ask("state 0"), b.ask("state 1")];
    states.sort();
    assert_eq!(states, [RTS, ERR]);
    assert_eq!(a.ask("event"), "none");
}

#[test]
fn a_stock_ping_pong_reports_a_failed_qp() {
    let setting = Setting::shared_memory(&["ibv_rc_pingpong"]);
    let pair = setting.pair(&["ibv_rc_pingpong", "-g", "0", "-e", "-n", "2000000000"]);
    uhca(&setting, "wait traffic uhca0").succeed();
    uhca(&setting, "inject qp uhca0 --comm ibv_rc_pingpong --error").succeed();
    for side in [pair.client, pair.server] {
        assert_eq!(side.finish().assert_contains("Failed status").status.code(), Some(1));
    }
}
