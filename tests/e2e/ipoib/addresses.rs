//! ARP, neighbour discovery and DHCP: their effect, and their form on the fabric.

use serde_json::Value;
use uhca_tests::ipoib::{Node, Rig};
use uhca_tests::wait_until;

/// The first IPv6 address with that start, once duplicate address detection has ended.
#[track_caller]
fn settled(node: &Node, start: &str) -> Value {
    let mut found = None;
    wait_until("duplicate address detection", || {
        let shown = node.show("ib0");
        let mut all = shown["addr_info"].as_array().unwrap().iter();
        found = all.find(|it| it["local"].as_str().unwrap().starts_with(start)).cloned();
        found.as_ref().is_some_and(|it| it["tentative"].is_null() || it["dadfailed"] == true)
    });
    found.unwrap()
}

#[test]
fn neighbours_are_found_with_addresses_of_20_bytes() {
    let rig = Rig::new(&["tshark"]);
    let a = rig.node(2);
    let near = a.interface("ib0", 0, "--capture ib0.pcap");
    let (b, far) = rig.host(3);
    a.reach("10.0.0.3");
    a.reach("fd00::3");

    a.ip("address add fd00::3/64 dev ib0");
    b.ip("address add fd00::33/64 dev ib0");
    assert_eq!(settled(&a, "fd00::3")["dadfailed"], true);
    for start in ["fd00::33", "fe80:"] {
        let [address, _] = [settled(&b, start), settled(&a, "fe80:")];
        assert!(address["dadfailed"].is_null(), "{address}");
        a.reach(&format!("-I ib0 {}", address["local"].as_str().unwrap()));
    }
    let [own, peer] = [&near, &far].map(|it| it.address.replace(':', ""));
    rig.finish([near, far]);

    let fields = "arp.opcode arp.hw.type arp.hw.size arp.src.hw arp.src.proto_ipv4 icmpv6.type \
        icmpv6.opt.length icmpv6.opt.linkaddr icmpv6.checksum.status infiniband.grh.dgid _ws.malformed";
    let rows = rig.decode("ib0.pcap", "infiniband", fields);
    assert!(rows.iter().all(|row| row[10].is_empty()), "{rows:?}");
    let lines: Vec<_> = rows.iter().map(|row| row.join(" ").trim().to_owned()).collect();
    for line in [
        format!("1 32 20 {own} 10.0.0.2     ff12:401b:ffff::ffff:ffff"),
        format!("2 32 20 {peer} 10.0.0.3"),
        format!("135 3 0000{own} 1 ff12:601b:ffff::1:ff00:3"),
        format!("136 3 0000{peer} 1"),
    ] {
        assert!(lines.contains(&line), "no {line:?} in {lines:#?}");
    }
}

#[test]
fn a_stock_client_gets_a_lease_in_the_form_of_rfc_4390() {
    let rig = Rig::new(&["busybox", "dnsmasq", "tshark"]);
    let (server, far) = rig.host(3);
    let dnsmasq = "dnsmasq --no-daemon --conf-file=/dev/null --port=0 --interface=ib0 --no-ping \
        --dhcp-leasefile=leases --dhcp-range=10.0.0.100,10.0.0.199 --no-resolv --no-hosts";
    let mut dnsmasq = server.command(dnsmasq).spawn();
    dnsmasq.wait_for("IP range");
    let lease = |number: u8| {
        let node = rig.node(number);
        let mut interface = node.create("ib0", &format!("--capture {number}.pcap"));
        interface.expect("up");
        // Unlike a lost DISCOVER, a lost ping costs no second.
        node.ip(&format!("address add 10.0.0.{number}/24 dev ib0"));
        node.reach("10.0.0.3");
        node.ip("-4 address flush dev ib0");
        // With no script, the client changes nothing.
        let client =
            node.command("busybox udhcpc -i ib0 -f -q -n -T 1 -t 30 -s /bin/true").succeed();
        let mut words = client.stderr.split("lease of ").nth(1).expect("a lease").split(' ');
        let address = words.next().unwrap().to_owned();
        node.ip(&format!("address add {address}/24 dev ib0"));
        server.reach(&address);
        (address, interface)
    };
    let [(first, near), (second, other)] = [2, 4].map(lease);
    assert!(first != second && first.starts_with("10.0.0.1"), "{first} and {second}");
    // The server knows the client by its P_Key and its port's GUID.
    let identifier = "ff:00:00:ff:ff:00:03:00:20:02:00:00:01:00:00:00:51";
    let leases = server.command("cat leases").succeed();
    leases.assert_contains(&format!("{first} * {identifier}"));
    rig.finish([near, far, other]);

    let fields =
        "dhcp.option.dhcp dhcp.hw.type dhcp.hw.len dhcp.flags.bc udp.payload _ws.malformed";
    let rows = rig.decode("2.pcap", "infiniband && dhcp", fields);
    for kind in ["1", "2", "3", "5"] {
        let row = rows.iter().find(|row| row[0] == kind).expect("each step of a lease");
        assert!(
            row[1].starts_with("0x20") && row[2..4] == ["0", "1"] && row[5].is_empty(),
            "{row:?}"
        );
        assert_eq!(row[4][2 * 28..2 * 44], "00".repeat(16), "chaddr");
        let has_identifier = row[4].contains(&format!("3d11{}", identifier.replace(':', "")));
        assert!(has_identifier || ["2", "5"].contains(&kind), "{row:?}");
    }
}
