//! A device with several ports on `lo`, which have the same GIDs.

use uhca_tests::{Pair, Sandbox, Watch, cm_pair};

fn two_ports(programs: &[&str]) -> Sandbox {
    let sandbox = Sandbox::new(programs);
    sandbox.uhca("link add two netdev lo netdev lo".split(' ')).succeed();
    sandbox
}

fn ping_pong(sandbox: &Sandbox, server_port: &str, client_port: &str) -> Pair {
    let side =
        |port| sandbox.run(["ibv_rc_pingpong", "-e", "-c", "-g", "0", "-n", "5", "-i", port]);
    Pair::start(side(server_port), side(client_port), "127.0.0.1")
}

fn received_bytes(sandbox: &Sandbox) -> [u64; 2] {
    let ports = sandbox.uhca(["statistic", "--json"]).succeed().json();
    [0, 1].map(|index| ports[index]["counters"]["rx_bytes"].as_u64().unwrap())
}

#[test]
fn the_ports_reach_each_other_until_one_is_held() {
    let sandbox = two_ports(&["ibv_rc_pingpong"]);
    ping_pong(&sandbox, "1", "2").succeed();
    let received = received_bytes(&sandbox);
    assert!(received.iter().all(|&bytes| bytes >= 5 * 4096), "{received:?}");
    sandbox.uhca(["link", "set", "two/1", "down"]).succeed();
    ping_pong(&sandbox, "1", "2").client.finish().assert_contains("retry counter exceeded");
}

#[test]
fn each_port_is_held_alone_and_rdma_cm_takes_the_other() {
    let sandbox = two_ports(&["ibv_asyncwatch", "rping"]);
    let mut watch = Watch::open(&sandbox, "two");
    for (held, other) in [(0, 1), (1, 0)] {
        let name = format!("two/{}", held + 1);
        sandbox.uhca(["link", "set", &name, "down"]).succeed();
        watch.expect_on_port("IBV_EVENT_PORT_ERR", held as u8 + 1);
        let before = received_bytes(&sandbox);
        let side = |role| sandbox.run(["rping", role, "-a", "127.0.0.1", "-C", "1", "-V"]);
        cm_pair(side("-s"), side("-c"));
        let after = received_bytes(&sandbox);
        assert!(
            after[held] == before[held] && after[other] > before[other],
            "{before:?} {after:?}"
        );
        sandbox.uhca(["link", "set", &name, "up"]).succeed();
        watch.expect_on_port("IBV_EVENT_PORT_ACTIVE", held as u8 + 1);
    }
    watch.expect_no_more(&sandbox, "two");
}
