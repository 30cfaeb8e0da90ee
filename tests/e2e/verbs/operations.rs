//! Operations, datagrams, memory protection and threads. Each test is a case of a C program.

use uhca_tests::{Carrier, Output, Setting, all_cores};

fn run(setting: &Setting, program: &str, case: &str) -> Output {
    let command = setting.server(&[&setting.sandbox.program(program), case]);
    let _cores = all_cores();
    command.env("UHCA_LOG", "warn").succeed()
}

fn passes(setting: Option<Setting>, program: &str, case: &str) {
    let Some(setting) = setting else { return };
    run(&setting, program, case);
}

fn shared_memory(program: &str) -> Option<Setting> {
    // Multicast must not leave the test's own network.
    match program {
        "datagrams" => Setting::isolated_shared_memory(&[]),
        _ => Setting::shared_memory(&[]),
    }
}

/// A module for each program, and in it one for each case, with a test for each back end.
/// A case's attributes apply to its test over the wire.
macro_rules! cases {
    ($($program:ident: $($(#[$on_wire:meta])* $case:ident),+;)+) => {$(
        mod $program {$(
            mod $case {
                const PROGRAM: &str = stringify!($program);

                #[test]
                fn shared_memory() {
                    crate::verbs::operations::passes(crate::verbs::operations::shared_memory(PROGRAM), PROGRAM, stringify!($case));
                }

                #[test]
                $(#[$on_wire])*
                fn wire() {
                    crate::verbs::operations::passes(crate::verbs::operations::Setting::wire(&[]), PROGRAM, stringify!($case));
                }
            }
        )+}
    )+};
}

cases! {
    rc_operations: passive_target, atomic_write, send_with_invalidate, fence, inline_data,
        long_lists,
        #[cfg_attr(debug_assertions, ignore = "2 GiB of packets need a release build")]
        largest_message;
    datagrams: reply_ipv4, reply_ipv6, qkey_mismatch, multicast_ipv4, multicast_ipv6;
    protection: chosen_iova, on_demand, implicit, stale_keys, refused_registration, huge_region,
        unmapped_by_owner;
    threads: shared_counter, one_qp, one_cq, separate_queues;
}

#[test]
fn an_unregistered_header_is_named_in_the_log() {
    for setting in [Setting::shared_memory(&[]), Setting::wire(&[])].iter().flatten() {
        let output = run(setting, "protection", "unregistered_header");
        let parts: Vec<_> = output.stdout.lines().collect();
        assert_eq!(parts.len(), 3, "{output}");
        let names_all = |line: &str| line.contains("QP ") && parts.iter().all(|p| line.contains(p));
        assert!(output.stderr.lines().any(names_all), "{output}");
    }
}

#[test]
fn datagrams_take_the_wire_in_the_family_of_their_addresses() {
    for (case, carrier) in [
        ("reply_ipv4", Carrier::Ipv4),
        ("reply_ipv6", Carrier::Ipv6),
        ("multicast_ipv4", Carrier::Ipv4),
    ] {
        let Some(setting) = Setting::wire(&[]) else { return };
        run(&setting, "datagrams", case);
        Setting { carrier, ..setting }.assert_carried(2);
    }
}
