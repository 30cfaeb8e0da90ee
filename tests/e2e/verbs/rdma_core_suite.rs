//! rdma-core's own test suite, as the distribution ships it, against Soft-RoCE's results.

use std::collections::BTreeMap;
use std::path::Path;

use uhca_tests::{Setting, all_cores, skip};

const SUITE: &str = "/usr/share/doc/rdma-core/tests";
/// The distribution's interpreter: no other has pyverbs.
const PYTHON: &str = "/usr/bin/python3";
/// Each test of rdma-core 44 that is not for one vendor's hardware, and its outcome on Soft-RoCE.
const SOFT_ROCE: &str = include_str!("../../data/soft-roce-suite.txt");
const EXPECTED_SKIPS: &str = include_str!("../../data/suite-skips.txt");
/// The reason of the only skips that depend on the machine. Where it has huge pages, they pass.
const NO_HUGE_PAGES: &str = "the machine has no huge pages";
const LEAST_PASSES: usize = 140;

/// Lines of a test's name and a remark.
fn table(text: &str) -> BTreeMap<&str, &str> {
    let lines = text.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
    lines.map(|line| line.split_once(' ').expect("a name and a remark")).collect()
}

fn has_huge_pages() -> bool {
    let count = std::fs::read_to_string("/sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages");
    count.is_ok_and(|count| count.trim() != "0")
}

/// Runs the named tests. The product's user is never root, whoever started the test.
fn run<'a>(setting: &Setting, names: impl Iterator<Item = &'a str>) -> serde_json::Value {
    let host = &setting.sandbox;
    host.command(["cp", "-RL", SUITE, "tests"]).succeed();
    host.command(["find", "tests", "-name", "*.gz", "-exec", "gzip", "-d", "{}", "+"]).succeed();
    host.write("suite.py", include_str!("../../programs/suite.py"));
    let argv = [PYTHON, "suite.py", "--dev", setting.device, "--gid", setting.gid_index];
    let _cores = all_cores();
    setting.server(&argv).args(names).succeed().json()
}

fn suite_passes(setting: &Setting) {
    if !Path::new(SUITE).join("run_tests.py").exists() {
        skip(&format!("no {SUITE} (`make deps` installs it, unless docs are excluded)"));
    }
    let soft_roce = table(SOFT_ROCE);
    let mut skips = table(EXPECTED_SKIPS);
    if has_huge_pages() {
        skips.retain(|_, reason| *reason != NO_HUGE_PAGES);
    }
    let results = run(setting, soft_roce.keys().copied());

    let mut surprises = Vec::new();
    for name in soft_roce.keys() {
        let [outcome, detail] =
            ["outcome", "detail"].map(|key| results[name][key].as_str().expect("a result"));
        let expected = if skips.contains_key(name) { "skipped" } else { "passed" };
        if outcome != expected {
            surprises.push(format!("{name} {outcome}, and should have {expected}: {detail}"));
        }
    }
    assert!(surprises.is_empty(), "{}", surprises.join("\n"));
    let passes = soft_roce.keys().filter(|name| results[name]["outcome"] == "passed").count();
    println!("{passes} of {} passed", soft_roce.len());
    assert!(passes >= LEAST_PASSES, "only {passes} passed");
    setting.assert_carried(1000);
}

#[test]
fn nothing_that_soft_roce_passes_may_be_skipped() {
    let soft_roce = table(SOFT_ROCE);
    assert_eq!(soft_roce.len(), 170);
    for name in table(EXPECTED_SKIPS).keys() {
        assert_eq!(soft_roce.get(name), Some(&"skipped"), "{name}");
    }
}

#[test]
fn the_suite_passes_over_shared_memory() {
    let setting = Setting::shared_memory(&["python3", "gzip", "find"]);
    suite_passes(&setting);
}

#[test]
fn the_suite_passes_over_the_wire() {
    let setting = Setting::wire(&["python3", "gzip", "find"]);
    suite_passes(&setting);
}
