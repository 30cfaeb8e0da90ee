//! Programs on several HCAs. In two-rails, the hosts alpha and beta have mlx5_0 on the switch rail0
//! and mlx5_1 on rail1, and no cable joins the switches.

use uhca_tests::ipoib::Node;
use uhca_tests::{Cmd, Fabric, Manager, Pair, Sandbox, Signal, all_cores, cm_pair, wait_until};

fn on_host(fabric: &Fabric, host: &str, line: &str) -> Cmd {
    fabric.sandbox.run_with(["--host", host], line.split_whitespace())
}

#[track_caller]
fn shell(fabric: &Fabric, options: &str, script: &str) -> String {
    let output = fabric.sandbox.run_with(options.split(' '), ["sh", "-ec", script]).succeed();
    output.stdout.split_whitespace().collect::<Vec<_>>().join(" ")
}

/// Starts opensm on alpha for each rail, and waits until beta's ports are Active.
#[track_caller]
fn manage(fabric: &Fabric) -> [Manager; 2] {
    let managers = ["mlx5_0", "mlx5_1"].map(|device| {
        let guid = on_host(fabric, "alpha", &format!("ibstat -p {device}")).succeed().stdout;
        let opensm = on_host(fabric, "alpha", "opensm");
        Manager::start(&fabric.sandbox, opensm, &format!("guid {guid}"))
    });
    managers.map(|mut manager| {
        manager.wait_for_sweep();
        manager
    })
}

/// The bytes that each of a host's HCAs has received.
#[track_caller]
fn received(fabric: &Fabric, host: &str) -> Vec<u64> {
    let script = "cat /sys/class/infiniband/*/ports/1/counters/port_rcv_data";
    let words = shell(fabric, &format!("--host {host}"), script);
    words.split(' ').map(|word| 4 * word.parse::<u64>().unwrap()).collect()
}

#[test]
fn a_host_has_its_hcas_under_the_topologys_names_and_nodes_keep_the_daemons() {
    let fabric = Fabric::new("two-rails", &["ibstat", "ibv_devices", "smpquery"]);
    let names = "ibv_devices | awk 'NR > 2 { print $1 }'; ibstat -l; ls /sys/class/infiniband";
    assert_eq!(shell(&fabric, "--host alpha", names), ["mlx5_0 mlx5_1"; 3].join(" "));
    let across = "--node alpha-1 --node beta-1 --node alpha-1";
    assert_eq!(shell(&fabric, across, names), ["uhca_ib0 uhca_ib3"; 3].join(" "));
    let nested = format!("uhca run --node beta-0 -- ibstat -l; uhca run {across} -- ibstat -l");
    assert_eq!(shell(&fabric, "--host alpha", &nested), "uhca_ib2 uhca_ib0 uhca_ib3");

    let files =
        "cat /sys/class/infiniband_verbs/uverbs1/ibdev /sys/class/infiniband_mad/umad1/ibdev
        cat /sys/class/infiniband/mlx5_1/node_desc
        readlink -e /sys/class/infiniband/mlx5_1
        smpquery -C mlx5_1 -D nodedesc 0,1 | grep -o rail.";
    let real = "/sys/devices/pci7569:02/7569:02:00.0/infiniband/mlx5_1";
    let expected = format!("mlx5_1 mlx5_1 beta mlx5_1 {real} rail1");
    assert_eq!(shell(&fabric, "--host beta", files), expected);

    let job = "eval \"$(uhca env --host beta --netdev lo)\"; ls /sys/class/infiniband";
    assert_eq!(shell(&fabric, "--node alpha-0", &format!("sh -c '{job}'")), "mlx5_0 mlx5_1 uhca0");
    let unknown = on_host(&fabric, "rail0", "true").output();
    assert_eq!(unknown.status.code(), Some(1));
    unknown.assert_contains("no HCA's description starts with the word \"rail0\"");
}

#[test]
fn a_real_adapter_cannot_be_mistaken_for_a_hosts() {
    let sandbox = Sandbox::isolated(&["mount"]);
    let topology = sandbox.write("two-rails.topo", Fabric::topology("two-rails"));
    let script = "uhca fabric load \"$0\" && ! uhca run --host alpha -- true";
    let output = sandbox.command(["sh", "-c", script]).arg(topology).with_mounts(
        "mount -t tmpfs -o mode=755 none /sys/class
         umask 022
         mkdir -p /sys/class/infiniband/mlx5_1",
    );
    output.succeed().assert_contains("the kernel has a device mlx5_1 too");
}

