//! Addresses, the fields of the IP and UDP headers, and multicast.

use std::collections::{BTreeMap, BTreeSet};

use uhca_tests::{Connection, Host, Process, all_cores, cm_pair};

use super::rig::{Crowd, IPV4, IPV6, NETDEV, Rig, peer};

#[test]
fn addresses_that_come_and_go_are_followed() {
    let rig = Rig::new(&[], IPV4);
    let mut first = rig.connect(IPV4);
    for (addresses, prefix) in
        [(["198.51.100.1", "198.51.100.2"], 24), (IPV6, 64), (["fe80::1", "fe80::2"], 64)]
    {
        rig.add_addresses(NETDEV, addresses);
        let mut later = rig.connect_with(addresses, |end| end.arg("14"));
        later.exchange(2, 5000);
        rig.b.ip(&format!("address delete {}/{prefix} dev {NETDEV}", addresses[1]));
        later.expect_sends_to_fail();
        first.exchange(1, 5000);
    }
    first.close();
}

/// tshark, printing these fields of each RC send of one packet that the host's netdevs see.
fn capture(host: &Host, netdevs: &[&str], fields: &[&str]) -> Process {
    capture_where(host, "infiniband.bth.opcode == 4", netdevs, fields)
}

fn capture_where(host: &Host, filter: &str, netdevs: &[&str], fields: &[&str]) -> Process {
    let mut tshark = host
        .admin(["tshark", "-l", "-n", "-f", "udp", "-Y", filter])
        .args(netdevs.iter().flat_map(|netdev| ["-i", netdev]))
        .args(["-T", "fields", "-E", "separator=/s", "-e", "udp.dstport"])
        .args(fields.iter().flat_map(|field| ["-e", field]))
        .env("HOME", "/nonexistent")
        .env_remove("TMPDIR")
        .spawn();
    tshark.wait_for("Capture started");
    tshark
}

fn next_packet(tshark: &mut Process) -> Vec<String> {
    tshark.wait_for("4791 ").split_whitespace().skip(1).map(str::to_owned).collect()
}

/// Unlike a kill, this lets it remove its temporary file.
fn stop(mut tshark: Process) {
    tshark.signal(uhca_tests::Signal::SIGTERM);
    tshark.finish();
}

#[test]
fn packets_have_their_class_without_ecn_and_the_routes_hop_limit_and_leave_by_their_netdev() {
    let rig = Rig::new(&["tshark"], IPV4);
    // Both links are in the same subnets, so the routing table would choose the first.
    let second = [["192.0.2.3", "192.0.2.4"], ["2001:db8::3", "2001:db8::4"]];
    rig.add_addresses(NETDEV, IPV6);
    rig.link("v1", second[0]);
    rig.add_addresses("v1", second[1]);
    for host in rig.hosts() {
        let loosen = "for f in /proc/sys/net/ipv4/conf/*/rp_filter; do \
                      [ $(cat $f) != 1 ] || echo 2 >$f; done";
        host.admin(["sh", "-ec", loosen]).succeed();
        let hops = "cd /proc/sys/net; echo 33 | tee ipv4/ip_default_ttl ipv6/conf/*/hop_limit";
        host.admin(["sh", "-ec", hops]).succeed();
    }
    let fields =
        ["frame.interface_name", "ip.src", "ipv6.src", "ip.dsfield", "ipv6.tclass", "ip.ttl"];
    let mut tshark = capture(&rig.b, &["v0", "v1"], &[&fields[..], &["ipv6.hlim"]].concat());
    let mut expected = BTreeSet::new();
    for (netdev, [a, b]) in [("v0", IPV4), ("v1", second[0]), ("v0", IPV6), ("v1", second[1])] {
        Connection::open(peer(&rig.a, netdev, "rc", a), peer(&rig.b, netdev, "rc", b))
            .exchange(1, 64);
        let class = if a.contains(':') { "0x00000068" } else { "0x68" };
        expected.extend([a, b].map(|source| format!("{netdev} {source} {class} 33")));
    }
    let mut seen = BTreeSet::new();
    while seen != expected {
        seen.insert(next_packet(&mut tshark).join(" "));
        assert!(seen.is_subset(&expected), "{seen:#?}");
    }
    stop(tshark);
}

#[test]
fn the_connection_managers_packets_have_their_class() {
    let rig = Rig::new(&["tshark", "ucmatose"], IPV4);
    // A REQ that comes before the server listens gets a REJ, which belongs to no connection.
    let filter = "infiniband.mad.attributeid != 0x12";
    let mut tshark = capture_where(&rig.a, filter, &[NETDEV], &["ip.src", "ip.dsfield"]);
    let on = |host: &Host| host.run_with(["--netdev", NETDEV], ["ucmatose", "-C", "1"]);
    cm_pair(on(&rig.a), on(&rig.b).args(["-s", IPV4[0], "-t", "106"]));
    for source in IPV4.into_iter().rev() {
        let mut packets = std::iter::repeat_with(|| next_packet(&mut tshark));
        assert_eq!(packets.find(|packet| packet[0] == source).unwrap()[1], "0x68");
    }
    stop(tshark);
}

#[test]
fn the_source_port_varies_by_qp() {
    const QPS: usize = 8;
    let rig = Rig::new(&["tshark"], IPV4);
    let mut tshark =
        capture(&rig.a, &[NETDEV], &["ip.src", "infiniband.bth.destqp", "udp.srcport"]);
    let cores = all_cores();
    let mut crowd = Crowd::connect(&rig, QPS);
    crowd.exchange();
    crowd.close();
    drop(cores);
    // The hub's QPs are all in one process.
    let mut ports = BTreeMap::new();
    while ports.len() < QPS {
        let [source, qp, port] = next_packet(&mut tshark).try_into().expect("three fields");
        let port: u16 = port.parse().expect("a port");
        assert!(port >= 0xc000, "{port}");
        if source == IPV4[1] {
            assert_eq!(*ports.entry(qp).or_insert(port), port);
        }
    }
    assert!(ports.values().collect::<BTreeSet<_>>().len() >= QPS / 2, "{ports:?}");
    stop(tshark);
}

#[test]
fn multicast_reaches_the_members_on_both_hosts_once() {
    for (addresses, [group, other]) in
        [(IPV4, ["239.1.2.3", "239.1.2.4"]), (IPV6, ["ff05::1:2345", "ff05::1:2346"])]
    {
        let rig = Rig::new(&[], addresses);
        let start = |side: usize| {
            let mut end = peer(rig.hosts()[side], NETDEV, "ud", addresses[side]).spawn();
            end.wait_for("connected");
            end
        };
        let mut sender = start(0);
        let mut members = [0, 1, 1].map(start);
        for member in &mut members {
            member.perform(&format!("join {group}"));
            member.perform(&format!("join {other}"));
        }
        let mut round = |members: &mut [Process], to: &str, text: &str| {
            members.iter_mut().for_each(|member| member.perform("post"));
            sender.perform(&format!("tell {to} {text}"));
            for member in members {
                assert_eq!(member.ask("take"), format!("got {text}"), "{to}");
            }
        };
        // A spare receive would take a second copy, which the next round would then show.
        members.iter_mut().for_each(|member| member.perform("post"));
        round(&mut members, group, "one");
        round(&mut members, group, "two");
        members[2].perform(&format!("leave {group}"));
        round(&mut members[..2], group, "three");
        round(&mut members, other, "four");
    }
}
