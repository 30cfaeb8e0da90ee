//! `uhca inject packets`, on shared memory and on the wire.

use std::time::{Duration, Instant};

use serde_json::{Value, json};
use uhca_tests::{Cmd, Connection, Host, Process, Sandbox, Signal, all_cores, wait_until};

const WIRE: [&str; 2] = ["0", "1"];

fn with_device(programs: &[&str]) -> Sandbox {
    let sandbox = Sandbox::isolated(programs);
    sandbox.uhca(["link", "add", "uhca0", "netdev", "lo"]).succeed();
    sandbox
}

fn inject(host: &Host, options: &str) -> Cmd {
    host.uhca(["inject", "packets"]).args(options.split(' '))
}

fn faults(host: &Host) -> Value {
    host.uhca(["link", "show", "--json"]).succeed().json()[0]["ports"][0]["packet_faults"].take()
}

fn run(host: &Host, wire: &str, argv: &[&str]) -> Cmd {
    host.run_with((wire == "1").then_some("--wire"), argv)
}

/// Two connected processes of tests/programs/transfer.c.
fn connect(host: &Host, wire: &str) -> [Process; 2] {
    let program = host.program("transfer");
    Connection::join([(); 2].map(|()| run(host, wire, &[&program])))
}

#[track_caller]
fn transfer([from, to]: &mut [Process; 2], count: u32, size: u32) {
    to.send_line(&format!("recv {count} {size}"));
    from.send_line(&format!("send {count} {size}"));
    assert_eq!([from.next_line(), to.next_line()], ["status success"; 2]);
}

#[test]
fn checked_transfers_survive_each_fault_and_all_together() {
    for wire in WIRE {
        let sandbox = with_device(&[]);
        let _cores = all_cores();
        let mut ends = connect(&sandbox, wire);
        for (options, signs) in [
            ("--loss 5%", &["injected_losses", "retries"][..]),
            ("--duplicate 5%", &["injected_duplicates", "duplicate_requests"]),
            ("--reorder 5%", &["injected_reorders", "out_of_sequence", "retries"]),
            ("--loss 5% --duplicate 5% --reorder 5% --delay 200us --seed 3", &["retries"]),
        ] {
            inject(&sandbox, &format!("uhca0/1 {options}")).succeed();
            let before: Vec<_> = signs.iter().map(|name| sandbox.counter(name)).collect();
            transfer(&mut ends, 30, 100);
            transfer(&mut ends, 3, 100_001);
            for (name, before) in signs.iter().zip(before) {
                assert!(sandbox.counter(name) > before, "{name} with {options}, wire {wire}");
            }
        }
        inject(&sandbox, "uhca0/1 --clear").succeed();
        let lost = sandbox.counter("injected_losses");
        transfer(&mut ends, 1, 1 << 20);
        assert_eq!(sandbox.counter("injected_losses"), lost);
    }
}

#[test]
fn one_seed_loses_the_same_datagrams_on_either_back_end() {
    const COUNT: usize = 60;
    let sandbox = with_device(&[]);
    let program = sandbox.program("survivors");
    let survivors = |wire, seed: u32| {
        let before = sandbox.counter("injected_losses");
        inject(&sandbox, &format!("uhca0/1 --loss 30% --seed {seed}")).succeed();
        let mut process = run(&sandbox, wire, &[&program, &COUNT.to_string()]).spawn();
        process.wait_for("sent");
        let lost = (sandbox.counter("injected_losses") - before) as usize;
        inject(&sandbox, "uhca0/1 --clear").succeed();
        process.send_line("go");
        let line = process.wait_for("arrived");
        process.succeed();
        assert!((5..35).contains(&lost), "{lost}");
        assert_eq!(line.split(' ').skip(1).count(), COUNT - lost, "{line}");
        line
    };
    let first = survivors("0", 1);
    assert_eq!(WIRE.map(|wire| survivors(wire, 1)), [first.as_str(); 2]);
    assert_ne!(survivors("0", 2), first);
}

#[test]
fn a_round_trip_takes_at_least_twice_the_delay() {
    let sandbox = with_device(&[]);
    inject(&sandbox, "uhca0/1 --delay 15ms").succeed();
    for wire in WIRE {
        let _cores = all_cores();
        let mut ends = connect(&sandbox, wire);
        // The receiver then sleeps on its input, so only the timer can send its acknowledgement.
        for _ in 0..3 {
            let start = Instant::now();
            transfer(&mut ends, 1, 64);
            assert!(start.elapsed() >= Duration::from_millis(30), "{:?}", start.elapsed());
        }
    }
}

#[test]
fn the_last_acknowledgement_outlives_its_sender() {
    let sandbox = with_device(&["ibv_rc_pingpong"]);
    inject(&sandbox, "uhca0/1 --delay 10ms").succeed();
    sandbox.pair(&["ibv_rc_pingpong", "-d", "uhca0", "-g", "0", "-c", "-e", "-n", "5"]).succeed();
}

#[test]
fn faults_are_shown_and_bad_values_change_nothing() {
    let sandbox = with_device(&[]);
    inject(&sandbox, "uhca0/1 --loss 0.5% --reorder 2% --delay 1ms --seed 9").succeed();
    for (options, cause) in [
        ("uhca0/1 --loss 101%", "is not a chance"),
        ("uhca0/1 --duplicate 0.1", "is not a chance"),
        ("uhca0/1 --delay 5", "is not a duration"),
        ("uhca0/1 --delay 61s", "the limit is 60s"),
        ("uhca0/1 --loss 1% --seed x", "is not a seed"),
        ("uhca0/1 --loss 1% --clear", "cannot be used with"),
        ("uhca0/1 --seed 1", "required"),
        ("uhca0 --clear", "names no port"),
        ("uhca0/2 --loss 1%", "has no port 2"),
    ] {
        assert!(!inject(&sandbox, options).output().assert_contains(cause).status.success());
    }
    let expected = json!({
        "loss_percent": 0.5, "duplicate_percent": 0.0, "reorder_percent": 2.0,
        "delay_us": 1000, "seed": 9, "corrupt_percent": 0.0, "rate_kbit": null,
    });
    assert_eq!(faults(&sandbox), expected);
    let listing = sandbox.uhca(["link", "show"]).succeed();
    listing.assert_contains("netdev lo loss 0.5% reorder 2% delay 1000us seed 9\n");
    inject(&sandbox, "uhca0/1 --clear").succeed();
    assert_eq!(faults(&sandbox), Value::Null);
}

#[test]
fn the_faults_of_a_script_end_with_it_even_if_it_is_killed() {
    let sandbox = with_device(&[]);
    inject(&sandbox, "uhca0/1 --loss 1%").succeed();
    let file = sandbox.write("faults", "uhca-script 1\npackets uhca0/1 loss 50%\nsleep 1m\n");
    let mut script = sandbox.uhca(["inject", "script"]).arg(file).spawn();
    wait_until("the script's faults", || faults(&sandbox)["loss_percent"] == 50.0);
    script.signal(Signal::SIGKILL);
    wait_until("the earlier faults", || faults(&sandbox)["loss_percent"] == 1.0);
}
