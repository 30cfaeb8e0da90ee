//! rdma_cm over the fabric, with the addresses of the interfaces.

use nix::errno::Errno;
use uhca_tests::ipoib::{Node, Rig};
use uhca_tests::{Output, Process, Signal, cm_pair};

const PARTITIONS: &str = "Default=0x7fff, ipoib : ALL=full;\nblue=0x10, ipoib : ALL=full;\n";

/// Runs a program on two nodes, with options that both have and options of each.
#[track_caller]
fn pair(common: &str, server: (&Node, &str), client: (&Node, &str)) -> [Output; 2] {
    let [server, client] = [server, client].map(|(node, own)| node.run(&format!("{common} {own}")));
    cm_pair(server, client).into()
}

#[track_caller]
fn rping(server: &Node, listen: &str, client: &Node, address: &str) {
    let (listen, address) = (format!("-s -a {listen}"), format!("-c -a {address}"));
    for side in pair("rping -v -V -C 20 -S 5000", (server, &listen), (client, &address)) {
        assert_eq!(side.stdout.matches("ping data: rdma-ping-").count(), 20, "{side}");
    }
}

/// On the default partition of node0002 and node0003, or on a child.
fn stock_programs(options: &str) {
    let programs = ["rping", "ucmatose", "udaddy", "ib_write_bw", "ib_send_lat"];
    let rig = Rig::partitioned(&programs, PARTITIONS);
    let [client, server] = [2, 3].map(|number| rig.node(number));
    let interfaces = [&client, &server].map(|node| node.interface("ib0", 0, options));
    rping(&server, "0.0.0.0", &client, "10.0.0.3");
    rping(&server, "fd00::3", &client, "fd00::3");
    for program in ["ucmatose", "udaddy"] {
        let common = format!("{program} -C 10 -S 1000");
        for side in pair(&common, (&server, "-b 10.0.0.3"), (&client, "-s 10.0.0.3")) {
            side.assert_contains("data transfers complete").assert_contains("return status 0");
        }
    }
    for (program, size) in [("ib_write_bw", "65536"), ("ib_send_lat", "2")] {
        let common = format!("{program} -R -F -n 20");
        let [_, report] = pair(&common, (&server, ""), (&client, "10.0.0.3"));
        report.assert_contains("rdma_cm QPs\t : ON").assert_contains("Link type       : IB");
        let is_result = |line: &str| line.split_whitespace().take(2).eq([size, "20"]);
        assert!(report.stdout.lines().any(is_result), "{report}");
    }
    rig.finish(interfaces);
}

#[test]
fn stock_programs_connect() {
    stock_programs("");
}

#[test]
fn stock_programs_connect_in_a_child_partition() {
    stock_programs("--pkey 0x10");
}

/// Starts a scene of tests/programs/cm_peer.c.
fn peer(rig: &Rig, node: &Node, scene: &str, address: &str) -> Process {
    node.run("").args([&rig.fabric.sandbox.program("cm_peer"), scene, address]).spawn()
}

#[track_caller]
fn expect(peer: &mut Process, events: &[&str]) {
    events.iter().for_each(|event| assert_eq!(peer.next_line(), *event));
}

#[track_caller]
fn serve(rig: &Rig, node: &Node, address: &str) -> Process {
    let mut server = peer(rig, node, "serve", address);
    expect(&mut server, &["listening"]);
    server
}

#[track_caller]
fn dial(rig: &Rig, node: &Node, address: &str, outcome: &str) -> Process {
    let mut client = peer(rig, node, "call", address);
    expect(&mut client, &["ADDR_RESOLVED 0", "ROUTE_RESOLVED 0", outcome]);
    client
}

#[track_caller]
fn expect_unresolved(mut client: Process, errno: Errno) {
    expect(&mut client, &[&format!("ADDR_ERROR -{}", errno as i32)]);
}

