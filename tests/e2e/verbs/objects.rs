//! Verbs objects through the stock libibverbs: their events, states, lifetimes and limits.

use uhca_tests::Setting;

fn run(setting: &Setting, program: &str, case: &str) {
    setting.server(&[&setting.sandbox.program(program), case]).succeed();
}

cases! {
    on [shared_memory, wire] with run("object_events") {
        access_error, request_error, established, drained, srq_limit, last_wqe, overrun,
        solicited, unread_qp_and_srq, unread_cq, unread_completion,
        unacknowledged_qp_and_srq, unacknowledged_cq, unacknowledged_completion,
    }
    on [shared_memory, wire] with run("objects") {
        busy, bound_window, domains, send_queue_error, flush, reuse, resize_srq, resize_cq,
        timestamps, batches, closed_context, unsupported,
    }
}

mod limits {
    use super::run;

    cases! {
        on [shared_memory, wire] with run("limits") { multicast, reads, inline_data }
        // The sizes of tables and queues do not depend on the back end.
        on [shared_memory] with run("limits") { queues, qps, keys, shared_queue }
    }
}

#[test]
fn the_cases_take_the_way_of_their_setting() {
    for setting in &[Setting::isolated_shared_memory(&[]), Setting::wire(&[])] {
        run(setting, "object_events", "established");
        setting.assert_carried(1);
    }
}
