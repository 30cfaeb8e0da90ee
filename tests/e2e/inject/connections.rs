//! `uhca inject connection`, with librdmacm's stock programs.

use uhca_tests::ipoib::{Node, Rig};
use uhca_tests::{Cmd, Process, Setting, Signal, wait_until};

fn uhca(setting: &Setting, line: &str) -> Cmd {
    setting.sandbox.uhca(line.split(' '))
}

fn listen(setting: &Setting, argv: &[&str]) -> Process {
    let server = setting.server(argv).spawn();
    uhca(setting, "wait listener uhca0").succeed();
    server
}

fn ucmatose(setting: &Setting) -> Cmd {
    setting.client(&["ucmatose", "-s", setting.server_address])
}

#[test]
fn the_next_attempts_fail_also_after_a_restart_and_later_ones_succeed() {
    let setting = Setting::shared_memory(&["ucmatose"]);
    let server = listen(&setting, &["ucmatose"]);
    for words in [
        "--timeout --comm other",
        "--timeout --peer 192.0.2.9",
        "--reject --reason 10 --count 2 --comm ucmatose",
        "--timeout --peer 127.0.0.1",
    ] {
        uhca(&setting, &format!("inject connection uhca0 {words}")).succeed();
    }
    ucmatose(&setting).output().assert_contains("RDMA_CM_EVENT_REJECTED, error: 10");

    let old = setting.sandbox.daemon_pid();
    setting.sandbox.signal_daemon_alone(Signal::SIGKILL);
    wait_until("a new daemon", || setting.sandbox.daemon_pid().is_some_and(|new| Some(new) != old));
    uhca(&setting, "wait listener uhca0").succeed();
    let mut monitor = uhca(&setting, "monitor").spawn();
    monitor.wait_for("listening");
    ucmatose(&setting).output().assert_contains("RDMA_CM_EVENT_REJECTED, error: 10");
    ucmatose(&setting).output().assert_contains("RDMA_CM_EVENT_UNREACHABLE, error: -110");
    monitor.wait_for("connection to 127.0.0.1:7471 pid");

    uhca(&setting, "inject connection uhca0 --reject").succeed();
    uhca(&setting, "inject connection uhca0 --clear").succeed();
    ucmatose(&setting).succeed();
    server.succeed();
}

#[test]
fn a_servers_accept_times_out_and_its_client_on_another_host_is_rejected() {
    let setting = Setting::veth_1500(&["ucmatose"]);
    let mut server = listen(&setting, &["stdbuf", "-oL", "ucmatose"]);
    uhca(&setting, "inject connection uhca0 --timeout --peer 192.0.2.2").succeed();
    ucmatose(&setting).output().assert_contains("RDMA_CM_EVENT_REJECTED, error: 4");
    server.wait_for("RDMA_CM_EVENT_UNREACHABLE, error: -110");
}

fn both_ends_see_a_cut(setting: Setting) {
    let address = setting.server_address;
    let server = listen(&setting, &["sh", "-c", "exec rping -s -a $0 2>&1", address]);
    let client = setting.client(&["sh", "-c", "exec rping -c -a $0 2>&1", address]).spawn();
    uhca(&setting, "wait traffic uhca0 --packets 10").succeed();
    uhca(&setting, "inject connection uhca0 --cut").succeed();
    for mut side in [server, client] {
        side.wait_for("DISCONNECT EVENT");
    }
}

#[test]
fn both_ends_see_a_cut_on_one_host() {
    both_ends_see_a_cut(Setting::shared_memory(&["rping"]));
}

#[test]
fn both_ends_see_a_cut_between_hosts() {
    both_ends_see_a_cut(Setting::veth_1500(&["rping"]));
}

#[test]
fn a_script_arms_before_its_command_starts_and_fails_if_nothing_connects() {
    let setting = Setting::shared_memory(&["ucmatose"]);
    let server = listen(&setting, &["ucmatose"]);
    let script = setting.sandbox.write("script", "uhca-script 1\nconnection uhca0 reject\n");
    let play = |argv: &[&str]| uhca(&setting, "inject script").arg(&script).arg("--").args(argv);
    play(&["ucmatose", "-s", "127.0.0.1"]).output().assert_contains("REJECTED, error: 28");
    play(&["true"]).output().assert_contains("nothing was tested");
    ucmatose(&setting).succeed();
    server.succeed();
}

#[test]
fn connections_and_qps_fail_on_the_hcas_of_a_fabric() {
    let rig = Rig::new(&["rping"]);
    let [client, server] = [2, 3].map(|number| rig.node(number));
    let interfaces = [&client, &server].map(|node| node.interface("ib0", 0, ""));
    let uhca = |line: &str| rig.fabric.sandbox.uhca(line.split(' ')).succeed();
    let rping =
        |node: &Node, role| node.run("sh -c").arg(format!("exec rping -{role} -a 10.0.0.3 2>&1"));
    let listener = rping(&server, 's').spawn();
    uhca("wait listener uhca_ib2");
    uhca("inject connection uhca_ib1/1 --reject --peer 10.0.0.3");
    rping(&client, 'c').output().assert_contains("RDMA_CM_EVENT_REJECTED, error 28");

    let caller = rping(&client, 'c').spawn();
    uhca("wait traffic uhca_ib1 --packets 100");
    uhca("inject qp uhca_ib1 --comm rping --loss 5%");
    wait_until("a loss", || {
        let ports = uhca("statistic show link uhca_ib1 --json").json();
        ports[0]["counters"]["injected_losses"] != 0
    });
    uhca("inject connection uhca_ib1 --cut");
    for mut side in [listener, caller] {
        side.wait_for("DISCONNECT EVENT");
    }
    rig.finish(interfaces);
}
