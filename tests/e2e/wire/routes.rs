//! Finding the way to another host, as Linux's RDMA core does.

use uhca_tests::{Host, Pair, cm_pair};

use super::rig::{IPV4, NETDEV, Rig, add_address};

const FAR: [&str; 2] = ["198.51.100.1", "198.51.100.2"];

/// What `ibv_create_ah` and `rdma_resolve_addr` say.
fn reach(host: &Host, netdev: &str, addresses: [&str; 2]) -> [String; 2] {
    let program = host.run_with(["--netdev", netdev], [host.program("reach")]);
    let output = program.args(addresses).succeed();
    ["handle", "address"].map(|name| output.field(name).to_owned())
}

#[test]
fn a_hop_limit_of_1_crosses_a_router() {
    let rig = Rig::new(&["ibv_rc_pingpong", "ibv_uc_pingpong"], IPV4);
    let end = rig.a.add_host();
    rig.b.veth_to("w0", &end, NETDEV);
    add_address(&rig.b, "w0", FAR[1]);
    add_address(&end, NETDEV, FAR[0]);
    rig.b.admin(["sh", "-c", "echo 1 >/proc/sys/net/ipv4/ip_forward"]).succeed();
    rig.a.ip(&format!("route add default via {}", IPV4[1]));
    end.ip(&format!("route add default via {}", FAR[1]));
    for program in ["ibv_rc_pingpong", "ibv_uc_pingpong"] {
        let on = |host: &Host| host.run_with(["--netdev", NETDEV], [program, "-g0", "-n5"]);
        Pair::start(on(&end), on(&rig.a), FAR[0]).succeed();
    }
}

#[test]
fn an_address_that_nobody_has_times_out() {
    let rig = Rig::new(&[], IPV4);
    assert_eq!(reach(&rig.a, NETDEV, IPV4), ["ok"; 2]);
    assert_eq!(reach(&rig.a, NETDEV, [IPV4[0], "192.0.2.77"]), ["ETIMEDOUT"; 2]);
}

#[test]
fn an_ipv4_route_may_have_an_ipv6_next_hop() {
    let rig = Rig::new(&["rping"], ["fe80::1", "fe80::2"]);
    for (host, own, peer, hop) in [(&*rig.a, 0, 1, "fe80::2"), (&rig.b, 1, 0, "fe80::1")] {
        host.add_address(NETDEV, &format!("{}/32", FAR[own]));
        host.ip(&format!("route add {} via inet6 {hop} dev {NETDEV}", FAR[peer]));
    }
    let on = |host: &Host, role| {
        host.run_with(["--netdev", NETDEV], ["rping", role, "-C", "2", "-a", FAR[0]])
    };
    cm_pair(on(&rig.a, "-s"), on(&rig.b, "-c"));
}

#[test]
fn a_tun_device_has_no_neighbour_to_wait_for() {
    let rig = Rig::new(&[], IPV4);
    let mut tun = rig.a.admin([&rig.a.program("tap"), "t0", "tun"]).spawn();
    tun.wait_for("ready");
    rig.a.ip("link set t0 up");
    add_address(&rig.a, "t0", FAR[0]);
    assert_eq!(reach(&rig.a, "t0", FAR), ["ok"; 2]);
}
