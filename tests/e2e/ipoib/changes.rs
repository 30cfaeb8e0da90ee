//! An interface follows its port, the manager and its peers.

use uhca_tests::ipoib::{Node, Rig};

/// Keeps the host from asking for its neighbours again, which would hide a stale way in time.
fn trust_neighbours(node: &Node) {
    node.ip("ntable change name arp_cache dev ib0 base_reachable 3600000 delay_probe 3600000");
}

fn has_carrier(node: &Node) -> bool {
    node.show("ib0")["flags"].as_array().unwrap().contains(&"LOWER_UP".into())
}

#[test]
fn carrier_needs_an_active_port_and_a_join() {
    let mut rig = Rig::new(&[]);
    let [(a, mut near), (b, far)] = [2, 3].map(|number| rig.host(number));
    a.reach("10.0.0.3");
    assert!(has_carrier(&a));
    a.ip("link set ib0 mtu 1500");
    rig.fabric.cable("node0002/1", "down");
    near.expect("down");
    assert!(!has_carrier(&a));
    rig.manager.wait_for_sweep();
    rig.fabric.cable("node0002/1", "up");
    near.expect("up");
    assert_eq!(a.show("ib0")["mtu"], 1500);
    assert!(has_carrier(&a));
    a.reach("10.0.0.3");
    b.reach("fd00::2");

    // The port stays active, but there is no group to join.
    rig.manager.kill();
    rig.fabric
        .sandbox
        .write("partitions.conf", "Default=0x7fff, ipoib : ALL=full;\nblue=0x10 : ALL=full;\n");
    rig.manager = rig.fabric.manage("");
    let mut child = a.create("blue", "--pkey 0x10");
    a.reach("10.0.0.3");
    child.dropped();
    rig.repartition("Default=0x7fff, ipoib : ALL=full;\nblue=0x10, ipoib : ALL=full;\n");
    child.expect("up");
    rig.finish([near, far, child]);
}

#[test]
fn a_new_manager_is_joined_again() {
    let mut rig = Rig::new(&[]);
    let [(a, near), (_b, far)] = [2, 3].map(|number| rig.host(number));
    a.reach("10.0.0.3");
    rig.manager.kill();
    a.reach("10.0.0.3");
    rig.manager = rig.fabric.start_manager("node0004", "");
    rig.manager.wait_for_sweep();
    // A newcomer is heard only by those whom the new manager has put in its groups.
    let (c, third) = rig.host(1);
    for address in ["10.0.0.2", "10.0.0.3", "fd00::2", "fd00::3"] {
        c.reach(address);
    }
    rig.finish([near, far, third]);
}

#[test]
fn a_new_lid_is_followed_at_both_ends() {
    let mut rig = Rig::new(&["ibportstate"]);
    let [(a, near), (b, far)] = [2, 3].map(|number| rig.host(number));
    [&a, &b].into_iter().for_each(trust_neighbours);
    a.reach("10.0.0.3");
    // A manager with no cache keeps the LIDs that it finds.
    for (lid, from, to) in [(77, &a, "10.0.0.3"), (78, &b, "10.0.0.2")] {
        rig.manager.kill();
        rig.fabric.query(&format!("ibportstate -D 0,1,2 1 lid {lid}"));
        rig.manager = rig.fabric.manage("");
        assert_eq!(rig.fabric.lids(["node0002"]), [lid]);
        from.reach(to);
    }
    // Here the peer gets no event of its own.
    rig.fabric.query("ibportstate -D 0,1,2 1 lid 79");
    rig.manager.sweep();
    b.reach("10.0.0.2");
    rig.finish([near, far]);
}

#[test]
fn a_partition_may_move_in_the_table_go_and_return() {
    const DEFAULT: &str = "Default=0x7fff, ipoib : ALL=full;\n";
    const BLUE: &str = "blue=0x10, ipoib : ALL=full;\n";
    let mut rig = Rig::partitioned(&["smpquery"], &[DEFAULT, BLUE].concat());
    let [a, b] = [2, 3].map(|number| rig.node(number));
    let mut ends = [&a, &b].map(|node| node.interface("ib0", 0, "--pkey 0x10"));
    let [lid] = rig.fabric.lids(["node0002"]);
    let table = |rig: &Rig| rig.fabric.query(&format!("smpquery pkeys {lid}"));
    table(&rig).assert_contains("0: 0xffff 0x8010 0x0000");
    a.reach("10.0.0.3");

    rig.repartition(&[DEFAULT, &BLUE.replace("ipoib", "ipoib, indx0")].concat());
    table(&rig).assert_contains("0: 0x8010 ");
    a.reach("10.0.0.3");
    b.reach("fd00::2");

    rig.repartition(DEFAULT);
    ends.iter_mut().for_each(|end| drop(end.expect("down")));
    assert!(!has_carrier(&a));
    rig.repartition(&[DEFAULT, BLUE].concat());
    ends.iter_mut().for_each(|end| drop(end.expect("up")));
    a.reach("10.0.0.3");
    b.reach("fd00::2");
    rig.finish(ends);
}

#[test]
fn a_peer_that_starts_again_is_reached_at_its_new_qp() {
    let rig = Rig::new(&[]);
    let [(a, near), (b, old)] = [2, 3].map(|number| rig.host(number));
    trust_neighbours(&a);
    a.reach("10.0.0.3");
    let qpn = old.qpn();
    drop(old);
    let far = b.interface("ib0", 0, "");
    assert_ne!(far.qpn(), qpn);
    a.reach("10.0.0.3");
    rig.finish([near, far]);
}
