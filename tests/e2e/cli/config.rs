//! `uhca-eventd --config`, and reloading on SIGHUP.
//!
//! Events arrive in order, so the next one that a watcher prints shows that none came before it.

use std::fs;

use uhca_tests::{Host, Process, Sandbox, Signal, Watch, repository};

const FILE: &str = "uhca.toml";

/// A file with these devices, each of four lines, so that the names are on lines 3, 7, 11...
fn config(devices: &[(&str, &str, u32)]) -> String {
    let table = |(name, netdev, millis): &(&str, &str, u32)| {
        format!("[[device]]\nname = '{name}'\nnetdevs = ['{netdev}']\nhold_down_ms = {millis}\n")
    };
    format!("version = 1\n{}", devices.iter().map(table).collect::<String>())
}

fn start(host: &Host, text: &str) -> Process {
    host.write(FILE, text);
    let mut daemon = host.command(["uhca-eventd", "--config", FILE]).spawn();
    daemon.wait_for("listening in");
    daemon
}

/// Returns the log's line about the outcome.
fn reload(host: &Host, daemon: &mut Process, text: &str) -> String {
    host.write(FILE, text);
    daemon.signal(Signal::SIGHUP);
    daemon.wait_for(FILE)
}

/// `NAME NETDEV STATE` of each device's first port.
fn ports(host: &Host) -> Vec<String> {
    let devices = host.uhca(["link", "show", "--json"]).succeed().json();
    let line = |device: &serde_json::Value| {
        let words = [&device["name"], &device["ports"][0]["netdev"], &device["ports"][0]["state"]];
        words.map(|word| word.as_str().unwrap()).join(" ")
    };
    devices.as_array().unwrap().iter().map(line).collect()
}

#[track_caller]
fn assert_has(line: String, text: &str) {
    assert!(line.contains(text), "no {text:?} in {line:?}");
}

#[test]
fn a_reload_touches_only_what_changed() {
    let sandbox = Sandbox::isolated(&["ibv_asyncwatch"]);
    sandbox.veth("v0", "v1");
    let first = config(&[("kept", "v0", 0), ("gone", "lo", 0), ("moved", "lo", 0)]);
    let mut daemon = start(&sandbox, &first);
    sandbox.uhca(["link", "add", "hand", "netdev", "lo"]).succeed();
    let [mut kept, gone, moved] =
        ["kept", "gone", "moved"].map(|name| Watch::open(&sandbox, name).0);

    let second = config(&[("new", "lo", 0), ("moved", "v1", 0), ("kept", "v0", 0)]);
    assert_has(reload(&sandbox, &mut daemon, &second), "reloaded");
    let expected = ["kept v0 ACTIVE", "hand lo ACTIVE", "new lo ACTIVE", "moved v1 ACTIVE"];
    assert_eq!(ports(&sandbox), expected);
    for mut watch in [gone, moved] {
        assert_has(watch.next_line(), "IBV_EVENT_DEVICE_FATAL");
    }
    sandbox.uhca(["link", "delete", "kept"]).succeed();
    assert_has(kept.next_line(), "IBV_EVENT_DEVICE_FATAL");
    assert_has(reload(&sandbox, &mut daemon, &second), "reloaded");
    assert_eq!(ports(&sandbox).last().unwrap(), "kept v0 ACTIVE");
}

#[test]
fn a_hold_down_changes_in_place() {
    let sandbox = Sandbox::isolated(&["ibv_asyncwatch"]);
    sandbox.veth("v0", "v1");
    let mut daemon = start(&sandbox, &config(&[("a", "v0", 0)]));
    let mut watch = Watch::open(&sandbox, "a").0;
    assert_has(reload(&sandbox, &mut daemon, &config(&[("a", "v0", 3_600_000)])), "reloaded");
    sandbox.ip("link set v1 down");
    assert_has(watch.next_line(), "IBV_EVENT_PORT_ERR");
    sandbox.ip("link set v1 up");
    assert_eq!(ports(&sandbox), ["a v0 DOWN"]);
    assert_has(reload(&sandbox, &mut daemon, &config(&[("a", "v0", 0)])), "reloaded");
    assert_has(watch.next_line(), "IBV_EVENT_PORT_ACTIVE");
}

