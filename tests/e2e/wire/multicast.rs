//! Which ports of a host hear a multicast packet.

use uhca_tests::{Host, Process, Sandbox};

fn start(host: &Host, group: &str, addresses: [&str; 2]) -> Process {
    for (netdev, address) in ["a0", "b0"].into_iter().zip(addresses) {
        let prefix = if address.contains(':') { 64 } else { 24 };
        host.add_address(netdev, &format!("{address}/{prefix}"));
    }
    host.uhca(["link", "add", "feeds", "netdev", "a0", "netdev", "b0"]).succeed();
    let program = host.program("redundant_feeds");
    let mut feeds = host.run([&program, group, addresses[0], addresses[1]]).spawn();
    feeds.wait_for("joined");
    feeds
}

#[test]
fn a_port_hears_only_its_own_network() {
    for (group, near, far) in [
        ("239.1.2.3", ["192.0.2.1", "198.51.100.1"], ["192.0.2.2", "198.51.100.2"]),
        ("ff05::1:2345", ["fd00:a::1", "fd00:b::1"], ["fd00:a::2", "fd00:b::2"]),
    ] {
        let sandbox = Sandbox::isolated(&[]);
        let other = sandbox.add_host();
        sandbox.veth_to("a0", &other, "a0");
        sandbox.veth_to("b0", &other, "b0");
        let mut hosts = [start(&sandbox, group, near), start(&other, group, far)];
        // The sender's own host gets its copy through shared memory, and the other by RoCE.
        for (mark, port) in [1, 2, 1, 2].into_iter().enumerate() {
            hosts[0].perform(&format!("send {port} {mark}"));
            hosts.iter_mut().for_each(|host| host.perform(&format!("{port} {mark}")));
        }
    }
}

#[test]
fn two_ports_on_one_network_each_hear_a_packet_once() {
    for (group, addresses) in
        [("239.1.2.3", ["192.0.2.1", "192.0.2.2"]), ("ff05::1:2345", ["fd00::1", "fd00::2"])]
    {
        let sandbox = Sandbox::isolated(&[]);
        sandbox.veth("a0", "b0");
        let mut feeds = start(&sandbox, group, addresses);
        for mark in 0..3 {
            feeds.perform(&format!("send 1 {mark}"));
            feeds.perform(&format!("both {mark}"));
        }
    }
}
