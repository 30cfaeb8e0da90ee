//! Verbs objects through the stock libibverbs: their events, states, lifetimes and limits.

use uhca_tests::Sandbox;

/// The options of `uhca run` for every case.
const RUN_OPTIONS: &[&str] = &[];

fn run(program: &str, case: &str) {
    let Some(sandbox) = Sandbox::new(&[]) else { return };
    sandbox.run_with(RUN_OPTIONS, [&sandbox.program(program), case]).succeed();
}

/// A module for each program in tests/programs, with a test for each of its cases.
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
    object_events:
        access_error, request_error, established, drained, srq_limit, last_wqe, overrun, solicited,
        unread_qp_and_srq, unread_cq, unread_completion,
        unacknowledged_qp_and_srq, unacknowledged_cq, unacknowledged_completion;
    objects:
        busy, bound_window, domains, send_queue_error, flush, reuse, resize_srq, resize_cq,
        timestamps, batches, closed_context, unsupported;
    limits:
        queues, qps, keys, shared_queue, multicast, reads, inline_data;
}
