//! Faults of packets, of peers, and of the process that the library is a guest in.

mod completions;
mod memcheck;
mod packets;
mod peers;
mod process;
mod sanitizers;
mod scarcity;
mod slow_peers;

use uhca_tests::{Cmd, Setting};

/// A case of a C program.
fn case(setting: &Setting, program: &str, name: &str) -> Cmd {
    setting.server(&[&setting.sandbox.program(program), name])
}

/// Makes each function of a [`Setting`] a test on each back end.
macro_rules! on_both_back_ends {
    ($($check:ident),+ $(,)?) => {
        crate::faults::on_both_back_ends!(shared_memory: $($check)+);
        crate::faults::on_both_back_ends!(wire: $($check)+);
    };
    ($setting:ident: $($check:ident)+) => {
        mod $setting {$(
            #[test]
            fn $check() {
                let Some(setting) = uhca_tests::Setting::$setting(&[]) else { return };
                super::$check(&setting);
            }
        )+}
    };
}
use on_both_back_ends;