#[test]
fn a_bad_file_names_its_line_and_changes_nothing() {
    let sandbox = Sandbox::new(&["ibv_asyncwatch"]);
    let mut daemon = start(&sandbox, &config(&[("a", "lo", 0), ("hand", "lo", 0)]));
    // Made anew by hand, it is no longer the file's.
    sandbox.uhca(["link", "delete", "hand"]).succeed();
    sandbox.uhca(["link", "add", "hand", "netdev", "lo"]).succeed();
    let mut watch = Watch::open(&sandbox, "a").0;
    for (second, cause) in [("hand", "is taken"), ("b", "already used"), ("c' 'd", "expected")] {
        let line = reload(&sandbox, &mut daemon, &config(&[("b", "lo", 0), (second, "lo", 0)]));
        for text in ["uhca.toml:7: ", cause, "nothing was changed"] {
            assert_has(line.clone(), text);
        }
    }
    fs::remove_file(sandbox.dir().join(FILE)).unwrap();
    daemon.signal(Signal::SIGHUP);
    assert_has(daemon.wait_for(FILE), "No such file");
    assert_eq!(ports(&sandbox), ["a lo ACTIVE", "hand lo ACTIVE"]);
    sandbox.uhca(["link", "set", "a/1", "down"]).succeed();
    assert_has(watch.next_line(), "IBV_EVENT_PORT_ERR");

    assert_has(reload(&sandbox, &mut daemon, &config(&[])), "reloaded");
    assert_eq!(ports(&sandbox), ["hand lo ACTIVE"]);
}

#[test]
fn a_port_waits_for_its_netdev() {
    let sandbox = Sandbox::isolated(&["ibv_asyncwatch"]);
    let _daemon = start(&sandbox, &config(&[("a", "v0", 0)]));
    assert_eq!(ports(&sandbox), ["a v0 DOWN"]);
    let mut watch = Watch::open(&sandbox, "a").0;
    sandbox.veth("v0", "v1");
    watch.wait_for("IBV_EVENT_PORT_ACTIVE");
    assert_eq!(ports(&sandbox), ["a v0 ACTIVE"]);
}

#[test]
fn sighup_without_a_file_does_not_end_the_daemon() {
    let sandbox = Sandbox::new(&[]);
    let mut daemon = sandbox.start_daemon();
    daemon.signal(Signal::SIGHUP);
    daemon.wait_for("nothing to reload");
    assert!(ports(&sandbox).is_empty());
    assert!(daemon.is_running());
    daemon.signal(Signal::SIGTERM);
    daemon.succeed();
}

#[test]
fn a_check_or_a_bad_file_starts_nothing() {
    let sandbox = Sandbox::new(&["mkfifo"]);
    let manual = fs::read_to_string(repository().join("docs/reference/configuration.md")).unwrap();
    let example = manual.split("```").find_map(|block| block.strip_prefix("toml")).unwrap();
    sandbox.write(FILE, example);
    let output = sandbox.command(["uhca-eventd", "--check", "--config", FILE]).succeed();
    assert_eq!(output.stdout + &output.stderr, "");
    assert_eq!(sandbox.command(["uhca-eventd", "--check"]).output().status.code(), Some(2));

    sandbox.write(FILE, "version = 1\n\"two\\nlines\" = 1\n");
    sandbox.command(["mkfifo", "fifo"]).succeed();
    for (file, cause) in [(FILE, "uhca.toml:2: unknown field"), ("fifo", "not a regular file")] {
        for check in [None, Some("--check")] {
            let output = sandbox.command(["uhca-eventd", "--config", file]).args(check).output();
            output.assert_contains(cause);
            assert_eq!((output.status.code(), output.stderr.lines().count()), (Some(1), 1));
        }
    }
    assert!(!sandbox.runtime_dir().exists());
}

#[test]
fn a_taken_udp_port_is_reported_and_another_can_be_set() {
    let sandbox = Sandbox::isolated(&["python3"]);
    let script = "import socket; s = socket.socket(type=socket.SOCK_DGRAM); \
        s.bind(('127.0.0.1', 4791)); print('bound', flush=True); input()";
    let mut occupant = sandbox.command(["python3", "-c", script]).spawn();
    occupant.wait_for("bound");
    let run = sandbox.run_with(["--wire"], ["printenv", "UHCA_WIRE"]);
    let refused = run.clone().output();
    assert_eq!((refused.status.code(), refused.stderr.lines().count()), (Some(1), 1));
    assert_has(refused.stderr, "UDP port 4791 is taken");
    sandbox.uhca(["stop"]).succeed();
    assert_eq!(run.clone().env("UHCA_UDP_PORT", "4792").succeed().stdout.trim(), "1");
    sandbox.uhca(["stop"]).succeed();

    let mut daemon = start(&sandbox, "version = 1\nudp_port = 4792");
    run.clone().succeed();
    assert_has(reload(&sandbox, &mut daemon, "version = 1"), "needs a restart");
    run.succeed();
}