#[test]
fn each_node_has_its_own_ports() {
    let rig = Rig::new(&[]);
    let [(a, _a), (b, _b), (c, _c)] = [2, 3, 4].map(|number| rig.host(number));
    let sandbox = &rig.fabric.sandbox;
    let mut on_ethernet =
        sandbox.uhca(["run", &sandbox.program("cm_peer"), "serve", "0.0.0.0"]).spawn();
    expect(&mut on_ethernet, &["listening"]);
    let [mut on_a, mut on_b] = [&a, &b].map(|node| serve(&rig, node, "0.0.0.0"));
    // 8 is "invalid service ID".
    dial(&rig, &a, "10.0.0.4", "REJECTED 8");
    dial(&rig, &c, "127.0.0.1", "REJECTED 8");
    for (node, address) in [(&c, "10.0.0.2"), (&a, "10.0.0.2"), (&a, "127.0.0.1")] {
        let client = dial(&rig, node, address, "ESTABLISHED 0");
        expect(&mut on_a, &["CONNECT_REQUEST 0", "ESTABLISHED 0"]);
        drop(client);
        expect(&mut on_a, &["DISCONNECTED 0"]);
    }
    let _client = dial(&rig, &c, "10.0.0.3", "ESTABLISHED 0");
    expect(&mut on_b, &["CONNECT_REQUEST 0", "ESTABLISHED 0"]);
}

#[test]
fn a_route_has_the_path_record_that_the_administrator_gives() {
    let rig = Rig::partitioned(&["saquery"], PARTITIONS);
    let [a, b] = [2, 3].map(|number| rig.node(number));
    let _interfaces = [&a, &b]
        .map(|node| [node.interface("ib0", 0, ""), node.interface("blue", 1, "--pkey 0x10")]);
    let [slid, dlid] = rig.fabric.lids(["node0002", "node0003"]);
    for (address, pkey) in [("10.0.0.3", "0xffff"), ("10.0.1.3", "0x8010")] {
        let ours = a.run("").args([&rig.fabric.sandbox.program("cm_path"), "path", address]);
        let ours = ours.succeed();
        let query = format!("saquery PR --slid {slid} --dlid {dlid} --pkey {pkey}");
        let theirs = rig.fabric.query(&query);
        let fields = theirs.stdout.lines().filter_map(|line| line.trim().split_once('.'));
        let fields: Vec<_> =
            fields.map(|(name, rest)| format!("{name} {}", rest.trim_matches('.'))).collect();
        assert_eq!(ours.stdout.lines().count(), 9, "{ours}");
        for line in ours.stdout.lines() {
            assert!(fields.iter().any(|field| field == line), "{line}: {theirs}");
        }
    }
}

#[test]
fn an_address_resolves_only_within_its_partition_and_while_it_is_there() {
    let rig = Rig::partitioned(&[], PARTITIONS);
    let ((a, _a), (b, _b), c) = (rig.host(2), rig.host(3), rig.node(4));
    expect_unresolved(peer(&rig, &c, "call", "10.0.0.3"), Errno::ENETUNREACH);
    let _c = c.interface("blue", 0, "--pkey 0x10");
    let mut server = serve(&rig, &b, "10.0.0.3");
    b.ip("address flush dev ib0");
    expect(&mut server, &["ADDR_CHANGE 0"]);
    let clients = ["10.0.0.3", "10.0.0.4"].map(|address| peer(&rig, &a, "call", address));
    clients.into_iter().for_each(|client| expect_unresolved(client, Errno::ETIMEDOUT));
    b.ip("address add 10.0.0.3/24 dev ib0");
    dial(&rig, &a, "10.0.0.3", "ESTABLISHED 0");
}

#[test]
fn a_datagram_is_lost_while_the_spines_are_cut_off_and_sent_again() {
    let mut rig = Rig::new(&[]);
    let [(a, _a), (b, _b), (c, _c)] = [2, 3, 4].map(|number| rig.host(number));
    let mut server = serve(&rig, &b, "0.0.0.0");
    let mut far = dial(&rig, &a, "10.0.0.3", "ESTABLISHED 0");
    expect(&mut server, &["CONNECT_REQUEST 0", "ESTABLISHED 0"]);
    ["leaf01/3", "leaf01/4"].iter().for_each(|port| rig.fabric.cable(port, "down"));
    far.signal(Signal::SIGKILL);
    far.finish();
    // A DREQ that had got through would come before this neighbour's request.
    let _near = dial(&rig, &c, "10.0.0.3", "ESTABLISHED 0");
    expect(&mut server, &["CONNECT_REQUEST 0", "ESTABLISHED 0"]);
    ["leaf01/3", "leaf01/4"].iter().for_each(|port| rig.fabric.cable(port, "up"));
    rig.manager.sweep();
    expect(&mut server, &["DISCONNECTED 0"]);
}

