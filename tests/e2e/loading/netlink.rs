//! iproute2's `rdma` on uhca's devices, and scripts that were written for Soft-RoCE.

use nix::sys::signal::Signal;
use serde_json::{Value, json};
use uhca_tests::{Fabric, Pair, Sandbox, wait_until};

fn rdma(sandbox: &Sandbox, line: &str) -> Value {
    sandbox.run(["rdma", "-j", "-d"]).args(line.split(' ')).succeed().json()
}

fn gids(sandbox: &Sandbox, device: &str) -> Vec<String> {
    let info = sandbox.run(["ibv_devinfo", "-v", "-d", device]).succeed().stdout;
    let entries = info.lines().filter_map(|line| line.trim().strip_prefix("GID["));
    entries.map(|entry| entry.split_whitespace().collect::<Vec<_>>().join(" ")).collect()
}

#[test]
fn devices_and_links_are_those_of_verbs() {
    let sandbox = Sandbox::isolated(&["rdma", "ibv_devinfo"]);
    sandbox.veth("near", "far");
    sandbox.uhca(["link", "add", "two", "netdev", "lo", "netdev", "near"]).succeed();
    sandbox.ip("link set far down");
    let verbs = sandbox.run(["ibv_devinfo"]).succeed();
    let device = &rdma(&sandbox, "dev")[0];
    assert_eq!(rdma(&sandbox, "dev show two")[0], *device);
    assert_eq!((&device["ifname"], &device["node_type"]), (&json!("two"), &json!("ca")));
    for (key, field) in [("node_guid", "node_guid"), ("fw", "fw_ver")] {
        assert_eq!(device[key], verbs.field(field).trim(), "{device}");
    }
    assert!(device["caps"].as_array().unwrap().contains(&json!("RC_RNR_NAK_GEN")), "{device}");
    let links = sandbox.run(["rdma", "link"]).succeed().stdout;
    let expected = [
        "link two/1 state ACTIVE physical_state LINK_UP netdev lo",
        "link two/2 state DOWN physical_state POLLING netdev near",
    ];
    assert_eq!(Vec::from_iter(links.lines().map(str::trim_end)), expected);
    sandbox.run(["rdma", "system"]).succeed().assert_contains("copy-on-fork on");
    let renamed = sandbox.run(["rdma", "dev", "set", "two", "name", "other"]).output();
    renamed.assert_contains("Operation not supported");
}

#[test]
fn an_infiniband_link_has_its_addresses() {
    let fabric = Fabric::new("one-switch", &["rdma"]);
    let _manager = fabric.manage("");
    let [lid] = fabric.lids(["node0001"]);
    let link = &fabric.on("node0001", "rdma -j -d link").succeed().json()[0];
    assert_eq!((&link["lid"], &link["state"]), (&json!(lid), &json!("ACTIVE")), "{link}");
    assert_eq!(link["subnet_prefix"], "fe80:0000:0000:0000");
}

#[test]
fn resources_and_statistics_are_those_of_a_running_connection() {
    let sandbox = Sandbox::new(&["rdma", "rping"]);
    let mut server = sandbox.run(["rping", "-s", "-p", "7174"]).spawn();
    let count = |kind: &str| rdma(&sandbox, "resource")[0][kind].clone();
    wait_until("the listener", || count("cm_id") == 1);
    let listener = &rdma(&sandbox, "resource show cm_id")[0];
    assert_eq!((&listener["state"], &listener["comm"]), (&json!("LISTEN"), &json!("rping")));
    let mut client = sandbox.run(["rping", "-c", "-a", "127.0.0.1", "-p", "7174"]).spawn();
    let packets = || rdma(&sandbox, "statistic")[0]["tx_packets"].as_u64();
    wait_until("some pings", || packets() > Some(20));

    let counts = ["pd", "cq", "qp", "cm_id", "mr", "ctx", "srq"].map(count);
    // librdmacm keeps a PD of its own beside rping's. The client has one region more than the server.
    assert_eq!(counts, [4, 2, 2, 3, 7, 2, 0].map(Value::from));
    let of = |kind: &str, pid| rdma(&sandbox, &format!("resource show {kind} pid {pid}"));
    let [near, far] = [&client, &server].map(|side| of("qp", side.pid())[0].clone());
    assert_eq!((&near["rqpn"], &far["rqpn"]), (&far["lqpn"], &near["lqpn"]), "{near} {far}");
    assert_eq!((&near["type"], &near["state"]), (&json!("RC"), &json!("RTS")));
    assert_ne!(near["pdn"], far["pdn"]);
    let pd = &rdma(&sandbox, &format!("resource show pd dev uhca0 pdn {}", near["pdn"]))[0];
    assert_eq!((&pd["users"], &pd["pid"]), (&json!(5), &json!(client.pid().as_raw())), "{pd}");
    assert_eq!(of("cq", client.pid())[0]["users"], 2);
    assert!(of("mr", client.pid()).as_array().unwrap().iter().all(|mr| mr["pdn"] == near["pdn"]));
    let id = &of("cm_id", client.pid())[0];
    assert_eq!((&id["lqpn"], &id["dst-addr"]), (&near["lqpn"], &json!("127.0.0.1:7174")), "{id}");
    assert_eq!(id["state"], "CONNECT");

    for side in [&mut client, &mut server] {
        side.signal(Signal::SIGKILL);
    }
    wait_until("the objects to go", || count("ctx") == 0);
    let own = sandbox.uhca(["statistic", "--json"]).succeed().json();
    let sent = &rdma(&sandbox, "statistic show link uhca0/1")[0]["tx_packets"];
    assert!(sent.as_u64() > Some(0) && *sent == own[0]["counters"]["tx_packets"], "{sent} {own}");
}

