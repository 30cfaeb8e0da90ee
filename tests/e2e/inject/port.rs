//! A port's rate, its corrupt packets, its speed and its GIDs.

use std::time::{Duration, Instant};

use serde_json::Value;
use uhca_tests::{
    Cmd, Connection, Fabric, Host, Pair, Sandbox, Signal, Watch, all_cores, cm_pair, wait_until,
};

const MEDIA: [Option<&str>; 2] = [None, Some("--wire")];
/// The name of the event is known only to a recent ibv_asyncwatch.
const SPEED_CHANGE: &str = "(20), port 0";

fn with_device(programs: &[&str]) -> Sandbox {
    let sandbox = Sandbox::isolated(programs);
    uhca(&sandbox, "link add uhca0 netdev lo").succeed();
    sandbox
}

fn uhca(host: &Host, line: &str) -> Cmd {
    host.uhca(line.split(' '))
}

fn run(host: &Host, medium: Option<&str>, line: &str) -> Cmd {
    host.run_with(medium, line.split(' '))
}

fn port(host: &Host) -> Value {
    uhca(host, "link show uhca0 --json").succeed().json()[0]["ports"][0].take()
}

fn ipv4_indexes(host: &Host) -> Vec<u64> {
    let gids = port(host)["gids"].take();
    let ipv4 = gids.as_array().unwrap().iter().filter(|it| it["gid"] == "::ffff:127.0.0.1");
    ipv4.map(|it| it["index"].as_u64().unwrap()).collect()
}

fn port_file(host: &Host, name: &str) -> String {
    let path = format!("/sys/class/infiniband/uhca0/ports/1/{name}");
    host.run(["cat", &path]).succeed().stdout.trim().to_owned()
}

fn transfer(host: &Host, medium: Option<&str>) -> Cmd {
    host.run_with(medium, [host.program("transfer")])
}

#[test]
fn all_processes_together_keep_to_the_rate_of_their_port() {
    let sandbox = with_device(&[]);
    for medium in MEDIA {
        let _cores = all_cores();
        let mut pairs =
            [(); 2].map(|()| Connection::join([(); 2].map(|()| transfer(&sandbox, medium))));
        // The first round gives the ends direct access, which the limit has to end.
        for (faults, least) in [("--clear", 0), ("--rate 16mbit", 190)] {
            uhca(&sandbox, &format!("inject packets uhca0/1 {faults}")).succeed();
            let start = Instant::now();
            for [from, to] in &mut pairs {
                to.send_line("recv 2 100000");
                from.send_line("send 2 100000");
            }
            for end in pairs.as_flattened_mut() {
                assert_eq!(end.next_line(), "status success");
            }
            assert!(start.elapsed() >= Duration::from_millis(least), "{:?}", start.elapsed());
        }
    }
    assert_eq!(port(&sandbox)["packet_faults"]["rate_kbit"], 16_000);
}

#[test]
fn a_slow_port_costs_no_retry_however_many_qps_wait() {
    let sandbox = with_device(&["ib_write_bw", "ib_read_bw"]);
    uhca(&sandbox, "inject packets uhca0/1 --rate 50mbit").succeed();
    for program in ["ib_write_bw", "ib_read_bw"] {
        let line = format!("{program} -F -n 5 -s 4096 -q 64 -u 8");
        let end = run(&sandbox, None, &line);
        Pair::start(end.clone(), end, "127.0.0.1").succeed();
    }
    assert_eq!(sandbox.counter("ack_timeouts"), 0);
}

#[test]
fn the_receiver_drops_and_counts_each_corrupt_packet_and_rc_repairs_it() {
    for medium in MEDIA {
        let sandbox = with_device(&[]);
        let mut connection =
            Connection::open(transfer(&sandbox, medium), transfer(&sandbox, medium));
        uhca(&sandbox, "inject packets uhca0/1 --corrupt 10%").succeed();
        connection.exchange(2, 100_001);
        wait_until("the count of bad ICRCs", || {
            let counters = sandbox.counters();
            counters["dropped_bad_icrc"] == counters["injected_corruptions"]
        });
        let counters = sandbox.counters();
        assert!(counters["dropped_bad_icrc"] > 0 && counters["retries"] > 0, "{counters:?}");
        assert_eq!(counters["dropped_unknown_qp"], 0);
        uhca(&sandbox, "inject packets uhca0/1 --clear").succeed();
        connection.close();
    }
}

#[test]
fn a_group_gets_or_counts_each_datagram_of_a_sender_that_ends_at_once() {
    let sandbox = with_device(&["mckey", "stdbuf"]);
    uhca(&sandbox, "inject packets uhca0/1 --corrupt 50%").succeed();
    let mckey = run(&sandbox, None, "stdbuf -oL mckey -m 239.1.2.3 -b 127.0.0.1 -C 20");
    let mut receiver = mckey.clone().spawn();
    receiver.wait_for("joined dgid");
    mckey.arg("-s").succeed();
    let corrupt = sandbox.counter("injected_corruptions");
    assert!((1..20).contains(&corrupt), "{corrupt}");
    // The sender is a member too, and may have got its own copies.
    wait_until("the receiver's counts", || {
        let counters = sandbox.counters();
        counters["dropped_bad_icrc"] >= corrupt && counters["rx_packets"] >= 20 - corrupt
    });
}

