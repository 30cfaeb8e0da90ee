//! Connection management through the stock librdmacm.

use std::fs;

use nix::errno::Errno;
use nix::unistd::Pid;
use uhca_tests::{Process, Sandbox, Setting, Signal};

/// The server's addresses on a veth.
const ADDRESSES: [&str; 3] = ["192.0.2.1", "2001:db8::1", "fe80::1%v0"];
const IPV4: &str = ADDRESSES[0];
/// On the veth's subnet, and nobody's.
const VACANT: [&str; 2] = ["192.0.2.9", "2001:db8::9"];

fn two_hosts(programs: &[&str]) -> Setting {
    let setting = Setting::veth_1500(programs);
    for (number, host) in (1..).zip(setting.hosts()) {
        host.add_address("v0", &format!("2001:db8::{number}/64"));
        host.add_address("v0", &format!("fe80::{number}/64"));
    }
    setting
}

/// Both sides on the server's host, whose only device is on a veth.
fn one_host() -> Setting {
    let setting = Setting::shared_memory_on_veth(&[]);
    for address in ["2001:db8::1/64", "fe80::1/64"] {
        setting.sandbox.add_address("v0", address);
    }
    setting
}

fn local_and_remote() -> impl Iterator<Item = Setting> {
    [one_host(), two_hosts(&[])].into_iter()
}

fn serve(setting: &Setting, program: &str, scene: &str, address: &str) -> Process {
    let mut server = setting.server(&[&setting.sandbox.program(program), scene, address]).spawn();
    server.wait_for("listening");
    server
}

fn call(setting: &Setting, program: &str, scene: &str, address: &str) -> Process {
    setting.client(&[&setting.sandbox.program(program), scene, address]).spawn()
}

#[track_caller]
fn expect(peer: &mut Process, events: &[&str]) {
    for event in events {
        assert_eq!(peer.next_line(), *event);
    }
}

fn failure(event: &str, errno: Errno) -> String {
    format!("{event} -{}", errno as i32)
}

/// A client that has sent its request.
#[track_caller]
fn dial(setting: &Setting, address: &str) -> Process {
    let mut client = call(setting, "cm_peer", "call", address);
    expect(&mut client, &["ADDR_RESOLVED 0", "ROUTE_RESOLVED 0"]);
    client
}

#[track_caller]
fn connect(setting: &Setting, server: &mut Process) -> Process {
    let mut client = dial(setting, IPV4);
    expect(&mut client, &["ESTABLISHED 0"]);
    expect(server, &["CONNECT_REQUEST 0", "ESTABLISHED 0"]);
    client
}

fn play(scene: &str, addresses: &[&str]) {
    let setting = one_host();
    for address in addresses {
        call(&setting, "cm_ids", scene, address).succeed();
    }
}

#[test]
fn addresses_and_ports_are_bound_as_by_the_kernel() {
    play("binding", &ADDRESSES);
}

#[test]
fn a_request_beyond_the_backlog_waits() {
    play("backlog", &[IPV4]);
}

#[test]
fn pending_events_migrate_with_their_id() {
    play("migration", &[IPV4]);
}

#[test]
fn a_refused_call_leaves_the_id_usable() {
    play("misuse", &[IPV4]);
}

#[test]
fn a_thread_that_has_polled_gets_the_event_of_an_id_that_is_being_destroyed() {
    play("poller", &[IPV4]);
}

#[test]
fn a_thread_that_reads_no_more_does_not_keep_an_id_alive() {
    play("idle-poller", &[IPV4]);
}

#[test]
fn a_process_can_keep_the_kernels_cm() {
    let sandbox = Sandbox::new(&[]);
    let owner = sandbox.run([&sandbox.program("cm_ids"), "owner", ""]);
    assert_eq!(owner.clone().succeed().stdout, "uhca\n");
    assert_eq!(owner.env("UHCA_CM", "kernel").succeed().stdout, "kernel\n");
}

/// Private data, options, reconnecting, external QPs, synchronous endpoints and the UDP port space.
fn tour(setting: Setting, addresses: &[&str]) {
    for address in addresses {
        let server = serve(&setting, "cm_tour", "serve", address);
        let mut client = call(&setting, "cm_tour", "call", address);
        client.wait_for("done");
        server.succeed();
        client.send_line("");
        client.succeed();
    }
}

#[test]
fn every_way_to_connect_works_on_loopback() {
    tour(Setting::isolated_shared_memory(&[]), &["127.0.0.1", "::1"]);
}

#[test]
fn every_way_to_connect_works_on_loopback_by_roce() {
    tour(Setting::wire(&[]), &["127.0.0.1", "::1"]);
}

#[test]
fn every_way_to_connect_works_on_loopback_with_no_device_on_lo() {
    tour(one_host(), &["127.0.0.1", "::1"]);
}

#[test]
fn every_way_to_connect_works_to_the_hosts_own_address() {
    tour(one_host(), &ADDRESSES);
}

#[test]
fn every_way_to_connect_works_to_another_host() {
    tour(two_hosts(&[]), &ADDRESSES);
}

fn crowd(setting: &Setting) {
    let mut server = serve(setting, "cm_peer", "serve-crowd", IPV4);
    // The client stays, and with it its daemon, to answer the DREQs that the server repeats.
    let mut client = call(setting, "cm_peer", "call-crowd", IPV4);
    client.wait_for("done");
    server.wait_for("done");
}

