//! `AF_IB` addresses and path records, on InfiniBand with no IPoIB.

use uhca_tests::{
    Cable, Cmd, Fabric, Host, Manager, Process, Sandbox, Signal, all_cores, wait_until,
};

const STOCK: [&str; 6] = ["ucmatose", "udaddy", "rstream", "riostream", "ibaddr", "saquery"];

/// Two-spine under opensm, with a second partition.
pub(super) fn managed() -> (Fabric, Manager) {
    let fabric = Fabric::new("two-spine", &STOCK);
    fabric.sandbox.write("partitions.conf", "Default=0x7fff : ALL=full;\nblue=0x10 : ALL=full;\n");
    let manager = fabric.manage("");
    (fabric, manager)
}

/// Runs `ibaddr`, and gives the port's GID.
pub(super) fn gid(ibaddr: Cmd) -> String {
    ibaddr.succeed().stdout.split_whitespace().nth(1).unwrap().to_owned()
}

/// Runs a stock program on both ends. `host` has the server's HCA, under the name `device`.
fn transfer(
    program: &str,
    gid: &str,
    (host, device): (&Host, &str),
    [server, client]: [&dyn Fn(&str) -> Cmd; 2],
) {
    let _cores = all_cores();
    let common = format!("{program} -f gid -C 10 -S 1000");
    let listener = server(&format!("{common} -b {gid}")).spawn();
    host.uhca(["wait", "listener", device]).succeed();
    let caller = client(&format!("{common} -s {gid}")).succeed();
    let proof =
        if program.contains("stream") { "custom    1000    10" } else { "data transfers complete" };
    for side in [caller, listener.succeed()] {
        side.assert_contains(proof);
        assert_eq!(side.stderr, "", "{side}");
    }
}

#[test]
fn stock_programs_connect_by_gid() {
    let (fabric, _manager) = managed();
    let [client, server] = ["node0002", "node0003"].map(|node| {
        let fabric = &fabric;
        move |line: &str| fabric.on(node, line)
    });
    // The HCA is a device only while a program is on it.
    let mut holder = server("cat").spawn();
    assert_eq!(holder.ask("ready"), "ready");
    let gid = gid(server("ibaddr"));
    for program in ["ucmatose", "ucmatose -P ib", "udaddy", "rstream -I 1", "riostream -I 1"] {
        transfer(program, &gid, (&fabric.sandbox, "uhca_ib2"), [&server, &client]);
    }
}

#[test]
fn a_route_is_the_administrators_or_the_programs_own() {
    let (fabric, mut manager) = managed();
    let program = fabric.sandbox.program("cm_path");
    let play =
        |scene: &str, address: &str| fabric.on("node0002", "").args([&program, scene, address]);
    let [own, peer] = ["node0002", "node0003"].map(|node| gid(fabric.on(node, "ibaddr")));
    let [slid, dlid] = fabric.lids(["node0002", "node0003"]);
    for pkey in ["0xffff", "0x8010"] {
        let ours = play("path", &format!("gid={peer}/{pkey}")).succeed();
        let theirs = fabric.query(&format!("saquery PR --slid {slid} --dlid {dlid} --pkey {pkey}"));
        let fields = theirs.stdout.lines().filter_map(|line| line.trim().split_once('.'));
        let fields: Vec<_> =
            fields.map(|(name, rest)| format!("{name} {}", rest.trim_matches('.'))).collect();
        assert_eq!(ours.stdout.lines().count(), 9, "{ours}");
        assert!(
            ours.stdout.lines().all(|line| fields.iter().any(|it| it == line)),
            "{ours}{theirs}"
        );
    }
    play("own", &format!("gid={own}/0x8010")).succeed();
    let unknown = play("lost", "gid=fe80::99").env("MILLIS", "5000").succeed();
    assert_eq!(unknown.stdout, "RDMA_CM_EVENT_ROUTE_ERROR -22\n");
    manager.process.signal(Signal::SIGSTOP);
    let unanswered = play("lost", &format!("gid={peer}")).env("MILLIS", "100").succeed();
    assert_eq!(unanswered.stdout, "RDMA_CM_EVENT_ROUTE_ERROR -110\n");
    manager.kill();
}

