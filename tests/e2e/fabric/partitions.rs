//! A partitions file decides who may talk.

use uhca_tests::Fabric;

use super::traffic::{DEFAULT_PARTITION, LONG_ACK_TIMEOUT, SHORT_ACK_TIMEOUT, connect};
use super::values::counter;

const BLUE: u16 = 0x10;
const RED: u16 = 0x20;
/// The GUIDs are those of the ports of node0001 to node0004.
const PARTITIONS: &str = "\
Default=0x7fff : ALL=limited, SELF=full;
blue=0x10 : 0x0200000100000041=full, 0x0200000100000051=limited, 0x0200000100000071=limited;
red=0x20 : 0x0200000100000051=full, 0x0200000100000081=full;
";

#[test]
fn only_members_talk_and_limited_ones_only_to_full_ones() {
    let fabric = Fabric::new("two-spine", &["smpquery"]);
    fabric.sandbox.write("partitions.conf", PARTITIONS);
    let mut manager = fabric.manage("");
    let [third, fourth, leaf] = fabric.lids(["node0003", "node0004", "leaf02"]);
    fabric.query(&format!("smpquery pkeys {third}")).assert_contains("0: 0x7fff 0x0010 0x0000");
    fabric.query(&format!("smpquery pkeys {fourth}")).assert_contains("0: 0x7fff 0x8020 0x0000");
    let allow = |ends| {
        let mut connection = connect(&fabric, ends, LONG_ACK_TIMEOUT);
        connection.exchange(2, 100_000);
        connection.close();
    };
    let forbid = |ends| connect(&fabric, ends, SHORT_ACK_TIMEOUT).expect_sends_to_fail();

    allow([("node0002", RED), ("node0004", RED)]);
    allow([("node0001", BLUE), ("node0003", BLUE)]);
    let stopped_by_switch = || counter(&fabric, leaf, 2, "PortXmitConstraintErrors");
    assert_eq!(stopped_by_switch(), 0);
    forbid([("node0001", BLUE), ("node0004", RED)]);
    assert!(stopped_by_switch() > 0);
    let both_limited = [("node0002", BLUE), ("node0003", BLUE)];
    forbid(both_limited);
    // Each port has the other's partition, but its QP has not.
    forbid([("node0001", DEFAULT_PARTITION), ("node0002", BLUE)]);

    fabric.sandbox.write("partitions.conf", PARTITIONS.replace("71=limited", "71=full"));
    manager.sweep();
    allow(both_limited);
    manager.kill_without_errors();
}
