//! Verbs traffic by LID, between the leaves of two-spine.

use uhca_tests::{Connection, Fabric, Pair, Signal, all_cores, wait_until};

use super::values::{counter, exit_port, number};

pub const DEFAULT_PARTITION: u16 = 0x7fff;
/// Codes of the ACK timeout, which a send survives seven times: 17 ms, and 4 s.
pub const SHORT_ACK_TIMEOUT: u8 = 12;
pub const LONG_ACK_TIMEOUT: u8 = 20;

/// Connects tests/programs/transfer.c on two nodes, each in a partition.
pub fn connect(fabric: &Fabric, ends: [(&str, u16); 2], timeout: u8) -> Connection {
    let program = fabric.sandbox.program("transfer");
    let [a, b] = ends.map(|(node, partition)| {
        fabric.on(node, "").args([&program, &partition.to_string(), &timeout.to_string()])
    });
    Connection::open(a, b)
}

fn across(fabric: &Fabric, timeout: u8) -> Connection {
    connect(fabric, ["node0002", "node0004"].map(|node| (node, DEFAULT_PARTITION)), timeout)
}

#[test]
fn stock_programs_run_by_lid() {
    let fabric = Fabric::new("two-spine", &["ibv_rc_pingpong", "ib_send_bw"]);
    let _manager = fabric.manage("");
    let [lid] = fabric.lids(["node0004"]);
    let _cores = all_cores();
    let client_of = |line: &str| {
        let [server, client] = ["node0004", "node0001"].map(|node| fabric.on(node, line));
        Pair::start(server, client, "127.0.0.1").succeed().1
    };
    for kind in ["rc", "uc", "ud", "srq"] {
        let output = client_of(&format!("ibv_{kind}_pingpong -c -n 100"));
        output.assert_contains(&format!("remote address: LID {lid:#06x}"));
        output.assert_contains("100 iters in");
    }
    for (test, size) in
        [("send_bw", 4096), ("write_bw", 65536), ("read_lat", 64), ("atomic_lat", 8)]
    {
        let size_option = if test == "atomic_lat" { String::new() } else { format!("-s {size}") };
        let output = client_of(&format!("ib_{test} -F -n 100 {size_option}"));
        output.assert_contains(&format!("remote address: LID {lid:#04x}"));
        let start = [size.to_string(), "100".into()];
        let is_result = |line: &str| line.split_whitespace().take(2).eq(&start);
        assert!(output.stdout.lines().any(is_result), "{output}");
    }
}

#[test]
fn a_transfer_outlives_the_cable_under_it() {
    const HALF: &str = "20 200000";
    let fabric = Fabric::new("two-spine", &["ibroute"]);
    let mut manager = fabric.manage("");
    let [leaf, target] = fabric.lids(["leaf01", "node0004"]);
    let uplink = exit_port(&fabric, leaf, target);
    let mut connection = across(&fabric, 17);
    let [sender, receiver] = &mut connection.ends;
    sender.send_line("send 40 200000");
    receiver.send_line(&format!("recv {HALF}"));
    assert_eq!(receiver.next_line(), "status success");

    // The manager is held back until the transfer has run into the gap.
    manager.process.signal(Signal::SIGSTOP);
    fabric.cable(&format!("leaf01/{uplink}"), "down");
    receiver.send_line(&format!("recv {HALF}"));
    wait_until("a lost packet", || counter(&fabric, leaf, uplink, "PortXmitDiscards") > 0);
    manager.process.signal(Signal::SIGCONT);

    assert_eq!([receiver.next_line(), sender.next_line()], ["status success"; 2]);
    assert_eq!(exit_port(&fabric, leaf, target), if uplink == 3 { 4 } else { 3 });
    connection.close();
}

#[test]
fn traffic_goes_where_the_forwarding_tables_lead() {
    let fabric = Fabric::new("two-spine", &["ibroute"]);
    let _manager = fabric.manage("");
    let [leaf, target] = fabric.lids(["leaf02", "node0004"]);
    let manage = fabric.sandbox.program("manage");
    let route = |port: u8| {
        let arguments = format!("route {leaf} {target} {port}");
        fabric.on(Fabric::FIRST, "").arg(&manage).args(arguments.split(' ')).succeed();
    };
    let mut lasting = across(&fabric, LONG_ACK_TIMEOUT);
    // Long enough to be lent, were the way open.
    lasting.exchange(2, 100_000);
    // No route, another HCA, a port without a cable, and back up in a circle.
    for port in [255, 1, 5, 3] {
        let mut connection = across(&fabric, SHORT_ACK_TIMEOUT);
        route(port);
        connection.ends[1].send_line("recv 1 100000");
        connection.ends[0].send_line("send 1 100000");
        let status = connection.ends[0].next_line();
        assert_eq!(status, "status transport retry counter exceeded", "by port {port}");
    }
    route(2);
    lasting.exchange(2, 100_000);
    lasting.close();
}

#[test]
fn perfquery_counts_the_traffic_along_its_way() {
    const MESSAGES: u32 = 8;
    const SIZE: u32 = 1 << 18;
    const BYTES: u64 = (MESSAGES * SIZE) as u64;
    const PACKETS: u64 = BYTES / 1024;
    let fabric = Fabric::new("two-spine", &["ib_write_bw"]);
    let _manager = fabric.manage("");
    let [source, bystander, target, near, far, spine01, spine02] =
        fabric.lids(["node0002", "node0003", "node0004", "leaf01", "leaf02", "spine01", "spine02"]);
    let uplink = exit_port(&fabric, near, target);
    let [spine, idle_spine] = if uplink == 3 { [spine01, spine02] } else { [spine02, spine01] };
    let counted = |lid: u16, port: u8, side: &str| {
        let output = fabric.query(&format!("perfquery --extended {lid} {port}"));
        let [words, packets] =
            ["Data", "Pkts"].map(|it| number(&output, &format!("Port{side}{it}")));
        (4 * words, packets)
    };
    // Headers and management datagrams come on top.
    let expect_transfer = |lid, port, side| {
        let (bytes, packets) = counted(lid, port, side);
        assert!((BYTES..BYTES * 11 / 10).contains(&bytes), "{side} {lid}/{port}: {bytes} bytes");
        assert!((PACKETS..PACKETS * 5 / 4).contains(&packets), "{side} {lid}/{port}: {packets}");
    };

    // A write waits for no receive, so with a long timeout nothing is sent twice.
    let line = format!("ib_write_bw -F -m 1024 -u {LONG_ACK_TIMEOUT} -n {MESSAGES} -s {SIZE}");
    Pair::start(fabric.on("node0004", &line), fabric.on("node0002", &line), "127.0.0.1").succeed();
    for (lid, port) in [(source, 1), (near, uplink), (spine, 2), (far, 2)] {
        expect_transfer(lid, port, "Xmit");
    }
    for (lid, port) in [(near, 2), (spine, 1), (far, uplink), (target, 1)] {
        expect_transfer(lid, port, "Rcv");
    }
    fabric.query(&format!("perfquery --extended --Reset_only {target} 1"));
    for (lid, port) in [(bystander, 1), (idle_spine, 1), (source, 1), (target, 1)] {
        assert!(counted(lid, port, "Rcv").0 < BYTES / 10, "{lid}/{port}");
    }

    // Nor do the counts wait for the programs to end.
    let mut connection = across(&fabric, LONG_ACK_TIMEOUT);
    connection.exchange(MESSAGES, SIZE);
    assert!(counted(target, 1, "Rcv").0 >= BYTES);
    connection.close();
}