#[test]
fn an_ethernet_port_takes_a_path_record_but_no_gid() {
    let sandbox = Sandbox::isolated(&[]);
    let program = sandbox.program("cm_path");
    sandbox.run([&program, "own", "127.0.0.1"]).succeed();
    sandbox.run([&program, "ethernet", "gid=::ffff:127.0.0.1"]).succeed();
}

#[track_caller]
fn expect(peer: &mut Process, line: &str, answer: &str) {
    assert_eq!(peer.ask(line), answer, "{line}");
}

#[test]
fn ids_with_gids_are_listed_meet_faults_and_outlast_the_daemon() {
    let (fabric, _manager) = managed();
    let sandbox = &fabric.sandbox;
    let uhca = |line: &str| sandbox.uhca(line.split(' ')).succeed();
    let gid = gid(fabric.on("node0003", "ibaddr"));
    let driven = [sandbox.program("cm_driven"), format!("gid={gid}/0x8010")];
    let [mut client, mut server] =
        ["node0002", "node0003"].map(|node| fabric.on(node, "").args(&driven).spawn());
    expect(&mut server, "listen", "0");
    expect(&mut client, "dial", "0");
    uhca(&format!("inject connection uhca_ib1 --reject --peer {gid}"));
    expect(&mut client, "connect", "0");
    expect(&mut client, "event", "REJECTED 28");
    expect(&mut client, "destroy", "0");
    expect(&mut client, "dial", "0");

    sandbox.signal_daemon(Signal::SIGKILL);
    let _daemon = sandbox.start_daemon();
    expect(&mut client, "connect", "0");
    expect(&mut server, "event", "CONNECT_REQUEST 0");
    expect(&mut server, "accept", "0");
    for side in [&mut client, &mut server] {
        expect(side, "event", "ESTABLISHED 0");
    }
    uhca_tests::require(&["rdma"]);
    let listed = fabric.on("node0003", "rdma resource show cm_id").succeed();
    listed
        .assert_contains("state LISTEN")
        .assert_contains("state CONNECT")
        .assert_contains(&format!("{gid}:7471"));
    let own = uhca("resource show cm_id link uhca_ib2");
    for state in ["LISTEN", "CONNECT"] {
        own.assert_contains(&format!("state {state} ps TCP family ib src-addr [{gid}]:7471"));
    }
    let own = uhca(&format!("resource show pid {} --json", client.pid())).json();
    let [id] = &own["cm_ids"].as_array().unwrap()[..] else { panic!("{own}") };
    assert_eq!(id["dst_addr"], format!("[{gid}]:7471"));
    assert_eq!(id["lqpn"], own["processes"][0]["qps"][0]["lqpn"]);
    uhca("inject connection uhca_ib2 --cut");
    for side in [&mut client, &mut server] {
        expect(side, "event", "DISCONNECTED 0");
    }
}

#[test]
fn a_drivers_ports_connect_by_gid_and_take_an_alternate_path() {
    let first = Sandbox::isolated(&[&STOCK[..], &["opensm"]].concat());
    let second = first.add_host();
    let cable = Cable::new(&first, "cable");
    let wait_for = |host: &Host, state: &str| {
        wait_until(state, || host.uhca(["link", "show", "uhca0"]).succeed().stdout.contains(state));
    };
    for host in [&*first, &second] {
        cable.link_add(host, "uhca0", "mode infiniband").succeed();
    }
    wait_for(&first, "INIT");
    first.write("partitions.conf", "Default=0x7fff : ALL=full;\n");
    let mut manager = Manager::start(&first, first.run(["opensm"]), "");
    manager.wait_for_sweep();
    wait_for(&second, "ACTIVE");
    let [server, client] =
        [&*first, &second].map(|host| move |line: &str| host.run(line.split_whitespace()));
    let gid = gid(server("ibaddr"));
    for program in ["ucmatose", "udaddy"] {
        transfer(program, &gid, (&first, "uhca0"), [&server, &client]);
    }
    first.run([first.program("cm_alternate"), format!("gid={gid}")]).succeed();
}
