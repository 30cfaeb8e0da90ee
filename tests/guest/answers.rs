//! The same calls on uhca and on Soft-RoCE get the same answers.

use std::collections::BTreeSet;

use crate::rig::{Family, Rig, Side};

/// The cases whose answers differ, with uhca's answer.
fn known_differences() -> BTreeSet<&'static str> {
    let lines = include_str!("../data/soft-roce-differences.txt").lines();
    lines.filter(|line| !line.is_empty() && !line.starts_with('#')).collect()
}

/// Returns uhca's lines that are not Soft-RoCE's.
fn differences(rig: &Rig, program: &str, at_least: usize) -> Vec<String> {
    let program = rig.sandbox.program(program);
    let [ours, theirs] = [Side::Uhca, Side::SoftRoce].map(|side| {
        rig.command(side, &[&program, side.device(), side.address(Family::Ipv4)]).succeed().stdout
    });
    let count = ours.lines().count();
    assert!(count >= at_least && count == theirs.lines().count(), "{ours}\n{theirs}");
    let pairs = ours.lines().zip(theirs.lines()).filter(|(ours, theirs)| ours != theirs);
    pairs.inspect(|(_, theirs)| println!("Soft-RoCE: {theirs}")).map(|it| it.0.into()).collect()
}

#[test]
fn edge_cases_and_random_sequences_differ_only_as_listed() {
    let rig = Rig::new(&[]);
    let programs = [("verbs_answers", 600), ("cm_answers", 100), ("random_answers", 2000)];
    let found = programs.map(|(program, count)| differences(&rig, program, count)).concat();
    assert_eq!(BTreeSet::from_iter(found.iter().map(String::as_str)), known_differences());
}
