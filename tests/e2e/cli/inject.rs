//! `uhca inject`, `uhca monitor` and the hold-down time, as stock ibv_asyncwatch sees them.

use serde_json::{Value, json};
use uhca_tests::{Host, Process, Sandbox, Signal, Watch};

const ERR: &str = "PORT_ERR (10), port 1";
const ACTIVE: &str = "PORT_ACTIVE (9), port 1";

fn uhca(host: &Host, line: &str) {
    host.uhca(line.split(' ')).succeed();
}

#[track_caller]
fn refused(host: &Host, line: &str, cause: &str) {
    let output = host.uhca(line.split(' ')).output();
    assert_eq!(output.assert_contains(cause).status.code(), Some(1), "{output}");
}

fn show(host: &Host) -> Value {
    host.uhca(["link", "show", "--json"]).succeed().json()[0].take()
}

fn watch(host: &Host) -> Process {
    Watch::open(host, "uhca0").0
}

#[track_caller]
fn expect(watch: &mut Process, events: &[&str]) {
    for event in events {
        assert_eq!(watch.wait_for("event_type").trim(), format!("event_type IBV_EVENT_{event}"));
    }
}

fn monitor(host: &Host, options: &[&str]) -> Process {
    let mut monitor = host.uhca(["monitor"]).args(options).spawn();
    monitor.wait_for("listening");
    monitor
}

fn script(host: &Host, steps: &str, command: &[&str]) -> Process {
    let file = host.write("faults", format!("uhca-script 1\n{steps}"));
    host.uhca(["inject", "script"]).arg(file).arg("--").args(command).spawn()
}

fn with_veth() -> Sandbox {
    let sandbox = Sandbox::isolated(&["ibv_asyncwatch"]);
    sandbox.veth("v0", "v1");
    uhca(&sandbox, "link add uhca0 netdev v0");
    sandbox
}

#[test]
fn the_monitor_names_each_cause() {
    let sandbox = with_veth();
    let mut monitor = monitor(&sandbox, &["--json"]);
    let mut expect = |port: Value, event: &str, cause: &str| {
        let mut line: Value = serde_json::from_str(&monitor.wait_for(event)).unwrap();
        assert!(line["time"].take().as_str().unwrap().ends_with('Z'));
        let expected = json!({
            "time": null, "device": "uhca0", "port": port, "event": event, "cause": cause, "missed": 0,
        });
        assert_eq!(line, expected);
    };
    uhca(&sandbox, "inject event uhca0/1 sm-change");
    expect(json!(1), "SM_CHANGE", "injected");
    sandbox.add_address("v0", "192.0.2.1/24");
    expect(json!(1), "GID_CHANGE", "address");
    uhca(&sandbox, "inject flap uhca0/1 --down 0");
    expect(json!(1), "PORT_ERR", "held");
    expect(json!(1), "PORT_ACTIVE", "held");
    for (end, cause) in [("v1", "carrier"), ("v0", "admin")] {
        sandbox.ip(&format!("link set {end} down"));
        expect(json!(1), "PORT_ERR", cause);
        sandbox.ip(&format!("link set {end} up"));
        expect(json!(1), "PORT_ACTIVE", cause);
    }
    uhca(&sandbox, "link delete uhca0");
    expect(Value::Null, "DEVICE_FATAL", "removed");
    uhca(&sandbox, "stop");
    monitor.succeed().assert_contains("the daemon has ended");
}

#[test]
fn the_monitor_ends_when_nobody_reads() {
    let sandbox = Sandbox::new(&["bash"]);
    let pipeline = ["bash", "-o", "pipefail", "-c", "\"$0\" monitor | true"];
    sandbox.command(pipeline).arg(sandbox.product("uhca")).succeed();
}

#[test]
fn a_hold_down_time_turns_many_flaps_into_one() {
    let sandbox = with_veth();
    let mut watch = watch(&sandbox);
    uhca(&sandbox, "link set uhca0/1 hold-down 1h");
    sandbox.uhca(["link", "show"]).succeed().assert_contains("v0 hold-down 3600000ms contexts 1\n");
    for _ in 0..3 {
        sandbox.ip("link set v1 down");
        sandbox.ip("link set v1 up");
        assert_eq!(show(&sandbox)["ports"][0]["state"], "DOWN");
    }
    sandbox.ip("link set v1 down");
    uhca(&sandbox, "link set uhca0/1 hold-down 0.05s");
    assert_eq!(show(&sandbox)["ports"][0]["hold_down_ms"], 50);
    uhca(&sandbox, "inject event uhca0/1 sm-change");
    sandbox.ip("link set v1 up");
    for event in ["PORT_ERR", "SM_CHANGE", "PORT_ACTIVE"] {
        // The link-local address comes and goes as it likes.
        let mut lines = std::iter::repeat_with(|| watch.next_line());
        let line = lines.find(|line| !line.contains("GID_CHANGE")).unwrap();
        assert!(line.contains(event), "{line} in place of {event}");
    }
}

