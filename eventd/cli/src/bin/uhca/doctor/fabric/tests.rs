use std::time::Instant;

use uhca_control::fabric::{NodeId, Speed, Width};
use uhca_subnet::fabric::Fabric;
use uhca_subnet::topology::fat_tree;
use uhca_subnet::topology::rate::Rate;

use super::*;
use crate::doctor::Status;

/// Two spines come first, then two leaves with two HCAs each.
const LEAF_2: u32 = 3;
const HCA_1: usize = 4;
const HCA_2: usize = 5;

fn report(pulled: &[(u32, u8)]) -> FabricReport {
    let topology = fat_tree(4, 4, Rate(Width::X4, Speed::Edr)).unwrap();
    let mut fabric = Fabric::new(topology, Instant::now()).unwrap();
    for &(node, number) in pulled {
        assert!(fabric.set_cable(PortId { node: NodeId(node), number }, false, Instant::now()));
    }
    fabric.report()
}

/// As a master on the first HCA leaves it.
fn managed(pulled: &[(u32, u8)]) -> FabricReport {
    let mut report = report(pulled);
    (1..).zip(&mut report.topology.nodes).for_each(|(lid, node)| node.end_ports[0].lid = lid);
    for port in report.ports.iter_mut().flatten().filter(|it| it.state != State::Down as u8) {
        port.state = State::Active as u8;
        port.sm_lid = HCA_1 as u16 + 1;
    }
    report.ports[HCA_1][1].is_sm = true;
    report
}

#[track_caller]
fn assert_failure(report: &FabricReport, name: &str, finding: &str, remedy: &str) {
    let checks = examine(report);
    let failures: Vec<_> = checks.iter().filter(|it| it.status == Status::Failure).collect();
    let [failure] = failures[..] else { panic!("{checks:#?}") };
    assert!(failure.name == name && failure.finding.contains(finding), "{failure:#?}");
    assert!(failure.remedy.as_ref().unwrap().contains(remedy), "{failure:#?}");
}

#[test]
fn a_master_with_a_standby_is_healthy_and_a_pulled_cable_only_a_warning() {
    let mut report = managed(&[(LEAF_2, 3)]);
    report.ports[HCA_2][1].is_sm = true;
    let found: Vec<_> = examine(&report).iter().map(|it| (it.name, it.status)).collect();
    let names = ["loaded", "cables", "manager", "master", "ports", "islands"];
    let expected = names.map(|it| (it, if it == "cables" { Status::Warning } else { Status::Ok }));
    assert_eq!(found, expected);
}

#[test]
fn no_manager_is_told_from_one_that_has_ended() {
    let start = "`uhca run --node 0x0200000100000050 opensm`";
    assert_failure(&report(&[]), "manager", "ports stay in Init", start);
    let mut report = managed(&[]);
    report.ports[HCA_1][1].is_sm = false;
    assert_failure(&report, "manager", "last master was on \"node0001 HCA-1\"/1", start);
}

#[test]
fn a_manager_without_a_link_is_told_why() {
    let mut report = managed(&[(HCA_1 as u32, 1)]);
    assert_failure(
        &report,
        "manager_link",
        "pulled",
        "`uhca fabric cable 0x0200000100000050/1 up`",
    );
    report.ports[HCA_1][1].pulled = false;
    assert_failure(&report, "manager_link", "no width or speed in common", "ibportstate");
    report.ports[2][1].phys_state = PhysState::Disabled as u8;
    assert_failure(&report, "manager_link", "\"leaf01\"/1 is disabled", "enable it");
    report.topology.cables.retain(|cable| cable.ends[1].node.0 != HCA_1 as u32);
    assert_failure(&report, "manager_link", "no cable", "--node 0x0200000100000060");
}

#[test]
fn a_manager_may_be_not_yet_master_or_a_standby_or_one_of_two_masters() {
    let mut fresh = report(&[]);
    fresh.ports[HCA_1][1].is_sm = true;
    assert_failure(&fresh, "master", "not master yet", "first sweep");
    let mut report = managed(&[]);
    report.ports[HCA_1][1].is_sm = false;
    report.ports[HCA_2][1].is_sm = true;
    assert_failure(&report, "master", "names LID 5", "standby takes over");
    report.ports[HCA_1][1].is_sm = true;
    report.ports[HCA_2][1].sm_lid = 6;
    assert_failure(&report, "master", "each act as master", "sm_key");
}

#[test]
fn an_island_and_ports_left_in_init_are_named() {
    let cut = managed(&[(LEAF_2, 3), (LEAF_2, 4)]);
    assert_failure(
        &cut,
        "islands",
        "\"leaf02\"/0, \"node0003 HCA-1\"/1",
        "0x0200000200000020/2 up",
    );
    let mut report = managed(&[]);
    report.ports[LEAF_2 as usize][4].state = State::Init as u8;
    assert_failure(&report, "ports", "Init or Armed: \"leaf02\"/4", "SIGHUP");
}