#[test]
fn ucx_spreads_large_messages_over_both_rails() {
    const BYTES: u64 = 20 << 20;
    let sandbox = Sandbox::isolated(&["ibstat", "ucx_perftest"]);
    let fabric = Fabric::load(sandbox, &Fabric::topology("two-rails"));
    let _managers = manage(&fabric);
    let _cores = all_cores();
    let [server, client] = ["alpha", "beta"].map(|host| {
        on_host(&fabric, host, "ucx_perftest -t tag_bw -s 1048576 -n 20 -w 1")
            .env("UCX_TLS", "rc_v,ud_v")
    });
    let (server, client) = Pair::start(server, client, "127.0.0.1").succeed();
    for side in [server, client] {
        assert!(!side.stdout.contains("UCX  "), "{side}");
    }
    let rails = received(&fabric, "alpha");
    assert!(rails.len() == 2 && rails.iter().all(|&bytes| bytes > BYTES / 3), "{rails:?}");
}

#[test]
fn a_consumer_moves_to_the_other_rail_when_a_cable_is_pulled_even_after_a_restart() {
    let fabric = Fabric::new("two-rails", &["cc", "ibstat"]);
    let sandbox = &fabric.sandbox;
    sandbox.write("failover.c", include_str!("../../../examples/failover.c"));
    sandbox.command("cc -o failover failover.c -libverbs".split(' ')).succeed();
    let _managers = manage(&fabric);
    let _cores = all_cores();
    let mut example = on_host(&fabric, "beta", "./failover mlx5_0 mlx5_1").spawn();
    assert_eq!(example.next_line(), "mlx5_0 port 1 carries traffic from message 0");
    fabric.cable("beta-0/1", "down");
    example.wait_for("mlx5_0 port 1 is down");
    example.wait_for("mlx5_1 port 1 carries traffic");

    fabric.cable("beta-0/1", "up");
    wait_until("the first rail to be back", || {
        on_host(&fabric, "beta", "ibstat mlx5_0").succeed().field("State") == "Active"
    });
    sandbox.signal_daemon(Signal::SIGKILL);
    let _daemon = sandbox.start_daemon();
    // The script knows the host's names, and its cable stays out while `cat` runs.
    let script = sandbox.write("faults", "uhca-script 1\nwait open mlx5_1\ndown mlx5_1/1\n");
    let inject = sandbox.uhca(["inject", "script", "--host", "beta"]).arg(script);
    let _faults = inject.args(["--", "cat"]).spawn();
    example.wait_for("mlx5_1 port 1 is down");
    example.wait_for("mlx5_0 port 1 carries traffic");

    example.signal(Signal::SIGINT);
    let output = example.succeed();
    assert_eq!(output.field("received"), output.field("sent"), "{output}");
}

#[test]
fn rdma_cm_takes_the_rail_that_has_the_address() {
    let fabric = Fabric::new("two-rails", &["ibstat", "ip", "rping", "unshare"]);
    fabric.sandbox.write("partitions.conf", "Default=0x7fff, ipoib : ALL=full;\n");
    let _managers = manage(&fabric);
    let _interfaces = [("alpha", 1), ("beta", 2)].map(|(host, number)| {
        [0, 1].map(|rail| {
            let node = Node::new(&fabric.sandbox, format!("{host}-{rail}"), number);
            (node.interface("ib0", rail, ""), node)
        })
    });
    let rping = |options: &str, role: &str| {
        let line = format!("rping -V -C 10 -S 50000 {role}");
        fabric.sandbox.run_with(options.split(' '), line.split(' '))
    };
    for rail in [0, 1] {
        let before = received(&fabric, "alpha");
        let client = rping("--host beta", &format!("-c -a 10.0.{rail}.1"));
        cm_pair(rping("--host alpha", "-s -a 0.0.0.0"), client);
        let after = received(&fabric, "alpha");
        let has_carried = [0, 1].map(|index| after[index] - before[index] >= 500_000);
        assert_eq!(has_carried, [rail == 0, rail == 1], "{before:?} {after:?}");
    }
    // A program on one of a host's HCAs is still reached there.
    cm_pair(rping("--node beta-1", "-s -a 10.0.1.2"), rping("--host alpha", "-c -a 10.0.1.2"));
}
