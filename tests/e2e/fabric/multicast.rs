//! Multicast follows the switches' tables, which follow the joins.

use uhca_tests::{Fabric, Process, wait_until};

use super::values::number;

/// That of IPoIB's broadcast group, which opensm makes by itself.
const MLID: u16 = 0xc000;
const GROUP_QPN: u32 = 0xff_ffff;

/// A process of tests/programs/lid_datagrams.c.
struct Station {
    process: Process,
    /// Its LID and QP number.
    address: String,
}

impl Station {
    fn start(fabric: &Fabric, node: &str) -> Self {
        let program = fabric.sandbox.program("lid_datagrams");
        let mut process = fabric.on(node, "").args([program, MLID.to_string()]).spawn();
        let address = process.wait_for("address").replace("address ", "");
        Self { process, address }
    }

    fn ask(&mut self, line: &str) -> String {
        self.process.send_line(line);
        self.process.next_line()
    }
}

#[test]
fn a_datagram_reaches_the_ports_that_have_joined() {
    let fabric = Fabric::new("two-spine", &["ibroute"]);
    let manager = fabric.manage("");
    let [source, last] = fabric.lids(["node0001", "node0004"]);
    let switches = fabric.lids(["leaf01", "leaf02", "spine01", "spine02"]);
    let manage = fabric.sandbox.program("manage");
    // Waits until the switches' tables have that many ports in the group.
    let change = |verb: &str, nodes: &[&str], ports: usize| {
        for node in nodes {
            let answer = fabric.on(node, "").args([&manage, verb]).succeed();
            assert!(verb == "leave" || answer.field("mlid") == MLID.to_string(), "{answer}");
        }
        let marks = |lid| {
            let table = fabric.query(&format!("ibroute --Multicast {lid} {MLID} {MLID}")).stdout;
            let rows = table.lines().filter_map(|line| line.strip_prefix("0xc000"));
            rows.map(|row| row.matches('x').count()).sum::<usize>()
        };
        wait_until("the multicast tables", || switches.map(marks).iter().sum::<usize>() == ports);
    };
    let mut sender = Station::start(&fabric, "node0001");
    let mut others = ["node0002", "node0003", "node0004"].map(|node| Station::start(&fabric, node));
    // Every QP is attached. A later unicast shows who got nothing.
    let mut broadcast = |word: &str, hears: [bool; 3]| {
        assert_eq!(sender.ask(&format!("send {MLID} {GROUP_QPN} {word}")), "sent");
        for (station, hears) in others.iter_mut().zip(hears) {
            if hears {
                assert_eq!(station.ask("recv"), format!("{word} from {source} to the group"));
            }
            assert_eq!(sender.ask(&format!("send {} later", station.address)), "sent");
            assert_eq!(station.ask("recv"), format!("later from {source}"));
        }
    };

    broadcast("unjoined", [false; 3]);
    change("join", &["node0001", "node0002", "node0004"], 7);
    broadcast("joined", [true, false, true]);
    change("leave", &["node0002"], 6);
    broadcast("left", [false, false, true]);
    let counters = fabric.query(&format!("perfquery --extended {last} 1"));
    assert_eq!(number(&counters, "PortMulticastRcvPkts"), 2);

    // A lossy cable takes the copy of the member behind it, and no other.
    change("join", &["node0002"], 7);
    let inject = |fault: &str| {
        fabric.sandbox.uhca(["inject", "cable", "node0004/1"]).args(fault.split(' ')).succeed()
    };
    for (fault, word) in [("--loss 100% --only data", "lost"), ("--clear", "found")] {
        inject(fault);
        assert_eq!(sender.ask(&format!("send {MLID} {GROUP_QPN} {word}")), "sent");
        assert_eq!(others[0].ask("recv"), format!("{word} from {source} to the group"));
    }
    assert_eq!(others[2].ask("recv"), format!("found from {source} to the group"));
    assert_eq!(number(&fabric.query(&format!("perfquery {last} 1")), "PortRcvErrors"), 1);
    manager.kill_without_errors();
}
