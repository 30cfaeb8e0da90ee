//! Jobs of one user that share an on-demand daemon.

use uhca_tests::{Process, Sandbox, Signal, Watch, wait_until};

/// A shell that has followed the recipe for CI, and runs the lines that it is sent.
fn job(sandbox: &Sandbox) -> Process {
    let mut shell = sandbox.command(["bash", "-e"]).spawn();
    order(&mut shell, r#"eval "$(uhca env)"; trap 'uhca stop' EXIT"#);
    shell
}

#[track_caller]
fn order(shell: &mut Process, line: &str) {
    shell.send_line(&format!("{line}; echo done"));
    shell.wait_for("done");
}

/// Returns once a daemon that became idle later than the sandbox's has left.
fn outwait_idleness(sandbox: &Sandbox) {
    let before = sandbox.daemons().len();
    let other = sandbox.add_host();
    other.run(["true"]).succeed();
    wait_until("the idle daemon to leave", || sandbox.daemons().len() <= before);
}

#[test]
fn the_daemon_stays_for_a_child_that_outlives_its_command() {
    let sandbox = Sandbox::isolated(&["ibv_devices", "perl"]);
    // The second writes over its environment, as a server that sets its title does.
    for child in [
        "sh -c 'read x <fifo; ibv_devices'",
        r#"perl -e '$0 = "x" x 9000; `cat fifo`; exec "ibv_devices"'"#,
    ] {
        let script = format!("rm -f fifo; mkfifo fifo; setsid -f {child}");
        let mut command = sandbox.run(["sh", "-c", &script]).spawn();
        wait_until("the command to end", || !command.is_running());
        outwait_idleness(&sandbox);
        sandbox.command(["sh", "-c", "echo >fifo"]).succeed();
        command.succeed().assert_contains("uhca0");
    }
    wait_until("the daemon to leave", || sandbox.daemons().is_empty());
}

#[test]
fn a_job_gives_up_only_its_own_hold_and_the_last_ends_the_daemon() {
    let sandbox = Sandbox::new(&["ibv_devices", "ibv_asyncwatch", "bash"]);
    let (first, mut second) = (job(&sandbox), job(&sandbox));
    order(&mut second, r#"eval "$(uhca env)"; uhca link add more netdev lo"#);
    first.succeed().assert_contains("other jobs need it");
    // A script inside a job is a job of its own.
    order(&mut second, r#"bash -c 'eval "$(uhca env)"; uhca stop'"#);
    order(&mut second, "ibv_devices | grep -q more");
    second.send_line("stdbuf -oL ibv_asyncwatch & echo $! >watcher");
    second.wait_for("async event FD");
    order(&mut second, "uhca stop; test ! -e run/control");
    order(&mut second, "kill $(cat watcher) || true");
    second.succeed();
}

#[test]
fn the_daemon_outlasts_the_last_hold_for_another_command_unless_that_is_forced() {
    let sandbox = Sandbox::new(&["ibv_asyncwatch", "bash"]);
    let (mut first, watch) = (job(&sandbox), Watch::of(sandbox.run(["ibv_asyncwatch"])));
    order(&mut first, "uhca link add more netdev lo");
    first.succeed().assert_contains("other jobs need it");
    sandbox.uhca(["link", "show", "more"]).succeed();
    drop(watch);
    wait_until("the daemon to leave", || sandbox.daemons().is_empty());

    let ([mut forcing, _other], watch) =
        ([(); 2].map(|()| job(&sandbox)), Watch::of(sandbox.run(["ibv_asyncwatch"])));
    order(&mut forcing, "uhca stop --force");
    watch.expect_removal();
}

#[test]
fn a_job_keeps_its_devices_when_its_idle_daemon_is_terminated() {
    let sandbox = Sandbox::new(&["ibv_devices", "bash"]);
    let mut job = job(&sandbox);
    order(&mut job, "uhca link add more netdev lo");
    let first = sandbox.daemon_pid().unwrap();
    sandbox.signal_daemon_alone(Signal::SIGTERM);
    wait_until("the next daemon", || sandbox.daemon_pid().is_some_and(|pid| pid != first));
    order(&mut job, "ibv_devices | grep -q more");
    job.succeed();
}

#[test]
fn a_job_leaves_a_daemon_that_was_started_by_hand() {
    let sandbox = Sandbox::new(&["bash"]);
    let mut daemon = sandbox.start_daemon();
    job(&sandbox).succeed().assert_contains("started by hand");
    assert!(daemon.is_running());
}

#[test]
fn listings_say_that_there_is_no_daemon() {
    let sandbox = Sandbox::new(&[]);
    for command in ["statistic", "resource"] {
        let output = sandbox.uhca([command, "--json"]).succeed();
        assert!(output.stdout.contains("[]") && output.stderr.contains("no daemon"), "{output}");
    }
}
