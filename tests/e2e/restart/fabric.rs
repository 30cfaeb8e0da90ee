//! The InfiniBand fabric, its manager, and umad files.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;

use nix::sys::signal::Signal;
use uhca_ipc::location::FABRIC;
use uhca_tests::{Connection, Fabric, Process, Sandbox, Watch, wait_until};

const ENDINGS: [Signal; 2] = [Signal::SIGKILL, Signal::SIGTERM];

fn uhca(fabric: &Fabric, line: &str) -> String {
    fabric.sandbox.uhca(line.split(' ')).succeed().stdout
}

fn file(fabric: &Fabric) -> PathBuf {
    fabric.sandbox.runtime_dir().join(FABRIC)
}

fn restart(fabric: &Fabric, signal: Signal) -> Process {
    fabric.sandbox.signal_daemon(signal);
    fabric.sandbox.start_daemon()
}

fn wait_for_master(fabric: &Fabric) {
    wait_until("the manager's answer", || {
        fabric.on("node0002", "sminfo").output().stdout.contains("SMINFO_MASTER")
    });
}

#[test]
fn all_that_the_manager_wrote_is_taken_back() {
    let fabric = Fabric::new("two-spine", &["ibroute", "smpquery"]);
    fabric.sandbox.write("partitions.conf", "Default=0x7fff, ipoib : ALL=full;\nb=0x10 : ALL;\n");
    fabric.cable("leaf02/4", "down");
    fabric
        .manage("qos TRUE\nqos_sl2vl 3,2,1,0,3,2,1,0,3,2,1,0,3,2,1,0\nqos_vlarb_low 0:9,1:8")
        .kill();
    let [leaf, node] = fabric.lids(["leaf01", "node0004"]);
    let queries = [
        format!("ibroute {leaf}"),
        format!("smpquery switchinfo {leaf}"),
        format!("smpquery sl2vl {leaf} 3"),
        format!("smpquery vlarb {leaf} 3"),
        format!("smpquery portinfo {node} 1"),
        format!("smpquery pkeys {node}"),
    ];
    let look = || {
        let answers = queries.each_ref().map(|line| fabric.query(line).stdout);
        (answers, uhca(&fabric, "fabric show --json"))
    };
    let before = look();
    // The first start reads the changes, and the second the snapshot that the first has made.
    let _daemons = ENDINGS.map(|signal| {
        let daemon = restart(&fabric, signal);
        assert_eq!(look(), before);
        daemon
    });
}

#[test]
fn traffic_and_the_manager_go_on_and_nobody_gets_an_event() {
    let fabric = Fabric::new("two-spine", &["ibv_asyncwatch", "sminfo"]);
    let mut manager = fabric.manage("");
    let mut watch = Watch::of(fabric.on("node0003", "ibv_asyncwatch"));
    let program = fabric.sandbox.program("transfer");
    let [a, b] =
        ["node0002", "node0004"].map(|it| fabric.on(it, "").args([&program, "32767", "17"]));
    let mut connection = Connection::open(a, b);
    connection.exchange(1, 64);
    let _daemons = ENDINGS.map(|signal| {
        fabric.sandbox.signal_daemon(signal);
        connection.exchange(10, 40_000);
        let daemon = fabric.sandbox.start_daemon();
        wait_until("the three contexts to return", || {
            connection.exchange(2, 100_000);
            uhca(&fabric, "link show --json").matches("\"contexts\": 1").count() == 3
        });
        wait_for_master(&fabric);
        daemon
    });
    // One of the two has the connection's packets.
    for uplink in ["leaf01/3", "leaf01/4"] {
        for state in ["down", "up"] {
            fabric.cable(uplink, state);
            manager.wait_for_sweep();
            connection.exchange(2, 100_000);
            fabric.wait_active();
        }
    }
    fabric.cable("node0003/1", "down");
    watch.expect(Watch::ERR);
    connection.close();
    // It logs each trap at the level of errors, but with no error number.
    let log = manager.kill().stdout;
    assert!(!log.contains("ERR "), "{log}");
    assert_eq!(log.matches("Entering MASTER state").count(), 1, "{log}");
}

