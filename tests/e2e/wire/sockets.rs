//! Who has the UDP port, and when.

use std::collections::BTreeSet;

use uhca_tests::{Connection, Host, Sandbox, Signal, all_cores, cm_pair, wait_until};

use super::rig::{Crowd, IPV4, NETDEV, Rig, peer, udp_socket};

fn udp_ports(host: &Host) -> BTreeSet<u16> {
    let table = host.command(["ss", "-Huan"]).succeed().stdout;
    let port = |line: &str| line.split_whitespace().nth(3)?.rsplit_once(':')?.1.parse().ok();
    table.lines().map(|line| port(line).expect("a local port")).collect()
}

#[test]
fn many_processes_share_a_device_and_need_no_daemon_for_their_packets() {
    let rig = Rig::new(&[], IPV4);
    let _cores = all_cores();
    let mut crowd = Crowd::connect(&rig, 256);
    rig.hosts().into_iter().for_each(|host| host.signal_daemon(Signal::SIGSTOP));
    crowd.exchange();
    rig.hosts().into_iter().for_each(|host| host.signal_daemon(Signal::SIGCONT));
    // A batch that held packets for several processes would have gone to the first of them.
    assert_eq!(rig.a.counter("dropped_unknown_qp"), 0);
    crowd.close();
}

#[test]
fn a_taken_port_is_named_and_another_can_be_set() {
    let rig = Rig::new(&["ss"], IPV4);
    let _holder = udp_socket(&rig.a, "0.0.0.0", 4791);
    let mut refused = peer(&rig.a, NETDEV, "rc", IPV4[0]).spawn();
    refused.wait_for("address");
    refused.send_line(&format!("address {} 17 0 0", IPV4[1]));
    let output = refused.finish();
    assert!(!output.status.success(), "{output}");
    output.assert_contains("UDP port 4791 is taken on \"v0\"").assert_contains("UHCA_UDP_PORT");

    // The setting is the daemon's.
    rig.a.signal_daemon(Signal::SIGTERM);
    let mut connection = rig.connect_with(IPV4, |end| end.env("UHCA_UDP_PORT", "14791"));
    connection.exchange(2, 5000);
    let ports = udp_ports(&rig.b);
    assert!(ports.contains(&14791) && !ports.contains(&4791), "{ports:?}");
    connection.close();
}

#[test]
fn programs_that_keep_to_loopback_open_no_udp_port() {
    let sandbox = Sandbox::isolated(&["ss"]);
    let mut datagrams = peer(&sandbox, "lo", "ud", "127.0.0.1").spawn();
    datagrams.wait_for("connected");
    let mut connection = Connection::on_loopback(&sandbox);
    connection.exchange(1, 5000);
    assert_eq!(udp_ports(&sandbox), BTreeSet::new());
}

#[test]
fn on_loopback_the_port_closes_with_its_last_user() {
    let sandbox = Sandbox::isolated(&["ss"]);
    let mut daemon = sandbox.start_daemon();
    let end = sandbox.run_with(["--wire"], [sandbox.program("transfer")]);
    let connection = Connection::open(end.clone(), end);
    assert!(udp_ports(&sandbox).contains(&4791));
    connection.close();
    wait_until("the port to close", || udp_ports(&sandbox).is_empty());
    assert!(daemon.is_running());
}

#[test]
fn the_port_is_open_for_the_connection_manager_as_long_as_a_device_is_on_the_network() {
    let rig = Rig::new(&["ss"], IPV4);
    let mut daemon = rig.a.start_daemon();
    rig.a.uhca(["link", "add", "uhca0", "netdev", NETDEV]).succeed();
    wait_until("the port to open", || udp_ports(&rig.a).contains(&4791));
    rig.connect(IPV4).close();
    assert!(udp_ports(&rig.a).contains(&4791));
    rig.a.uhca(["link", "delete", "uhca0"]).succeed();
    wait_until("the port to close", || udp_ports(&rig.a).is_empty());
    assert!(daemon.is_running());
}

fn ping(rig: &Rig) {
    let rping = |host: &Host, role| {
        host.run_with(["--netdev", NETDEV], ["rping", role, "-C", "3", "-a", IPV4[0]])
    };
    cm_pair(rping(&rig.a, "-s"), rping(&rig.b, "-c"));
}

#[test]
fn a_device_that_is_added_again_works_while_a_stopped_program_holds_the_old_one() {
    let rig = Rig::new(&["rping"], IPV4);
    let add = || rig.a.uhca(["link", "add", "uhca0", "netdev", NETDEV]).succeed();
    add();
    let mut old = peer(&rig.a, NETDEV, "ud", IPV4[0]).spawn();
    old.wait_for("connected");
    old.send_line("join 239.1.2.3");
    old.wait_for("status success");
    old.signal(Signal::SIGSTOP);
    rig.a.uhca(["link", "delete", "uhca0"]).succeed();
    assert_eq!(add().stderr, "");
    ping(&rig);
}

#[test]
fn a_port_that_cannot_receive_says_so_until_it_can() {
    let rig = Rig::new(&["rping"], IPV4);
    let (mut daemon, holder) = (rig.a.start_daemon(), udp_socket(&rig.a, "0.0.0.0", 4791));
    let complaint = "uhca0/1 cannot receive: UDP port 4791 is taken";
    rig.a.uhca(["link", "add", "uhca0", "netdev", NETDEV]).succeed().assert_contains(complaint);
    rig.a
        .uhca(["link", "show"])
        .succeed()
        .assert_contains(" cannot-receive\n")
        .assert_contains(complaint);
    daemon.wait_for(complaint);
    drop(holder);
    daemon.wait_for("uhca0/1 receives");
    assert!(
        rig.a.uhca(["link", "show", "--json"]).succeed().json()[0]["ports"][0]["cannot_receive"]
            .is_null()
    );
    ping(&rig);
}