#[test]
fn single_events_keep_the_state_true_unless_spurious() {
    let sandbox = Sandbox::new(&["ibv_asyncwatch"]);
    let mut watch = watch(&sandbox);
    refused(&sandbox, "inject event uhca0/1 port-active", "active already");
    refused(&sandbox, "inject event uhca0/2 sm-change", "no port 2");
    refused(&sandbox, "inject event uhca0 sm-change", "names no port");
    uhca(&sandbox, "inject event uhca0/1 port-err");
    refused(&sandbox, "inject event uhca0/1 port-err", "down already");
    refused(&sandbox, "inject flap uhca0/1", "would give no event");
    for (words, event, state) in [
        ("uhca0/1 port-err --spurious", &[ERR, ERR][..], "DOWN"),
        ("uhca0/1 IBV_EVENT_PORT_ACTIVE", &[ACTIVE], "ACTIVE"),
        ("uhca0/1 port-err --spurious", &[ERR], "ACTIVE"),
        ("uhca0/1 lid_change", &["LID_CHANGE (11), port 1"], "ACTIVE"),
        ("uhca0/1 pkey-change", &["PKEY_CHANGE (12), port 1"], "ACTIVE"),
        ("uhca0 device-fatal", &["DEVICE_FATAL (8), port 0"], "ACTIVE"),
        ("uhca0/1 client-reregister", &["CLIENT_REREGISTER (17), port 1"], "ACTIVE"),
    ] {
        uhca(&sandbox, &format!("inject event {words}"));
        expect(&mut watch, event);
        assert_eq!(show(&sandbox)["ports"][0]["state"], state);
    }
}

#[test]
fn a_flap_is_counted_and_a_killed_one_leaves_the_port_up() {
    let sandbox = Sandbox::new(&["ibv_asyncwatch"]);
    let mut watch = watch(&sandbox);
    uhca(&sandbox, "inject flap uhca0/1 --count 20 --down 1ms --up 0");
    uhca(&sandbox, "inject event uhca0/1 sm-change");
    expect(&mut watch, &[ERR, ACTIVE].repeat(20));
    expect(&mut watch, &["SM_CHANGE (13), port 1"]);

    let mut flap = sandbox.uhca(["inject", "flap", "uhca0/1", "--down", "1h"]).spawn();
    expect(&mut watch, &[ERR]);
    flap.signal(Signal::SIGKILL);
    expect(&mut watch, &[ACTIVE]);
}

#[test]
fn a_script_waits_for_its_command_and_ends_with_it() {
    let sandbox = Sandbox::new(&["ibv_asyncwatch"]);
    let mut monitor = monitor(&sandbox, &[]);
    let steps = "wait open uhca0\nflap uhca0/1 count 2 down 1ms up 1ms\n\
        event uhca0/1 gid-change\ndown uhca0/1\nsleep 1h\n";
    let mut both = script(&sandbox, steps, &["ibv_asyncwatch", "-d", "uhca0"]);
    expect(&mut both, &[ERR, ACTIVE, ERR, ACTIVE, "GID_CHANGE (18), port 1", ERR]);
    both.signal(Signal::SIGTERM);
    let output = both.finish();
    output.assert_contains("line 6: the command ended");
    let signal = std::os::unix::process::ExitStatusExt::signal(&output.status);
    assert_eq!(signal, Some(Signal::SIGTERM as i32));
    assert_eq!(show(&sandbox)["ports"][0]["state"], "ACTIVE");
    monitor.wait_for("Z uhca0/1 GID_CHANGE cause injected");
}

#[test]
fn a_script_gives_its_commands_status_unless_it_is_at_fault() {
    let sandbox = Sandbox::new(&[]);
    for (steps, command, status, text) in [
        ("", &["sh", "-c", "exit 7"][..], 7, ""),
        ("wait open uhca0", &["true"], 0, "line 2: the command ended"),
        ("sleep 1h", &["no-such-program"], 127, "command not found"),
        ("wait open uhca0 timeout 1ms", &["sleep", "600"], 1, "line 2: timed out"),
        ("sleep 1h\ndown uhca0/2", &["echo", "ran"], 1, "line 3: uhca0 has no port 2"),
        ("sleep 1h\nsleep 5", &["echo", "ran"], 1, "line 3: \"5\" is not a duration"),
    ] {
        let output = script(&sandbox, steps, command).finish();
        assert_eq!(output.assert_contains(text).status.code(), Some(status), "{output}");
        assert_eq!(output.stdout, "");
    }
}
