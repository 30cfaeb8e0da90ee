//! The umad and issm files, as tests/programs/umad.c finds them.

use nix::sys::signal::Signal;
use uhca_tests::{Cmd, Fabric};

const NODE: &str = "node0002";
const IS_SM: u32 = 0x2;

fn umad(fabric: &Fabric, words: &str) -> Cmd {
    fabric.on(NODE, "").arg(fabric.sandbox.program("umad")).args(words.split(' '))
}

#[test]
fn libibumad_gets_the_kernels_answers() {
    let fabric = Fabric::new("one-switch", &[]);
    fabric.manage("").kill_without_errors();
    for words in ["calls", "old"] {
        assert_eq!(umad(&fabric, words).succeed().stderr, "");
    }
    let mut orphan = umad(&fabric, "orphan").spawn();
    orphan.wait_for("waiting");
    fabric.sandbox.uhca(["fabric", "unload"]).succeed();
    assert!(orphan.succeed().stderr.contains("the fabric was unloaded"));
}

#[test]
fn one_process_at_a_time_has_issm_until_it_dies() {
    let fabric = Fabric::new("one-switch", &[]);
    let is_sm = || {
        let mask = fabric.on(NODE, "cat /sys/class/infiniband/uhca_ib1/ports/1/cap_mask").succeed();
        u32::from_str_radix(mask.stdout.trim().trim_start_matches("0x"), 16).unwrap() & IS_SM != 0
    };
    let start = |words| {
        let mut process = umad(&fabric, words).spawn();
        process.wait_for("opening");
        process
    };
    assert!(!is_sm());
    let mut first = start("issm");
    assert_eq!(first.next_line(), "holding");
    let mut waiter = start("issm wait");
    assert_eq!(start("issm").next_line(), "busy");
    assert!(is_sm());

    first.signal(Signal::SIGKILL);
    assert_eq!(waiter.next_line(), "holding");
    assert!(is_sm());
    waiter.send_line("");
    waiter.succeed();
    assert!(!is_sm());
}
