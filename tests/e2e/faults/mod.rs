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