#[test]
fn a_listing_of_many_queue_pairs_is_whole() {
    let sandbox = Sandbox::new(&["rdma", "ibv_srq_pingpong"]);
    let mut server = sandbox.run("ibv_srq_pingpong -g 0 -q 250 -r 500 -p 0".split(' ')).spawn();
    wait_until("the queue pairs", || rdma(&sandbox, "resource")[0]["qp"] == 250);
    assert_eq!(rdma(&sandbox, "resource show qp").as_array().unwrap().len(), 250);
    assert_eq!(rdma(&sandbox, "resource show srq")[0]["type"], "BASIC");
    server.signal(Signal::SIGKILL);
}

#[test]
fn a_script_for_soft_roce_gets_its_device_first_with_ipv4_at_index_1() {
    let sandbox = Sandbox::isolated(&["rdma", "ibv_devinfo", "ibv_rc_pingpong"]);
    sandbox.veth("eth0", "far");
    sandbox.ip("link set eth0 address b2:59:ab:d0:3d:4e");
    sandbox.add_address("eth0", "192.0.2.1/24");
    let link = |line: &str| sandbox.run(["rdma", "link"]).args(line.split(' '));
    link("add rxe0 type rxe netdev eth0").succeed();
    let expected = ["0]: fe80::b059:abff:fed0:3d4e, RoCE v2", "1]: ::ffff:192.0.2.1, RoCE v2"];
    assert_eq!(gids(&sandbox, "rxe0")[..2], expected);
    let side = sandbox.run(["ibv_rc_pingpong", "-g", "1", "-n", "10"]);
    Pair::start(side.clone(), side, "127.0.0.1").succeed().1.assert_contains("::ffff:192.0.2.1");

    for (line, error) in [
        ("add rxe1 type rxe netdev eth0", "eth0 has rxe0 already"),
        ("add rxe0 type rxe netdev far", "is taken"),
        ("add rxe1 type rxe netdev none", "there is no netdev"),
    ] {
        assert!(!link(line).output().assert_contains(error).status.success());
    }
    link("delete rxe0").succeed();
    assert!(!sandbox.run(["ibv_devinfo", "-d", "rxe0"]).output().status.success());
}

#[test]
fn the_order_of_mlx5_has_ipv4_at_index_3_also_after_a_restart() {
    let sandbox = Sandbox::new(&["ibv_devinfo", "ibv_ud_pingpong"]);
    let mut daemon = sandbox
        .start_daemon_by(sandbox.command([sandbox.product("uhca-eventd")]).arg("--no-restart"));
    sandbox.uhca("link add mlx5_0 netdev lo gid-order mlx5".split(' ')).succeed();
    let before = gids(&sandbox, "mlx5_0");
    assert_eq!(before[3], "3]: ::ffff:127.0.0.1, RoCE v2");
    daemon.signal(Signal::SIGTERM);
    daemon.finish();
    let _daemon = sandbox.start_daemon();
    assert_eq!(gids(&sandbox, "mlx5_0"), before);
    assert_eq!(sandbox.uhca(["link", "--json"]).succeed().json()[0]["gid_order"], "mlx5");
    sandbox.pair(&["ibv_ud_pingpong", "-g", "3", "-n", "10"]).succeed();
    let wrong = sandbox.uhca("link add other netdev lo gid-order mlx4".split(' ')).output();
    wrong.assert_contains("choose uhca, rxe or mlx5");
}

#[test]
fn a_monitor_hears_of_devices_and_their_netdevs() {
    let sandbox = Sandbox::isolated(&["rdma"]);
    sandbox.ip("link add eth0 type veth peer name far");
    let mut monitor = sandbox.run([sandbox.program("netlink")]).spawn();
    monitor.wait_for("listening");
    sandbox.run("rdma link add rxe0 type rxe netdev eth0".split(' ')).succeed();
    assert_eq!([monitor.next_line(), monitor.next_line()], ["register rxe0 -", "attach rxe0 eth0"]);
    sandbox.ip("link set eth0 name eth1");
    assert_eq!(monitor.next_line(), "rename rxe0 eth1");
    sandbox.ip("link delete eth1");
    assert_eq!(monitor.next_line(), "detach rxe0 -");
    sandbox.run("rdma link delete rxe0".split(' ')).succeed();
    assert_eq!(monitor.next_line(), "unregister rxe0 -");
    monitor.signal(Signal::SIGKILL);
}

#[test]
fn a_script_for_soft_roce_runs_in_a_sandbox() {
    let sandbox = Sandbox::new(&["rdma"]);
    let script = "rdma link add rxe0 type rxe netdev eth0 && rdma link show rxe0/1
        cat /sys/class/infiniband/rxe0/ports/1/gids/1";
    let output = sandbox.run_with(["--sandbox"], ["sh", "-ec", script]).succeed();
    output.assert_contains("ACTIVE").assert_contains("ffff:c000:0201");
}

#[test]
fn uhca_itself_does_not_take_its_devices_for_the_kernels() {
    let sandbox = Sandbox::new(&[]);
    let listed = sandbox.run([sandbox.product("uhca")]).args(["link", "--json"]).succeed().json();
    let own = listed.as_array().unwrap().iter().filter(|device| device["name"] == "uhca0");
    assert_eq!(own.count(), 1, "{listed}");
}
