//! Verbs objects through the stock libibverbs: their events, states, lifetimes and limits.

use uhca_tests::Setting;

fn run(setting: &Setting, program: &str, case: &str) {
    setting.server(&[&setting.sandbox.program(program), case]).succeed();
}

/// A module for the setting, and in it one for each program, with a test for each of its cases.
macro_rules! cases {
    ($setting:ident; $($program:ident: $($case:ident),+;)+) => {
        mod $setting {$(
            mod $program {$(
                #[test]
                fn $case() {
                    let Some(setting) = crate::verbs::objects::Setting::$setting(&[]) else { return };
                    crate::verbs::objects::run(&setting, stringify!($program), stringify!($case));
                }
            )+}
        )+}
    };
}

macro_rules! cases_with_limits {
    ($setting:ident; $($limit:ident),+) => {
        cases! { $setting;
            object_events:
                access_error, request_error, established, drained, srq_limit, last_wqe, overrun,
                solicited, unread_qp_and_srq, unread_cq, unread_completion,
                unacknowledged_qp_and_srq, unacknowledged_cq, unacknowledged_completion;
            objects:
                busy, bound_window, domains, send_queue_error, flush, reuse, resize_srq, resize_cq,
                timestamps, batches, closed_context, unsupported;
            limits: $($limit),+;
        }
    };
}

cases_with_limits!(shared_memory; queues, qps, keys, shared_queue, multicast, reads, inline_data);
// The sizes of tables and queues do not depend on the back end.
cases_with_limits!(wire; multicast, reads, inline_data);

#[test]
fn the_cases_take_the_way_of_their_setting() {
    for setting in [Setting::isolated_shared_memory(&[]), Setting::wire(&[])].iter().flatten() {
        run(setting, "object_events", "established");
        setting.assert_carried(1);
    }
}
