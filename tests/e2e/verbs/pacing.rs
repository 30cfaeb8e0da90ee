//! QP rate limits and CQ moderation.

use uhca_tests::Setting;

fn run(setting: &Setting, case: &str) {
    setting.server(&[&setting.sandbox.program("pacing"), case]).succeed();
}

cases! {
    on [shared_memory, wire] with run() { rate_limit, moderation }
}