#[test]
fn a_new_speed_is_reported_once_and_everywhere() {
    let sandbox = with_device(&["ibv_asyncwatch", "ibv_devinfo"]);
    let mut watch = Watch::open(&sandbox, "uhca0");
    for (speed, rate) in [("25gbit", "25 Gb/sec (1X EDR)"), ("2xNDR", "200 Gb/sec (2X NDR)")] {
        for _ in 0..2 {
            uhca(&sandbox, &format!("inject speed uhca0/1 {speed}")).succeed();
        }
        assert!(watch.0.next_line().ends_with(SPEED_CHANGE));
        assert_eq!(port_file(&sandbox, "rate"), rate);
    }
    let info = run(&sandbox, None, "ibv_devinfo -v -d uhca0").succeed();
    info.assert_contains("2X (16)").assert_contains("100.0 Gbps (128)");
    uhca(&sandbox, "link show").succeed().assert_contains(" speed 200gbit\n");
    uhca(&sandbox, "inject speed uhca0/1 --clear").succeed();
    assert!(watch.0.next_line().ends_with(SPEED_CHANGE));
    assert_eq!(port_file(&sandbox, "rate"), "100 Gb/sec (4X EDR)");
    watch.expect_no_more(&sandbox, "uhca0");
}

#[test]
fn an_hca_takes_a_new_speed_and_keeps_its_gids() {
    let fabric = Fabric::new("one-switch", &["ibv_asyncwatch", "ibstat"]);
    let mut watch = Watch::of(fabric.on("node0001", "ibv_asyncwatch"));
    let name = uhca(&fabric.sandbox, "link show --json").succeed().json()[0]["name"].take();
    let port = format!("{}/1", name.as_str().unwrap());
    uhca(&fabric.sandbox, &format!("inject speed {port} 1xQDR")).succeed();
    assert!(watch.0.next_line().ends_with(SPEED_CHANGE));
    fabric.on("node0001", "ibstat").succeed().assert_contains("Rate: 10\n");
    let refused = uhca(&fabric.sandbox, &format!("inject gid {port} 0")).output();
    assert!(!refused.assert_contains("only the GIDs of an Ethernet port").status.success());
}

#[test]
fn a_moved_gid_ends_the_old_connections_and_serves_new_ones() {
    let sandbox = with_device(&["ibv_asyncwatch", "rping"]);
    let mut watch = Watch::open(&sandbox, "uhca0");
    let mut connection = Connection::on_loopback(&sandbox);
    connection.exchange(1, 64);
    let gid = port_file(&sandbox, "gids/0");
    uhca(&sandbox, "inject gid uhca0/1 0 --to 7").succeed();
    watch.expect(Watch::GID_CHANGE);
    assert_eq!(port_file(&sandbox, "gids/7"), gid);
    assert_eq!(port_file(&sandbox, "gids/0"), ["0000"; 8].join(":"));
    connection.expect_sends_to_fail();
    connection.close();
    let rping = |side| run(&sandbox, None, &format!("rping {side} -a 127.0.0.1 -C 2 -V"));
    cm_pair(rping("-s"), rping("-c"));
    for (options, cause) in [("0", "has no GID"), ("7 --to 7", "not a free"), ("7 --to 200", "128")]
    {
        let refused = uhca(&sandbox, &format!("inject gid uhca0/1 {options}")).output();
        assert!(!refused.assert_contains(cause).status.success());
    }
    uhca(&sandbox, "inject gid uhca0/1 --clear").succeed();
    watch.expect(Watch::GID_CHANGE);
    assert_eq!(ipv4_indexes(&sandbox), [0]);
    watch.expect_no_more(&sandbox, "uhca0");
}

#[test]
fn a_commands_faults_outlast_the_daemon_and_a_scripts_end_with_it() {
    let sandbox = Sandbox::isolated(&["ibv_asyncwatch"]);
    uhca(&sandbox, "link add uhca0 netdev lo gid-order mlx5").succeed();
    let _watch = Watch::open(&sandbox, "uhca0");
    for fault in ["gid uhca0/1 3 --to 9", "speed uhca0/1 40gbit", "packets uhca0/1 --rate 1gbit"] {
        uhca(&sandbox, &format!("inject {fault}")).succeed();
    }
    let lasting = port(&sandbox);
    assert_eq!(ipv4_indexes(&sandbox), [8, 9]);
    let steps = "packets uhca0/1 corrupt 1% rate 1mbit\nspeed uhca0/1 1gbit\ngid uhca0/1 8 to 20";
    let file = sandbox.write("faults", format!("uhca-script 1\n{steps}\nsleep 1m\n"));
    let play = || {
        let script = uhca(&sandbox, "inject script").arg(&file).spawn();
        wait_until("the script's faults", || ipv4_indexes(&sandbox) == [20, 21]);
        let shown = uhca(&sandbox, "link show").succeed();
        shown.assert_contains(" corrupt 1% rate 1mbit speed 1gbit\n");
        script
    };
    play().signal(Signal::SIGKILL);
    wait_until("the end of the script's faults", || port(&sandbox) == lasting);
    let _script = play();
    let first = sandbox.daemon_pid();
    sandbox.signal_daemon_alone(Signal::SIGKILL);
    wait_until("the next daemon", || sandbox.daemon_pid().is_some_and(|pid| Some(pid) != first));
    assert_eq!(port(&sandbox), lasting);
}
