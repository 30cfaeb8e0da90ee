//! What the program does to its own process and threads.

use uhca_tests::{Sandbox, Setting, wait_until};

use super::case;

cases! {
    on [shared_memory, wire] {
        children_leave_the_traffic_of_their_parent_alone,
        a_program_may_exit_while_its_threads_move_data,
        libibverbs_may_be_unloaded_with_objects_open,
        a_cancelled_wait_takes_no_event_and_holds_no_lock,
        a_signal_ends_a_wait_unless_it_restarts_calls,
        signals_fail_no_other_call,
        no_descriptor_or_thread_outlives_the_last_object,
        descriptors_that_the_program_has_taken_over_are_left_alone,
        a_process_works_and_ends_without_its_main_thread,
        a_child_makes_new_objects_on_a_context_that_it_inherited,
    }
}

fn no_descriptor_or_thread_outlives_the_last_object(setting: &Setting) {
    case(setting, "guest", "nothing_stays").succeed();
}

fn descriptors_that_the_program_has_taken_over_are_left_alone(setting: &Setting) {
    case(setting, "guest", "closed_descriptors").succeed();
}

fn a_process_works_and_ends_without_its_main_thread(setting: &Setting) {
    case(setting, "guest", "main_leaves").succeed();
}

fn a_child_makes_new_objects_on_a_context_that_it_inherited(setting: &Setting) {
    case(setting, "guest", "pre_fork").succeed().assert_contains("the orphan has sent");
}

#[test]
fn memory_is_registered_and_used_without_proc() {
    let sandbox = Sandbox::isolated(&["mount"]);
    sandbox.uhca(["link", "add", "uhca0", "netdev", "lo"]).succeed();
    let program = sandbox.command([&sandbox.program("guest"), "without_proc"]);
    let preloaded = program.env("LD_PRELOAD", sandbox.product("libuhca.so"));
    preloaded.with_mounts("mount -t tmpfs none /proc").succeed();
}

fn children_leave_the_traffic_of_their_parent_alone(setting: &Setting) {
    case(setting, "process_life", "forks").succeed();
}

fn a_program_may_exit_while_its_threads_move_data(setting: &Setting) {
    assert_eq!(case(setting, "process_life", "exits").succeed().stderr, "");
}

fn libibverbs_may_be_unloaded_with_objects_open(setting: &Setting) {
    let mut program = case(setting, "dlopen", "unload").spawn();
    program.wait_for("unloaded");
    let refusals = || setting.sandbox.counter("rnr_naks_received");
    let before = refusals();
    wait_until("the library's thread to go on", || refusals() > before);
    program.send_line("exit");
    program.succeed();
}

fn a_cancelled_wait_takes_no_event_and_holds_no_lock(setting: &Setting) {
    case(setting, "waits", "cancelled").succeed();
}

fn a_signal_ends_a_wait_unless_it_restarts_calls(setting: &Setting) {
    case(setting, "waits", "interrupted").succeed();
}

fn signals_fail_no_other_call(setting: &Setting) {
    case(setting, "waits", "hail").succeed();
}
