//! Lossy cables, switches that go down, and ibsim's `Error`, on two-spine.

use uhca_tests::{Connection, Fabric, Pair, Sandbox, Signal, all_cores, wait_until};

use crate::fabric::traffic::{DEFAULT_PARTITION, SHORT_ACK_TIMEOUT, connect};
use crate::fabric::values::{counter, exit_port, number};

fn inject(fabric: &Fabric, line: &str) {
    fabric.sandbox.uhca(["inject"]).args(line.split(' ')).succeed();
}

fn between(fabric: &Fabric, nodes: [&str; 2], timeout: u8) -> Connection {
    connect(fabric, nodes.map(|node| (node, DEFAULT_PARTITION)), timeout)
}

/// Whether the node at the end of a directed route from node0001 answers.
fn answers(fabric: &Fabric, query: &str) -> bool {
    fabric.on(Fabric::FIRST, &format!("smpquery -t 20 -D {query}")).output().status.success()
}

#[test]
fn a_cable_loses_only_what_crosses_it_and_the_loss_follows_the_routes() {
    let fabric = Fabric::new("two-spine", &["ibroute", "perfquery", "ibv_rc_pingpong"]);
    let mut manager = fabric.manage("");
    let [leaf, target, spine01, spine02] =
        fabric.lids(["leaf01", "node0004", "spine01", "spine02"]);
    let uplink = exit_port(&fabric, leaf, target);
    let (other, spine) = if uplink == 3 { (4, spine02) } else { (3, spine01) };
    let errors = || counter(&fabric, spine, 1, "PortRcvErrors");

    // Only the way back may cross the other cable, so its far end gets nothing from node0002.
    inject(&fabric, &format!("cable leaf01/{other} --loss 5% --only data --seed 3"));
    let mut connection = between(&fabric, ["node0002", "node0004"], 14);
    connection.exchange(2, 100_000);
    assert_eq!(errors(), 0);
    fabric.cable(&format!("leaf01/{uplink}"), "down");
    manager.wait_for_sweep();
    connection.exchange(4, 100_000);
    let lost = errors();
    let sent = counter(&fabric, leaf, other, "PortXmitPkts");
    assert!((sent / 100..sent / 10).contains(&lost) && lost > 0, "{lost} of {sent}");
    connection.close();

    let cores = all_cores();
    let pingpong = |node| fabric.on(node, "ibv_rc_pingpong -c -n 20");
    Pair::start(pingpong("node0004"), pingpong("node0002"), "127.0.0.1").succeed();
    drop(cores);

    let mut connection = between(&fabric, ["node0002", "node0004"], SHORT_ACK_TIMEOUT);
    inject(&fabric, &format!("cable leaf01/{other} --loss 100% --only data"));
    connection.expect_sends_to_fail();
    drop(connection);
    between(&fabric, ["node0002", "node0001"], 16).exchange(2, 100_000);
    inject(&fabric, &format!("cable leaf01/{other} --clear"));
    let lost = errors();
    between(&fabric, ["node0002", "node0004"], 16).exchange(4, 100_000);
    assert_eq!(errors(), lost);
}

#[test]
fn a_grant_does_not_carry_writes_past_a_lossy_cable() {
    let fabric = Fabric::new("two-spine", &["ib_write_bw", "perfquery"]);
    let _manager = fabric.manage("");
    let [leaf, target] = fabric.lids(["leaf02", "node0004"]);
    let _cores = all_cores();
    let [server, client] =
        ["node0004", "node0002"].map(|node| fabric.on(node, "ib_write_bw -F -D 600 -s 512 -u 12"));
    let mut server = server.spawn();
    server.wait_listening(18515);
    let client = client.arg("127.0.0.1").spawn();
    wait_until("the writes", || counter(&fabric, leaf, 2, "PortXmitPkts") > 2000);
    inject(&fabric, "cable node0004/1 --loss 100% --only data");
    // Status 12 is IBV_WC_RETRY_EXC_ERR.
    let output = client.finish();
    assert!(output.stderr.contains("status 12"), "{output}");
    assert!(counter(&fabric, target, 1, "PortRcvErrors") > 0);
}

