//! Multicast groups, and the partitions that have a broadcast group each.

use uhca_tests::ipoib::Rig;
use uhca_tests::wait_until;

/// Blue has node0002 and node0003, and red node0002 and node0004.
const PARTITIONS: &str = "\
Default=0x7fff, ipoib : ALL=full;
blue=0x10, ipoib, mtu=5, Q_Key=0x1234 : 0x0200000100000051=full, 0x0200000100000071=full;
red=0x20, ipoib, mtu=3 : 0x0200000100000051=full, 0x0200000100000081=full;
";

/// Waits until the subnet administrator has node0003 in a group, or no longer.
#[track_caller]
fn wait_for_membership(rig: &Rig, mgid: &str, is_member: bool) {
    let query = format!("saquery --smkey 1 MCMR --mgid {mgid}");
    wait_until(&format!("membership of {mgid} to be {is_member}"), || {
        rig.fabric.query(&query).stdout.contains("fe80::200:1:0:71") == is_member
    });
}

#[test]
fn the_groups_of_the_host_are_joined_and_left() {
    let rig = Rig::new(&["saquery"]);
    let [(a, near), (b, far)] = [2, 3].map(|number| rig.host(number));
    let answer_groups = "echo 0 > /proc/sys/net/ipv4/icmp_echo_ignore_broadcasts";
    b.command("sh -c").arg(answer_groups).succeed();
    // Once a group's address has passed duplicate detection, Linux answers from it, and in vain.
    let stay_tentative = "echo 1000 > /proc/sys/net/ipv6/conf/ib0/dad_transmits";
    b.command("sh -c").arg(stay_tentative).succeed();
    for (group, mgid) in
        [("239.1.2.3", "ff12:401b:ffff::f01:203"), ("ff05::1:7", "ff12:601b:ffff::1:7")]
    {
        b.ip(&format!("address add {group} dev ib0 autojoin"));
        wait_for_membership(&rig, mgid, true);
        a.reach(&format!("-L -I ib0 {group}"));
        b.ip(&format!("address delete {group} dev ib0"));
        wait_for_membership(&rig, mgid, false);
    }
    let broadcast = "ff12:401b:ffff::ffff:ffff";
    wait_for_membership(&rig, broadcast, true);
    rig.finish([near, far]);
    wait_for_membership(&rig, broadcast, false);

    let _again = b.interface("ib0", 0, "");
    wait_for_membership(&rig, broadcast, true);
    b.ip("link delete ib0");
    wait_for_membership(&rig, broadcast, false);
}

#[test]
fn children_have_the_mtu_and_q_key_of_their_group_and_are_kept_apart() {
    let rig = Rig::partitioned(&[], PARTITIONS);
    let [a, b, c] = [2, 3, 4].map(|number| rig.node(number));
    let mut interfaces = Vec::new();
    for (name, pkey, mtu, qkey) in
        [("blue", "0x10", 4092, "0x1234"), ("red", "8020", 1020, "0xb1b")]
    {
        let mut child = a.create(name, &format!("--pkey {pkey}"));
        let up = child.expect("up");
        assert!(up["mtu"] == mtu && up["qkey"] == qkey, "{up}");
        assert_eq!(a.show(name)["mtu"], mtu);
        interfaces.push(child);
    }
    // All are in one IP network, so only the fabric can keep them apart.
    a.ip("address add 10.0.1.2/24 dev blue");
    a.ip("address add 10.0.1.22/24 dev red");
    interfaces.push(b.interface("blue", 1, "--pkey 0x8010"));
    let mut red = c.create("red", "--pkey 0x20");
    red.expect("up");
    c.ip("address add 10.0.1.4/24 dev red");
    a.ip("route add 10.0.1.4 dev red");
    a.reach("-I blue -M do -s 4064 10.0.1.3");
    a.reach("-I red 10.0.1.4");
    for (node, line) in [(&a, "-I red 10.0.1.3"), (&a, "-I blue 10.0.1.4"), (&b, "10.0.1.4")] {
        node.command(&format!("ping -n -c 1 -W 0.2 {line}"))
            .output()
            .assert_contains(" 0 received");
    }

    let mut outsider = c.create("blue", "--pkey 0x10");
    outsider.dropped();
    assert_ne!(c.show("blue")["operstate"], "UP");
    rig.finish(interfaces.into_iter().chain([red, outsider]));
}
