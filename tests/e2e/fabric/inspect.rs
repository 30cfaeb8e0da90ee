//! `uhca monitor --mads`, `uhca doctor` and `uhca fabric show` on a live fabric.

use serde_json::{Value, json};
use uhca_tests::{Fabric, Process, wait_until};

fn monitor(fabric: &Fabric, options: &[&str]) -> Process {
    let mut monitor = fabric.sandbox.uhca(["monitor", "--mads"]).args(options).spawn();
    monitor.wait_for("listening");
    monitor
}

/// The next datagram with that method.
#[track_caller]
fn next(monitor: &mut Process, method: &str) -> Value {
    serde_json::from_str(&monitor.wait_for(&format!(r#""method":"{method}""#))).unwrap()
}

#[test]
fn the_monitor_shows_each_datagram_with_its_answer_or_why_it_got_none() {
    let fabric = Fabric::new("one-switch", &["smpquery"]);
    let mut monitor = monitor(&fabric, &[]);
    let mut expect = |parts: &[&str]| {
        let line = monitor.next_line();
        assert!(parts.iter().all(|part| line.contains(part)), "{line} lacks one of {parts:?}");
        line.split(' ').skip_while(|word| *word != "tid").nth(1).unwrap().to_owned()
    };
    fabric.query("smpquery -D portinfo 0,1,2 1");
    let request = expect(&[
        r#""node0001 HCA-1"/1 > "node0002 HCA-1"/1 SubnDR Get PortInfo(0x1)"#,
        "path 0,1,2",
    ]);
    let answer = expect(&[r#"> "node0001 HCA-1"/1 SubnDR GetResp PortInfo"#, "port_state=2"]);
    assert_eq!(request, answer);

    fabric.cable("switch01/2", "down");
    assert!(
        !fabric.on(Fabric::FIRST, "smpquery -t 20 -D nodeinfo 0,1,2").output().status.success()
    );
    expect(&[r#"> "switch01"/2 SubnDR Get NodeInfo"#, "LOST: the link is down"]);
}

#[test]
fn a_trap_is_repeated_until_a_manager_represses_it() {
    let fabric = Fabric::new("one-switch", &[]);
    let manager = fabric.manage("");
    let [switch] = fabric.lids(["switch01"]);
    let mut monitor = monitor(&fabric, &["--json"]);
    fabric.cable("node0002/1", "down");
    let trap = next(&mut monitor, "Trap");
    assert_eq!([&trap["data"]["trap_number"], &trap["data"]["issuer_lid"]], [128, switch]);
    let repress = next(&mut monitor, "TrapRepress");
    assert_eq!(
        (&repress["tid"], &repress["end"]["description"]),
        (&trap["tid"], &json!("switch01"))
    );

    // The manager's end raises a trap that nobody represses. Were the first one repeated too, it
    // would come in between. A line with a loss is a second one about the same datagram.
    manager.kill();
    let mut traps = std::iter::repeat_with(|| next(&mut monitor, "Trap"));
    let [first, again] = [(); 2].map(|()| traps.find(|trap| trap["loss"].is_null()).unwrap());
    assert_eq!([&first["data"]["trap_number"], &again["data"]["trap_number"]], [144; 2]);
    assert_eq!(first["tid"], again["tid"]);
}

#[test]
fn doctor_and_show_tell_whether_there_is_a_master() {
    let fabric = Fabric::new("two-spine", &[]);
    let doctor = || fabric.sandbox.uhca(["doctor"]).output();
    let port = || {
        let shown = fabric.sandbox.uhca(["fabric", "show", "--json"]).succeed().json();
        shown["nodes"][4]["ports"][0].clone()
    };
    let unmanaged = doctor();
    assert_eq!(unmanaged.status.code(), Some(1), "{unmanaged}");
    unmanaged.assert_contains("no subnet manager runs");
    unmanaged.assert_contains("uhca run --node 0x0200000100000040 opensm");
    assert_eq!(port()["state"], "INIT");

    let manager = fabric.manage("");
    assert!(doctor().status.success(), "{}", doctor());
    let ([lid], port) = (fabric.lids([Fabric::FIRST]), port());
    assert_eq!(port["state"], "ACTIVE");
    assert_eq!((&port["address"]["lid"], &port["address"]["is_sm"]), (&json!(lid), &json!(true)));

    manager.kill();
    wait_until("doctor to miss the manager", || doctor().stdout.contains("FAILURE fabric manager"));
}
