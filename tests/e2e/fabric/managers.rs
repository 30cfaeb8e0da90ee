//! opensm brings fabrics up, hands them over, and protects them.

use std::collections::BTreeSet;

use uhca_tests::{Fabric, Output, Signal, wait_until};

use super::values::{expect, number, records};

/// Checks the fabric that opensm makes with these options, and returns it and the log.
fn bring_up(name: &str, options: &str) -> (Fabric, Output) {
    let fabric = Fabric::new(name, &["sminfo"]);
    let topology = Fabric::topology(name);
    let count = |start: &str| topology.lines().filter(|line| line.starts_with(start)).count();
    let mut manager = fabric.start_manager(Fabric::FIRST, options);
    manager.wait_for_sweep();

    let ends = fabric.link_ends();
    assert_eq!(ends.len(), count("["));
    assert_eq!(ends.iter().find(|end| end.state != "Active" || end.lid == 0), None);
    let lids: BTreeSet<_> = ends.iter().map(|end| end.lid).collect();
    assert_eq!(lids.len(), count("Ca") + count("Switch"));
    // By LID, from the far end, so through the tables both ways.
    let last = format!("node{:04}", count("Ca"));
    fabric.on(&last, "sminfo").succeed().assert_contains("SMINFO_MASTER");

    let log = manager.kill_without_errors();
    log.assert_contains("Entering MASTER state");
    (fabric, log)
}

fn route_with(name: &str, engine: &str) {
    let (_, log) = bring_up(name, &format!("routing_engine {engine}"));
    // An engine that fails gives way to minhop.
    log.assert_contains(&format!("{engine} tables configured on all switches"));
}

#[test]
fn each_fabric_comes_up_and_is_discovered_as_its_file_has_it() {
    for name in ["one-switch", "two-spine", "fat-tree-648"] {
        let (fabric, _) = bring_up(name, "");
        let found = fabric.query("ibnetdiscover").stdout;
        assert!(records(&found) == records(&Fabric::topology(name)), "{name} is not\n{found}");

        fabric.sandbox.uhca(["fabric", "unload"]).succeed();
        let again = Fabric::load(fabric.sandbox, &found);
        assert!(records(&again.query("ibnetdiscover").stdout) == records(&found), "{name}");
    }
}

#[test]
fn ftree_routes_the_trees() {
    route_with("two-spine", "ftree");
    route_with("fat-tree-648", "ftree");
}

#[test]
fn updn_routes_the_trees() {
    route_with("two-spine", "updn");
    route_with("fat-tree-648", "updn");
}

#[test]
fn a_manager_of_higher_priority_takes_over() {
    let fabric = Fabric::new("two-spine", &["sminfo"]);
    // opensm does not take a handover that comes while it is still discovering, and then waits a
    // minute. So the first one sweeps when the second is ready, not on the trap.
    let mut first = fabric.manage("sm_priority 1\nsweep_on_trap FALSE");
    let [old, new] = fabric.lids(["node0001", "node0004"]);
    let mut second = fabric.start_manager("node0004", "sm_priority 9");
    first.process.wait_for("num:144");
    second.process.wait_for("Entering STANDBY state");
    first.process.signal(Signal::SIGHUP);
    first.process.wait_for("Entering STANDBY state");
    second.wait_for_sweep();

    let master = fabric.on("node0002", "sminfo").succeed();
    master.assert_contains(&format!("sm lid {new} sm guid 0x200000100000081,"));
    master.assert_contains("priority 9 state 3 SMINFO_MASTER");
    fabric.query(&format!("sminfo {old}")).assert_contains("priority 1 state 2 SMINFO_STANDBY");
    assert_eq!(fabric.wait_active().len(), 16);

    let is_sm = || fabric.query(&format!("smpquery portinfo {new} 1")).stdout.contains("IsSM\n");
    assert!(is_sm());
    second.kill_without_errors();
    wait_until("IsSM to end with its manager", || !is_sm());
}

#[test]
fn an_m_key_keeps_out_those_who_lack_it() {
    let fabric = Fabric::new("one-switch", &["smpquery"]);
    let mut manager = fabric.start_manager(Fabric::FIRST, "m_key 0x1234\nm_key_protection_level 2");
    manager.wait_for_sweep();
    manager.kill_without_errors();
    let with_key = |port: &str| fabric.query(&format!("smpquery -y 0x1234 -K -D portinfo {port}"));
    let wanted = [("Mkey", "0x0000000000001234"), ("ProtectBits", "2"), ("MkeyViolations", "0")];
    for port in ["0,1 0", "0,1,2 1"] {
        expect(&with_key(port), &wanted);
        for key in ["", "-y 0x1235"] {
            let line = format!("smpquery -t 20 {key} -D portinfo {port}");
            let refused = fabric.on(Fabric::FIRST, &line).output();
            assert!(!refused.status.success(), "{refused}");
        }
        assert!(number(&with_key(port), "MkeyViolations") >= 2);
    }

    // At level 1 anyone may read all but the key, and still not write.
    fabric.query("ibportstate -y 0x1234 -D 0,1,2 1 mkeyprot 1");
    let open = fabric.query("smpquery -K -D portinfo 0,1,2 1");
    expect(&open, &[("Mkey", "0x0000000000000000"), ("LinkState", "Active")]);
    let refused = fabric.on(Fabric::FIRST, "ibportstate -t 100 -D 0,1,2 1 lid 77").output();
    assert!(!refused.status.success(), "{refused}");
    assert_eq!(number(&with_key("0,1,2 1"), "Lid"), number(&open, "Lid"));
}
