//! Operations, datagrams, memory protection and threads. Each test is a case of a C program.

use uhca_tests::{Output, Sandbox, all_cores};

/// The options of `uhca run`, for every case.
const RUN_OPTIONS: &[&str] = &[];

fn run(program: &str, case: &str) -> Option<Output> {
    // Multicast must not leave the test's own network.
    let sandbox = if program == "datagrams" { Sandbox::isolated(&[]) } else { Sandbox::new(&[]) }?;
    let command = sandbox.run_with(RUN_OPTIONS, [&sandbox.program(program), case]);
    let _cores = all_cores();
    Some(command.env("UHCA_LOG", "warn").succeed())
}

/// A module for each program, with a test for each case.
macro_rules! cases {
    ($($program:ident: $($case:ident),+;)+) => {$(
        mod $program {$(
            #[test]
            fn $case() {
                super::run(stringify!($program), stringify!($case));
            }
        )+}
    )+};
}

cases! {
    rc_operations: passive_target, atomic_write, send_with_invalidate, fence, inline_data,
        long_lists, largest_message;
    datagrams: reply_ipv4, reply_ipv6, qkey_mismatch, multicast_ipv4, multicast_ipv6;
    protection: chosen_iova, on_demand, implicit, stale_keys, refused_registration, huge_region,
        unmapped_by_owner;
    threads: shared_counter, one_qp, one_cq, separate_queues;
}

#[test]
fn an_unregistered_header_is_named_in_the_log() {
    let Some(output) = run("protection", "unregistered_header") else { return };
    let parts: Vec<_> = output.stdout.lines().collect();
    assert_eq!(parts.len(), 3, "{output}");
    let names_all = |line: &str| line.contains("QP ") && parts.iter().all(|p| line.contains(p));
    assert!(output.stderr.lines().any(names_all), "{output}");
}