#[test]
fn lost_datagrams_are_counted_and_explained() {
    let topology = Fabric::topology("two-spine") + "do Error \"S-0200000200000020\" 100 16\n";
    let fabric = Fabric::load(Sandbox::new(&["smpquery"]), &topology);
    let mut monitor = fabric.sandbox.uhca(["monitor", "--mads"]).spawn();
    monitor.wait_for("listening");
    assert!(answers(&fabric, "nodeinfo 0,1,4") && answers(&fabric, "nodeinfo 0,1,4,2"));
    assert!(!answers(&fabric, "nodedesc 0,1,4") && answers(&fabric, "nodedesc 0,1,4,2"));
    monitor.wait_for("LOST: an injected fault of the port's agent dropped it");
    inject(&fabric, "cable spine01/1 --loss 100% --only mads");
    assert!(!answers(&fabric, "nodeinfo 0,1,3") && answers(&fabric, "nodeinfo 0,1,4,2,3"));
    monitor.wait_for("LOST: an injected fault of the cable corrupted it");
    drop(monitor);

    inject(&fabric, "cable spine01/1 --clear");
    inject(&fabric, "Error spine02 0");
    let _manager = fabric.manage("");
    let [spine] = fabric.lids(["spine01"]);
    let errors = [1, 2].map(|port| counter(&fabric, spine, port, "PortRcvErrors"));
    assert!(errors[0] > 0 && errors[1] == 0, "{errors:?}");
}

#[test]
fn traffic_outlives_a_switch_that_comes_back_empty() {
    let fabric = Fabric::new("two-spine", &["ibroute", "smpquery"]);
    let mut manager = fabric.manage("");
    let [leaf, target] = fabric.lids(["leaf01", "node0004"]);
    let uplink = exit_port(&fabric, leaf, target);
    let spine = if uplink == 3 { "spine01" } else { "spine02" };
    let mut connection = between(&fabric, ["node0002", "node0004"], 17);
    connection.exchange(1, 100_000);

    inject(&fabric, &format!("switch {spine} down"));
    connection.exchange(2, 100_000);
    manager.wait_for_sweep();
    assert_ne!(exit_port(&fabric, leaf, target), uplink);
    assert!(fabric.link_ends().iter().all(|end| end.node != spine && end.peer != spine));

    manager.process.signal(Signal::SIGSTOP);
    inject(&fabric, &format!("switch {spine} up"));
    let ask = |what| fabric.query(&format!("smpquery -D {what} 0,1,{uplink} 0"));
    assert_eq!(
        [number(&ask("portinfo"), "Lid"), number(&ask("switchinfo"), "LinearFdbTop")],
        [0, 0]
    );
    manager.process.signal(Signal::SIGCONT);
    assert_eq!(fabric.wait_active().len(), 16);
    fabric.cable(&format!("leaf01/{}", if uplink == 3 { 4 } else { 3 }), "down");
    connection.exchange(2, 100_000);
    connection.close();
}

#[test]
fn a_commands_faults_outlast_the_daemon_and_a_scripts_end_with_it() {
    let fabric = Fabric::new("two-spine", &["smpquery"]);
    let routes = ["0,1,3", "0,1,4", "0,1,2"];
    let reached = || routes.map(|route| answers(&fabric, &format!("nodeinfo {route}")));
    let steps = "uhca-script 1\nswitch spine01 down\ncable leaf01/4 down\n\
                 Error \"node0002 HCA-1\"[1] 100\nsleep 1h";
    let script = fabric.sandbox.write("script", steps);
    let play = || {
        let player = fabric.sandbox.uhca(["inject", "script"]).arg(&script).spawn();
        wait_until("the script's faults", || reached() == [false; 3]);
        player
    };
    drop(play());
    wait_until("their end", || reached() == [true; 3]);

    let _player = play();
    inject(&fabric, "switch spine02 down");
    inject(&fabric, "cable leaf01/2 --loss 100%");
    fabric.sandbox.signal_daemon(Signal::SIGKILL);
    let _daemon = fabric.sandbox.start_daemon();
    assert_eq!(reached(), [true, false, false]);
    inject(&fabric, "switch spine02 up");
    inject(&fabric, "cable node0002/1 --clear");
    assert_eq!(reached(), [true; 3]);

    for (line, cause) in [
        ("switch node0002 down", "is no switch"),
        ("switch spine02 up", "is up already"),
        ("cable leaf01/8 --loss 1%", "has no cable"),
        ("Error leaf01[9] 1", "has no port 9"),
    ] {
        let output = fabric.sandbox.uhca(["inject"]).args(line.split(' ')).output();
        assert!(!output.status.success() && output.stderr.contains(cause), "{output}");
    }
}