#[test]
fn a_late_consumer_is_brought_up_to_date_and_a_dead_manager_loses_its_port() {
    let fabric = Fabric::new("one-switch", &["ibv_asyncwatch", "smpquery"]);
    let manager = fabric.manage("");
    let mut watch = fabric.on("node0002", "ibv_asyncwatch").spawn();
    watch.wait_for("async event FD");
    watch.signal(Signal::SIGSTOP);
    fabric.sandbox.signal_daemon(Signal::SIGKILL);
    manager.kill();
    let _daemon = fabric.sandbox.start_daemon();
    fabric.cable("node0002/1", "down");
    watch.signal(Signal::SIGCONT);
    assert!(watch.next_line().contains(Watch::ERR));
    wait_until("IsSM to go", || !fabric.query("smpquery -D portinfo 0").stdout.contains("IsSM\n"));
}

#[test]
fn the_manager_sets_up_a_fabric_whose_last_changes_are_lost() {
    let fabric = Fabric::new("two-spine", &["sminfo"]);
    let loaded = fs::read_to_string(file(&fabric)).unwrap();
    let mut manager = fabric.manage("");
    let before = fabric.link_ends();
    fabric.sandbox.signal_daemon(Signal::SIGKILL);
    let mut saved = File::create(file(&fabric)).unwrap();
    writeln!(saved, "{loaded}\"gap\"").unwrap();
    let _daemon = fabric.sandbox.start_daemon();
    manager.wait_for_sweep();
    assert_eq!(fabric.wait_active(), before);
    fabric.on("node0004", "sminfo").succeed().assert_contains("SMINFO_MASTER");
}

#[test]
fn a_sweep_with_more_changes_than_are_appended_is_saved_whole() {
    let sandbox = Sandbox::new(&[]);
    let topology = sandbox.uhca(["fabric", "generate", "--hcas", "128"]).succeed().stdout;
    let fabric = Fabric::load(sandbox, &topology);
    let loaded = fs::read_to_string(file(&fabric)).unwrap();
    let _manager = fabric.manage("qos TRUE");
    // After a pause in the sweep, the last changes may follow the snapshot one by one.
    wait_until("a new snapshot with no gap after it", || {
        let saved = fs::read_to_string(file(&fabric)).unwrap();
        !saved.starts_with(&loaded) && !saved.lines().any(|line| line == "\"gap\"")
    });
    let before = uhca(&fabric, "fabric show --json");
    let _daemon = restart(&fabric, Signal::SIGKILL);
    assert_eq!(uhca(&fabric, "fabric show --json"), before);
}

#[test]
fn a_umad_file_keeps_its_agents_and_its_requests_time_out() {
    let fabric = Fabric::new("one-switch", &[]);
    fabric.manage("").kill();
    let program = fabric.sandbox.program("umad");
    let mut user = fabric.on("node0002", "").args([&program, "restart"]).spawn();
    user.wait_for("asked");
    fabric.sandbox.signal_daemon(Signal::SIGKILL);
    user.send_line("");
    user.wait_for("alone");
    let _daemon = fabric.sandbox.start_daemon();
    user.send_line("");
    user.wait_for("back");
    fabric.sandbox.signal_daemon(Signal::SIGKILL);
    uhca(&fabric, "stop");
    user.succeed().assert_contains("its daemon was stopped");
}

#[test]
fn the_file_goes_with_the_fabric_and_a_bad_one_is_set_aside() {
    let fabric = Fabric::new("one-switch", &[]);
    for ending in ["fabric unload", "stop"] {
        assert!(file(&fabric).exists());
        uhca(&fabric, ending);
        assert!(!file(&fabric).exists());
        uhca(&fabric, "fabric load fabric.topo");
    }
    fabric.sandbox.signal_daemon(Signal::SIGTERM);
    fs::write(file(&fabric), "{\"version\":2}\n").unwrap();
    let _daemon = fabric.sandbox.start_daemon();
    uhca(&fabric, "fabric load fabric.topo");
    let aside = file(&fabric).with_extension("jsonl.unread");
    assert_eq!(fs::read_to_string(aside).unwrap(), "{\"version\":2}\n");
}
