//! What stock ibv_asyncwatch hears of a manager's doings and of cables.

use uhca_tests::{Fabric, Signal, Watch};

use super::values::{counter, expect};

const LID_CHANGE: &str = "IBV_EVENT_LID_CHANGE (11), port 1";
const PKEY_CHANGE: &str = "IBV_EVENT_PKEY_CHANGE (12), port 1";
const SM_CHANGE: &str = "IBV_EVENT_SM_CHANGE (13), port 1";
const REREGISTER: &str = "IBV_EVENT_CLIENT_REREGISTER (17), port 1";

fn watch(fabric: &Fabric) -> Watch {
    Watch::of(fabric.on("node0002", "ibv_asyncwatch"))
}

#[test]
fn each_change_by_a_manager_gives_its_event_and_no_other() {
    let fabric = Fabric::new("one-switch", &["ibv_asyncwatch"]);
    let mut watch = watch(&fabric);
    let mut manager = fabric.manage("subnet_prefix 0xfec0000000000007");
    for event in [LID_CHANGE, SM_CHANGE, Watch::GID_CHANGE, REREGISTER, Watch::ACTIVE] {
        watch.expect(event);
    }
    manager.sweep();
    fabric.sandbox.write("partitions.conf", "Default=0x7fff : ALL=full;\nblue=0x10 : ALL=full;\n");
    manager.sweep();
    watch.expect(PKEY_CHANGE);
    manager.kill_without_errors();

    fabric.query("ibportstate -D 0,1,2 1 lid 77");
    watch.expect(LID_CHANGE);
    fabric.query("ibportstate -D 0,1,2 1 smlid 78");
    watch.expect(SM_CHANGE);
    fabric.on("node0002", "").args([&fabric.sandbox.program("manage"), "alias", "0xabc"]).succeed();
    watch.expect(Watch::GID_CHANGE);
    let port = fabric.on("node0002", "ibv_devinfo -v").succeed();
    expect(&port, &[("port_lid", "77"), ("sm_lid", "78")]);
    port.assert_contains("fec0:0000:0000:0007:0200:0001:0000:0031");
    port.assert_contains("fec0:0000:0000:0007:0000:0000:0000:0abc");
}

#[test]
fn a_replaced_cable_is_active_only_once_the_manager_has_acted() {
    let fabric = Fabric::new("two-spine", &["ibv_asyncwatch"]);
    let mut manager = fabric.manage("");
    let [leaf] = fabric.lids(["leaf01"]);
    let mut watch = watch(&fabric);
    let ibstat = || fabric.on("node0002", "ibstat").succeed();

    fabric.cable("node0002/1", "down");
    watch.expect(Watch::ERR);
    expect(&ibstat(), &[("State", "Down"), ("Physical state", "Polling")]);
    let trap = manager.process.wait_for("num:128");
    assert!(trap.contains(&format!("from LID:{leaf} ")), "{trap}");
    manager.wait_for_sweep();
    assert_eq!(counter(&fabric, leaf, 2, "LinkDownedCounter"), 1);

    manager.process.signal(Signal::SIGSTOP);
    fabric.cable("node0002/1", "up");
    expect(&ibstat(), &[("State", "Initializing"), ("Physical state", "LinkUp")]);
    // This event comes next, so PORT_ACTIVE has not come.
    fabric.on("node0002", "").args([&fabric.sandbox.program("manage"), "alias", "0xabc"]).succeed();
    watch.expect(Watch::GID_CHANGE);

    manager.process.signal(Signal::SIGCONT);
    watch.expect(REREGISTER);
    watch.expect(Watch::ACTIVE);
    expect(&ibstat(), &[("State", "Active")]);
}
