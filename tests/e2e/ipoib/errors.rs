//! Bad packets, unregistered memory and bad command lines.

use uhca_tests::ipoib::{Interface, Node, Rig};
use uhca_tests::{Cmd, Process, wait_until};

/// An IPoIB header, and an ICMP echo reply from 10.0.0.2 to 10.0.0.3.
const GOOD: &str = "080000004500001c00000000400166dd0a0000020a0000030000ffff00000000";

/// Starts tests/programs/ipoib_sender.c on node0002, aimed at an interface of node0003.
fn sender(rig: &Rig, target: &Interface) -> Process {
    let [lid] = rig.fabric.lids(["node0003"]);
    let program = rig.fabric.sandbox.program("ipoib_sender");
    rig.fabric.on("node0002", "").args([program, lid.to_string(), target.qpn().to_string()]).spawn()
}

fn send(sender: &mut Process, memory: &str, packet: &str) -> String {
    sender.send_line(&format!("{memory} {packet}"));
    sender.next_line()
}

/// Sends a good packet, and returns how many IPv4 packets the host has had up to and with it.
#[track_caller]
fn delivered(sender: &mut Process, node: &Node) -> u64 {
    let count = |name: &str| {
        let counters = node.command(&format!("nstat -asz --json {name}")).succeed().json();
        counters["kernel"][name].as_u64().expect("a counter")
    };
    let echo_request = GOOD.replace("0000ffff", "0800f7ff");
    assert_eq!(send(sender, "registered", &echo_request), "success");
    wait_until("the good packet", || count("IcmpInEchos") > 0);
    count("IpInReceives")
}

#[test]
fn malformed_packets_are_dropped_and_counted() {
    let rig = Rig::new(&["nstat"]);
    let (node, mut interface) = rig.host(3);
    let mut sender = sender(&rig, &interface);
    let ipv6 = |payload: &str| {
        format!("86dd000060000000{:04x}3aff{}{payload}", payload.len() / 2, "00".repeat(32))
    };
    let malformed = [
        ("nothing", String::new()),
        ("half a header", "0800".into()),
        ("only a header", "08000000".into()),
        ("IPv4 cut short", GOOD[..GOOD.len() - 2].into()),
        ("IPv4 with a header of 16 bytes", GOOD.replace("4500001c", "4400001c")),
        ("IPv4 as IPv6", GOOD.replacen("0800", "86dd", 1)),
        ("ARP cut short", "080600000020080014040001".into()),
        ("Ethernet's ARP", format!("080600000001080006040001{}", "00".repeat(48))),
        ("a solicitation with a wrong checksum", ipv6(&format!("87{}", "00".repeat(23)))),
        ("an option of no length", ipv6("850079b5000000000100000000000000")),
    ];
    for (count, (what, packet)) in (1..).zip(malformed) {
        assert_eq!(send(&mut sender, "registered", &packet), "success");
        wait_until(what, || interface.dropped()["malformed"] == count);
    }
    send(&mut sender, "registered", &GOOD.replacen("0800", "88b5", 1));
    assert_eq!(delivered(&mut sender, &node), 1);
    assert_eq!(interface.dropped()["unknown_protocol"], 1);
    assert_eq!(rig.fabric.sandbox.counter("local_protection_errors"), 0);
}

#[test]
fn a_header_outside_every_region_is_caught() {
    let rig = Rig::new(&["nstat"]);
    let (node, interface) = rig.host(3);
    let mut sender = sender(&rig, &interface);
    assert_eq!(send(&mut sender, "registered", GOOD), "success");
    assert_eq!(rig.fabric.sandbox.counter("local_protection_errors"), 0);
    assert_eq!(send(&mut sender, "stray", GOOD), "local protection error");
    assert_eq!(rig.fabric.sandbox.counter("local_protection_errors"), 1);
    assert_eq!(delivered(&mut sender, &node), 2);
    interface.stop();
}

#[test]
fn each_refusal_names_its_cause() {
    let rig = Rig::new(&[]);
    let (node, interface) = rig.host(2);
    let refused = |command: Cmd, status: i32, cause: &str| {
        let output = command.output();
        assert!(output.status.code() == Some(status) && output.stderr.contains(cause), "{output}");
    };
    for name in ["", "a b", "a/b", "ib%d", "..", "sixteen-letters-"] {
        refused(node.ipoib("--pkey 0x10").arg(name), 1, "cannot name an interface");
    }
    for name in ["ib0", "lo"] {
        refused(node.ipoib("--pkey 0x10").arg(name), 1, "already; choose another name");
    }
    for port in [0, 2] {
        refused(node.ipoib(&format!("--port {port} ib1")), 1, &format!("has no port {port}"));
    }
    refused(node.ipoib("--pkey 0x8000 ib1"), 2, "a P_Key is");
    refused(node.command("uhca ipoib --node nowhere ib1"), 1, "nowhere");
    let powerless = "setpriv --bounding-set=-all --inh-caps=-all uhca ipoib --node node0004 ib1";
    refused(node.command(powerless), 1, "no right to make an interface");

    node.ip("link delete ib0");
    let output = interface.process.finish();
    assert_eq!(output.assert_contains("the interface has been deleted").status.code(), Some(1));
}
