//! Imported contexts and objects. Each test is a case of tests/programs/imports.c.

use uhca_tests::{Output, Sandbox};

/// Runs a case as it is, and in strict mode.
fn passes(name: &str) -> Output {
    let host = Sandbox::new(&[]);
    let argv = [&host.program("imports"), name];
    host.run_with(["--strict"], argv).succeed();
    host.run(argv).env("UHCA_LOG", "warn").succeed()
}

#[test]
fn objects_last_until_the_last_context_on_their_file_is_closed() {
    passes("original_closed");
}

#[test]
fn unimporting_leaves_an_object_and_destroying_ends_it_for_all() {
    passes("lifetimes");
}

#[test]
fn another_process_shares_device_memory_and_is_told_why_it_gets_no_pd() {
    passes("other_process").assert_contains("Keys hold only in the process that made them");
}

#[test]
fn an_imported_context_is_of_the_same_device_and_has_its_own_events() {
    let host = Sandbox::new(&[]);
    let _daemon = host.start_daemon();
    for name in ["uhca0", "uhca1"] {
        host.uhca(["link", "add", name, "netdev", "lo"]).succeed();
    }
    let mut program = host.run([&host.program("imports"), "events"]).spawn();
    program.wait_for("imported");
    host.uhca(["link", "set", "uhca1/1", "down"]).succeed();
    program.succeed();
}
