//! `uhca wait`, and the other glue of a failover test.

use nix::sys::signal::Signal;
use uhca_tests::{Cmd, Sandbox, repository};

fn uhca(sandbox: &Sandbox, line: &str) -> Cmd {
    sandbox.uhca(line.split(' '))
}

#[track_caller]
fn times_out(sandbox: &Sandbox, condition: &str, state: &str) {
    let output = uhca(sandbox, &format!("wait {condition} --timeout 0")).output();
    assert_eq!(output.status.code(), Some(1), "{output}");
    output.assert_contains(&format!("timed out with {state}"));
}

#[test]
fn each_wait_ends_when_its_condition_holds_and_else_says_how_things_stand() {
    let sandbox = Sandbox::new(&["ibv_rc_pingpong"]);
    times_out(&sandbox, "open uhca0", "no daemon running");
    let conditions = [
        "port uhca0/1 ACTIVE",
        "open uhca0 --contexts 2",
        "qps uhca0/1 --count 2",
        "traffic uhca0 --packets 100",
    ];
    let waits = conditions.map(|it| uhca(&sandbox, &format!("wait {it}")).spawn());
    let mut pair = sandbox.pair(&["ibv_rc_pingpong", "-g", "0", "-e", "-n", "2000000000"]);
    waits.into_iter().for_each(|wait| drop(wait.succeed()));
    times_out(&sandbox, "qps uhca0 --count 3", "2 of 3 QPs connected on uhca0");
    times_out(&sandbox, "port uhca0/1 down", "uhca0/1 ACTIVE");
    times_out(&sandbox, "listener uhca0", "no such listener");
    times_out(&sandbox, "open other", "no device \"other\"");
    uhca(&sandbox, "wait traffic uhca0/2").output().assert_contains("has no port 2");

    // The hold keeps the daemon, and so its counters.
    uhca(&sandbox, "env").succeed();
    pair.client.signal(Signal::SIGKILL);
    pair.server.signal(Signal::SIGKILL);
    let _ = (pair.client.finish(), pair.server.finish());
    times_out(&sandbox, "traffic uhca0", "0 of 1 packets");
}

#[test]
fn the_statistic_starts_from_zero_and_sysfs_goes_on() {
    let sandbox = Sandbox::new(&["ibv_ud_pingpong"]);
    uhca(&sandbox, "env").succeed();
    let sent = || {
        let ports = uhca(&sandbox, "statistic --json").succeed().json();
        ports[0]["counters"]["tx_packets"].clone()
    };
    for _ in 0..2 {
        sandbox.pair(&["ibv_ud_pingpong", "-g", "0", "-n", "10"]).succeed();
        assert_eq!(sent(), 20);
        uhca(&sandbox, "statistic reset link uhca0/1").succeed();
        assert_eq!(sent(), 0);
    }
    let file = "/sys/class/infiniband/uhca0/ports/1/counters/port_xmit_packets";
    assert_eq!(sandbox.run(["cat", file]).succeed().stdout, "40\n");
}

#[test]
fn a_script_from_standard_input_fails_if_its_command_met_no_fault() {
    let sandbox = Sandbox::new(&[]);
    let script = r#"printf 'uhca-script 1\nwait traffic uhca0\ndown uhca0/1\n' |
        uhca inject script - -- sh -c "exit $0""#;
    let play = |status| sandbox.command(["sh", "-c", script, status]).output();
    assert_eq!(play("0").assert_contains("nothing was tested").status.code(), Some(1));
    assert_eq!(play("3").status.code(), Some(3));
    uhca(&sandbox, "inject script --help").succeed().assert_contains("uhca-script 1");
}

#[test]
fn the_monitor_shows_packet_faults() {
    let sandbox = Sandbox::new(&[]);
    uhca(&sandbox, "env").succeed();
    let mut monitor = uhca(&sandbox, "monitor uhca0").spawn();
    monitor.wait_for("listening");
    uhca(&sandbox, "inject packets uhca0/1 --loss 1.5%").succeed();
    monitor.wait_for("uhca0/1 FAULT cause injected \"packets loss 1.5%\"");
}

#[test]
fn the_recipe_for_pytest_passes() {
    let sandbox = Sandbox::new(&["ib_write_bw", "python3"]);
    for name in ["conftest.py", "test_failover.py"] {
        sandbox
            .write(name, std::fs::read(repository().join("examples/pytest").join(name)).unwrap());
    }
    // The distribution's Python has pyverbs.
    let pytest = ["/usr/bin/python3", "-B", "-m", "pytest", "-p", "no:cacheprovider"];
    let tests = sandbox.dir().join("test_failover.py");
    sandbox.run_with(["--sandbox"], pytest).arg(&tests).succeed().assert_contains("2 passed");
    sandbox.command(pytest).arg(&tests).output().assert_contains("start these tests with");
}
