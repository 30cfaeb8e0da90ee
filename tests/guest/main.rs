//! Tests that need a kernel of their own. `make test-guest` runs them in a guest, as root.

#[macro_use]
extern crate uhca_tests;

mod adoption;
mod answers;
mod links;
mod rig;
mod rping;
mod soft_roce;
mod stalls;

use std::process::{Command, ExitCode};

use uhca_tests::Sandbox;

fn main() -> ExitCode {
    uhca_tests::run_tests()
}

/// Loads these kernel modules, then does as [`Sandbox::isolated`].
#[track_caller]
fn sandbox(modules: &[&str], programs: &[&str]) -> Sandbox {
    assert!(
        std::env::var_os("UHCA_TEST_GUEST").is_some(),
        "this test loads kernel modules, so it runs only in a guest: use `make test-guest`"
    );
    let loaded = Command::new("modprobe").arg("-a").args(modules).output().expect("modprobe");
    let complaint = String::from_utf8_lossy(&loaded.stderr);
    assert!(loaded.status.success(), "cannot load {modules:?}: {complaint}");
    Sandbox::isolated(programs)
}

/// Fills the cache of compiled programs, which is slow under emulation.
#[test]
#[ignore = "the runner does this on the host"]
fn compile_programs() {
    let sandbox = Sandbox::new(&[]);
    let names = "async_fd cm_answers interop no_verbs_ioctl random_answers soft_roce_events stall
        tap verbs_answers";
    for name in names.split_whitespace() {
        sandbox.program(name);
    }
}
