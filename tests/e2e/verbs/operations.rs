//! Operations, datagrams, memory protection and threads. Each test is a case of a C program.

use uhca_tests::{DataPath, Output, Setting, all_cores};

fn run(setting: &Setting, program: &str, case: &str) -> Output {
    let command = setting.server(&[&setting.sandbox.program(program), case]);
    let _cores = all_cores();
    command.env("UHCA_LOG", "warn").succeed()
}

cases! {
    on [shared_memory, wire] with run("rc_operations") {
        passive_target, atomic_write, send_with_invalidate, fence, inline_data, long_lists,
    }
    on [shared_memory] with run("rc_operations") { largest_message }
    on [wire] {
        #[cfg_attr(debug_assertions, ignore = "2 GiB of packets need a release build")]
        largest_message_in_packets => run("rc_operations", "largest_message"),
    }
    // Multicast must not leave the test's own network.
    on [isolated_shared_memory, wire] with run("datagrams") {
        reply_ipv4, reply_ipv6, qkey_mismatch, multicast_ipv4, multicast_ipv6,
    }
    on [shared_memory, wire] with run("protection") {
        chosen_iova, on_demand, implicit, stale_keys, refused_registration, huge_region,
        unmapped_by_owner,
    }
    on [shared_memory, wire] with run("threads") { shared_counter, one_qp, one_cq, separate_queues }
}

#[test]
fn an_unregistered_header_is_named_in_the_log() {
    for new_setting in [Setting::shared_memory, Setting::wire] {
        let output = run(&new_setting(&[]), "protection", "unregistered_header");
        let parts: Vec<_> = output.stdout.lines().collect();
        assert_eq!(parts.len(), 3, "{output}");
        let names_all = |line: &str| line.contains("QP ") && parts.iter().all(|p| line.contains(p));
        assert!(output.stderr.lines().any(names_all), "{output}");
    }
}

#[test]
fn datagrams_take_the_wire_in_the_family_of_their_addresses() {
    for (case, data_path) in [
        ("reply_ipv4", DataPath::Ipv4),
        ("reply_ipv6", DataPath::Ipv6),
        ("multicast_ipv4", DataPath::Ipv4),
    ] {
        let setting = Setting::wire(&[]);
        run(&setting, "datagrams", case);
        Setting { data_path, ..setting }.assert_carried(2);
    }
}