#[test]
fn an_id_outlasts_its_interface_and_ends_with_the_fabric() {
    let rig = Rig::new(&[]);
    let [(a, _a), (b, interface)] = [2, 3].map(|number| rig.host(number));
    let mut server = serve(&rig, &b, "0.0.0.0");
    let mut client = dial(&rig, &a, "10.0.0.3", "ESTABLISHED 0");
    expect(&mut server, &["CONNECT_REQUEST 0", "ESTABLISHED 0"]);
    interface.stop();
    expect(&mut server, &["ADDR_CHANGE 0"]);
    rig.fabric.sandbox.uhca(["fabric", "unload"]).succeed();
    [&mut server, &mut client].into_iter().for_each(|side| expect(side, &["DEVICE_REMOVAL 0"]));
}

#[test]
fn an_interface_outlasts_the_daemon_until_that_is_stopped() {
    let rig = Rig::new(&[]);
    let sandbox = &rig.fabric.sandbox;
    let [(a, first), (b, second)] = [2, 3].map(|number| rig.host(number));
    a.reach("10.0.0.3");
    sandbox.signal_daemon(Signal::SIGKILL);
    // Only the daemon knows this group's members, and the wait for it must not stop the next packet.
    a.command("ping -n -c 1 -W 0.1 ff02::1%ib0").output();
    a.command("ping -n -c 1 10.0.0.3").succeed();
    let _daemon = sandbox.start_daemon();
    b.command("ping -n -c 1 10.0.0.2").succeed();
    let (c, _c) = rig.host(4);
    c.reach("10.0.0.3");
    let _server = serve(&rig, &b, "0.0.0.0");
    dial(&rig, &c, "10.0.0.3", "ESTABLISHED 0");
    sandbox.uhca(["stop"]).succeed();
    for interface in [first, second] {
        let output = interface.process.finish();
        assert_eq!(output.assert_contains("the HCA has gone").status.code(), Some(1));
    }
}

#[test]
fn a_port_has_one_interface_in_a_partition() {
    let rig = Rig::new(&[]);
    let [(a, first), (b, _b)] = [2, 3].map(|number| rig.host(number));
    let refused = a.ipoib("--pkey 0x7fff ib1").output();
    let reason = r#"port 1 already has the interface "ib0" with the P_Key 0xffff"#;
    assert!(!refused.status.success() && refused.stderr.contains(reason), "{refused}");
    b.reach("10.0.0.2");
    first.stop();
    let _second = a.interface("ib1", 0, "");
    dial(&rig, &b, "10.0.0.2", "REJECTED 8");
}

#[test]
fn listeners_and_connections_outlast_the_daemon() {
    let rig = Rig::new(&[]);
    let [(a, _a), (b, _b)] = [2, 3].map(|number| rig.host(number));
    let (sandbox, mut server) = (&rig.fabric.sandbox, serve(&rig, &b, "10.0.0.3"));
    let connect = |server: &mut Process| {
        let client = dial(&rig, &a, "10.0.0.3", "ESTABLISHED 0");
        expect(server, &["CONNECT_REQUEST 0", "ESTABLISHED 0"]);
        client
    };
    let [first, second] = [(); 2].map(|()| connect(&mut server));
    sandbox.signal_daemon(Signal::SIGKILL);
    drop(first);
    let _daemon = sandbox.start_daemon();
    expect(&mut server, &["DISCONNECTED 0"]);
    drop(second);
    expect(&mut server, &["DISCONNECTED 0"]);
    connect(&mut server);
}