#[test]
fn a_channel_that_does_not_block_works_with_epoll() {
    local_and_remote().for_each(|setting| crowd(&setting));
}

#[test]
fn connections_are_made_and_ended_through_loss() {
    let setting = two_hosts(&["nft"]);
    let rules = "add table inet loss; add chain inet loss in { type filter hook input priority 0; }; \
                 add rule inet loss in udp dport 4791 numgen random mod 10 0 counter drop";
    setting.hosts().for_each(|host| _ = host.admin(["nft", rules]).succeed());
    crowd(&setting);
    let mut counters = setting.hosts().map(|host| host.admin(["nft", "list ruleset"]).succeed());
    assert!(counters.any(|rules| !rules.stdout.contains("packets 0 ")), "nothing was dropped");
}

#[test]
fn a_request_with_no_listener_is_rejected() {
    for setting in local_and_remote() {
        let _elsewhere = serve(&setting, "cm_peer", "serve", ADDRESSES[1]);
        // 8 is "invalid service ID".
        expect(&mut dial(&setting, IPV4), &["REJECTED 8"]);
    }
}

#[test]
fn a_host_that_only_runs_verbs_rejects_a_request() {
    let setting = two_hosts(&["ibv_asyncwatch"]);
    let mut watch = setting.server(&["ibv_asyncwatch"]).spawn();
    watch.wait_for("async event FD");
    expect(&mut dial(&setting, IPV4), &["REJECTED 8"]);
}

#[test]
fn a_host_with_no_adapter_is_unreachable() {
    let setting = two_hosts(&[]);
    expect(&mut dial(&setting, IPV4), &[&failure("UNREACHABLE", Errno::ETIMEDOUT)]);
}

#[test]
fn an_address_with_no_route_or_no_neighbour_is_an_error() {
    let setting = two_hosts(&[]);
    for address in ["203.0.113.9", "2001:db8:9::9"] {
        let output = call(&setting, "cm_peer", "call", address).finish();
        output.assert_contains("rdma_resolve_addr").assert_contains("Network is unreachable");
    }
    for mut client in VACANT.map(|address| call(&setting, "cm_peer", "call", address)) {
        expect(&mut client, &[&failure("ADDR_ERROR", Errno::ETIMEDOUT)]);
    }
}

#[test]
fn a_killed_peer_disconnects_and_its_successor_connects_at_once() {
    for setting in local_and_remote() {
        let mut server = serve(&setting, "cm_peer", "serve", IPV4);
        connect(&setting, &mut server).signal(Signal::SIGKILL);
        expect(&mut server, &["DISCONNECTED 0"]);
        let mut client = connect(&setting, &mut server);
        server.signal(Signal::SIGKILL);
        expect(&mut client, &["DISCONNECTED 0"]);
        connect(&setting, &mut serve(&setting, "cm_peer", "serve", IPV4));
    }
}

#[test]
fn deleting_the_device_tells_its_ids_and_their_peers() {
    let setting = two_hosts(&[]);
    let mut server = serve(&setting, "cm_peer", "serve", IPV4);
    let mut client = connect(&setting, &mut server);
    setting.sandbox.uhca(["link", "delete", "uhca0"]).succeed();
    // For the listener and for the connection, each after it has been destroyed.
    expect(&mut server, &["DEVICE_REMOVAL 0"; 2]);
    expect(&mut client, &["DISCONNECTED 0"]);
}

#[test]
fn a_new_hardware_address_tells_the_ids_on_the_netdev() {
    let setting = two_hosts(&[]);
    let mut server = serve(&setting, "cm_peer", "serve", IPV4);
    let _client = connect(&setting, &mut server);
    setting.sandbox.ip("link set v0 address 02:00:00:00:00:01");
    expect(&mut server, &["ADDR_CHANGE 0"; 2]);
}

/// Open files, mappings, and resident KiB.
fn footprint(pid: Pid) -> [usize; 3] {
    let read = |name| fs::read_to_string(format!("/proc/{pid}/{name}")).expect("a running process");
    let status = read("status");
    let resident = status.lines().find_map(|line| line.strip_prefix("RssAnon:"));
    [
        fs::read_dir(format!("/proc/{pid}/fd")).expect("its files").count(),
        read("maps").lines().count(),
        resident.and_then(|it| it.split_whitespace().next()?.parse().ok()).expect("its memory"),
    ]
}

#[test]
fn ten_thousand_cycles_leave_files_and_memory_flat() {
    let setting = Setting::shared_memory(&[]);
    let server = serve(&setting, "cm_peer", "serve-cycles", "127.0.0.1");
    let mut client = call(&setting, "cm_peer", "call-cycles", "127.0.0.1");
    let pids = [server.pid(), client.pid(), setting.sandbox.daemon_pid().expect("the daemon")];
    let mut batch = |cycles| {
        for line in [cycles, "settle"] {
            client.send_line(line);
            client.wait_for("seconds");
        }
        pids.map(footprint)
    };
    let before = batch("100");
    let [.., after] = ["1700"; 6].map(batch);
    for (name, (before, after)) in
        ["server", "client", "daemon"].iter().zip(before.iter().zip(after))
    {
        let growth = format!("the {name} went from {before:?} to {after:?}");
        assert!(after[0] <= before[0] && after[1] <= before[1] + 4, "{growth}");
        assert!(after[2] <= before[2] + 256, "{growth}");
    }
}
