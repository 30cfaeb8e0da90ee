//! Memory that peers map. Each test is a case of tests/programs/mapped.c.

use uhca_tests::{Output, Sandbox, all_cores, skip};

/// Runs a case with `process_vm_writev` denied, so that only a mapping spares the target its part.
fn passes(options: &[&str], name: &str) -> Output {
    let sandbox = Sandbox::new(&[]);
    let _cores = all_cores();
    let argv = [&sandbox.program("deny_process_vm"), &sandbox.program("mapped"), name];
    let output = sandbox.run_with(options, argv).env("UHCA_LOG", "warn").succeed();
    if output.stdout.contains("no rseq") {
        skip("peers map memory only on x86-64, with rseq from glibc");
    }
    output
}

fn passes_mapped(name: &str) -> Output {
    passes(&["--map-memory"], name)
}

#[test]
fn reads_writes_and_atomics_need_neither_the_target_nor_the_kernel() {
    passes_mapped("plain");
}

#[test]
fn device_memory_is_mapped_unasked() {
    passes(&[], "device_memory");
}

#[test]
fn keys_ranges_and_rights_are_checked() {
    passes_mapped("checked");
}

#[test]
fn a_request_to_a_dead_target_fails() {
    passes_mapped("dead");
}

#[test]
fn atomics_are_atomic_with_the_owners_own() {
    passes_mapped("counter");
}

#[test]
fn only_whole_pages_move_and_only_while_a_region_has_them() {
    passes_mapped("private_again");
}

#[test]
fn a_forked_child_has_its_own_copy() {
    passes_mapped("forked");
}

#[test]
fn no_write_of_another_thread_is_lost_while_pages_move() {
    if passes_mapped("busy").stdout.contains("no userfaultfd") {
        skip("the kernel refuses userfaultfd");
    }
}
