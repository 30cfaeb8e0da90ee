//! `uhca run --fail` and `uhca inject call`.

use uhca_control::failure::SendStatus;
use uhca_tests::{Sandbox, Setting};

/// Those that `failing calls` makes twice, with the default error number.
const CALLS: &str = "ibv_get_device_list ibv_open_device ibv_query_device ibv_query_port \
    ibv_query_gid ibv_query_pkey ibv_query_gid_table ibv_alloc_pd ibv_create_comp_channel \
    ibv_create_cq ibv_create_qp_ex ibv_modify_qp ibv_req_notify_cq ibv_post_recv ibv_post_send \
    ibv_wr_complete ibv_get_cq_event ibv_poll_cq ibv_destroy_qp ibv_destroy_cq ibv_dereg_mr \
    ibv_dealloc_pd rdma_create_event_channel rdma_create_id rdma_bind_addr rdma_listen \
    rdma_resolve_addr rdma_get_cm_event rdma_resolve_route rdma_connect rdma_accept rdma_reject";

#[test]
fn each_call_fails_once_in_its_own_way_and_the_monitor_shows_it() {
    let host = Sandbox::isolated(&[]);
    let _daemon = host.start_daemon();
    let mut monitor = host.uhca(["monitor"]).spawn();
    monitor.wait_for("listening");
    let options = CALLS.split_whitespace().map(|call| format!("--fail={call}:1"));
    let others = ["--fail=ibv_reg_mr:2:EFAULT@failing", "--fail=ibv_reg_mr:1@another"];
    let options = options.chain(others.map(String::from));
    host.run_with(options, [&host.program("failing"), "calls"]).succeed();
    let line = monitor.wait_for("call 2 of ibv_reg_mr fails with EFAULT in failing[");
    assert!(line.contains("uhca0"), "{line}");
    monitor.wait_for("call 1 of rdma_reject fails with ENOMEM");
}

#[test]
fn a_send_request_ends_with_each_status_and_the_peer_sees_only_its_own_refusals() {
    for setting in [Setting::shared_memory(&[]), Setting::wire(&[])] {
        let host = &setting.sandbox;
        let cases = SendStatus::ALL.iter().flat_map(|status| [status.name; 6]).enumerate();
        let options =
            cases.map(|(case, name)| format!("--fail=completion:{}:{name}", 3 * case + 2));
        let options = options.chain(setting.run_options.iter().map(|it| it.to_string()));
        let statuses = SendStatus::ALL.iter().map(|status| status.number.to_string());
        host.run_with(options, [&host.program("failing"), "completions"]).args(statuses).succeed();
    }
}

#[test]
fn a_datagram_gets_only_a_status_that_it_can_have() {
    let host = Sandbox::new(&[]);
    let options = ["--fail=completion:1:RETRY_EXC_ERR", "--fail=completion:2"];
    host.run_with(options, [&host.program("failing"), "datagrams"]).succeed();
}

#[test]
fn env_and_script_take_failures_too_and_an_impossible_one_is_refused() {
    let host = Sandbox::new(&["ibv_devinfo"]);
    let file = host.write("faults", "uhca-script 1\n");
    let script = host.uhca(["inject", "script", "--fail", "ibv_open_device:1"]).arg(file);
    script.args(["--", "ibv_devinfo"]).output().assert_contains("Failed to open device");
    let shell = r#"eval "$(uhca env --fail ibv_get_device_list:1)"; ibv_devinfo; uhca stop"#;
    host.command(["sh", "-c", shell]).output().assert_contains("Cannot allocate memory");
    let refused = host.run_with(["--fail", "ibv_destroy_qp:1:ENOMEM"], ["true"]).output();
    assert!(!refused.status.success());
    refused.assert_contains("it can give EBUSY, EIO");
}

#[test]
fn a_running_program_meets_a_failure_counted_from_now_if_it_has_agreed() {
    let host = Sandbox::new(&[]);
    let program = host.program("failing");
    let inject = || host.uhca(["inject", "call", "uhca0", "ibv_alloc_pd:2:EIO"]);
    let mut plain = host.run([&program, "later"]).spawn();
    plain.wait_for("ready");
    inject().output().assert_contains("--fail-later");
    let mut willing = host.run_with(["--fail-later"], [&program, "later"]).spawn();
    willing.wait_for("ready");
    inject().succeed();
    for answer in ["allocated", "Input/output error", "allocated"] {
        assert_eq!(willing.ask(""), answer);
        assert_eq!(plain.ask(""), "allocated");
    }
    let file = host.write("faults", "uhca-script 1\ncall uhca0 ibv_alloc_pd:1\n");
    host.uhca(["inject", "script"]).arg(file).succeed();
    // The process answers this only after it has heard of the script's end.
    inject().succeed();
    assert_eq!(willing.ask(""), "allocated");
}

#[test]
fn a_script_has_tested_something_only_if_its_call_was_met() {
    let host = Sandbox::new(&[]);
    let _daemon = host.start_daemon();
    let mut monitor = host.uhca(["monitor"]).spawn();
    monitor.wait_for("listening");
    for (nth, answer) in [(1, "Cannot allocate memory"), (2, "allocated")] {
        let steps =
            format!("uhca-script 1\nwait qps uhca0 count 1\ncall uhca0 ibv_alloc_pd:{nth}\n");
        let script = host.uhca(["inject", "script"]).arg(host.write("faults", steps));
        let mut script = script.args(["--", &host.program("failing"), "later"]).spawn();
        script.wait_for("ready");
        monitor.wait_for(&format!("call ibv_alloc_pd:{nth}:ENOMEM pid"));
        assert_eq!(script.ask(""), answer);
        let output = script.finish();
        assert_eq!(output.status.success(), nth == 1, "{output}");
        assert_eq!(output.stderr.contains("nothing was tested"), nth == 2, "{output}");
    }
}
