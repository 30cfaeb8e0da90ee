//! `uhca inject sweep`.

use std::fs;
use std::path::Path;

use serde_json::Value;
use uhca_tests::{Cmd, Sandbox};

fn sweep(host: &Sandbox, options: &str, script: &str) -> Cmd {
    let options = options.split_whitespace();
    host.uhca(["inject", "sweep"]).args(options).args(["--", "sh", "-c", script])
}

/// Gives each run as `POINT VERDICT`, without the name of its process.
fn verdicts(report: &Value) -> Vec<String> {
    let line = |run: &Value| {
        let (point, _) = run["point"].as_str().unwrap().split_once('@').unwrap();
        format!("{point} {}", run["verdict"].as_str().unwrap())
    };
    report["runs"].as_array().unwrap().iter().map(line).collect()
}

#[test]
fn a_crash_a_leak_and_a_hang_are_found_behind_a_script_and_nothing_stays() {
    let host = Sandbox::new(&["setsid"]);
    let pids = host.dir().join("pids");
    let script =
        format!("setsid sleep 600 & echo $! >>{pids:?}; {}; true", host.program("careless"));
    let output = sweep(&host, "--json --timeout 2s", &script).output();
    assert_eq!(output.status.code(), Some(1), "{output}");
    let report = output.json();
    let expected = [
        "ibv_get_device_list:1:ENOMEM handled",
        "ibv_open_device:1:ENOMEM handled",
        "ibv_alloc_pd:1:ENOMEM crashed",
        "ibv_dealloc_pd:1:EBUSY handled",
        "ibv_reg_mr:1:ENOMEM leaked",
        "ibv_dereg_mr:1:EBUSY handled",
        "ibv_create_cq:1:ENOMEM hung",
        "ibv_destroy_cq:1:EBUSY handled",
    ];
    assert_eq!(verdicts(&report), expected, "{output}");
    output.assert_contains("careless` died of SIGSEGV").assert_contains("left 1 PD, 1 context");
    let pids = fs::read_to_string(pids).unwrap();
    assert_eq!(pids.lines().count(), expected.len() + 1);
    assert!(pids.lines().all(|pid| !Path::new("/proc").join(pid).exists()));

    let again = host.command(["sh", "-c", report["runs"][2]["repeat"].as_str().unwrap()]).output();
    again.assert_contains("1 of 1 points tried, 1 crashed");
}

#[test]
fn a_peer_that_only_waits_is_no_finding_and_nor_are_librdmacms_own_objects() {
    let host = Sandbox::new(&[]);
    let program = host.program("careless");
    let script = format!("({program} client </dev/null || sleep 600) | {program} server");
    let output =
        sweep(&host, "--json --timeout 1s --call rdma_create_event_channel", &script).succeed();
    let mut verdicts = verdicts(&output.json());
    verdicts.sort();
    let point = "rdma_create_event_channel:1:EMFILE";
    assert_eq!(verdicts, [format!("{point} handled"), format!("{point} peer_waited")], "{output}");
}

#[test]
fn a_seed_repeats_its_sample_and_a_sweep_that_tests_nothing_fails() {
    let host = Sandbox::new(&["ibv_devinfo"]);
    let sample = |seed| {
        let options = format!("--json --allow-leaks --sample 2 --seed {seed}");
        verdicts(&sweep(&host, &options, "ibv_devinfo").succeed().json())
    };
    let first = sample(1);
    assert_eq!((first.len(), &first), (2, &sample(1)));
    for (options, script, reason) in [
        ("", "echo broken; false", "its output: broken"),
        ("", "true", "none of its processes used"),
        ("--timeout 50ms", "sleep 600", "did not end in time"),
        ("--call ibv_post_send", "ibv_devinfo", "none of those calls"),
        ("--only ibv_open_device:9", "ibv_devinfo", "nothing was tested"),
    ] {
        let output = sweep(&host, options, script).output();
        assert!(!output.status.success(), "{output}");
        output.assert_contains(reason);
    }
}
