//! Multicast groups on InfiniBand, joined through librdmacm.

use uhca_tests::ipoib::{Node, Rig};
use uhca_tests::{Signal, wait_until};

#[test]
fn a_port_is_a_member_for_as_long_as_any_of_its_ids() {
    let mut rig = Rig::new(&["saquery", "sminfo"]);
    let sandbox = &rig.fabric.sandbox;
    let [(a, _a), (b, _b)] = [2, 3].map(|number| rig.host(number));
    let join = |node: &Node, source: &str, group: &str, mgid: &str| {
        let mut member = node.run("").args([&sandbox.program("cm_member"), source, group]).spawn();
        assert_eq!(member.next_line(), mgid);
        member
    };
    join(&a, "fd00::2", "ff05::7", "ff12:6001:ffff::7");
    let mgid = "ff12:4001:ffff::f01:203";
    let [mut sender, mut first, mut second] =
        [(&a, "10.0.0.2"), (&b, "10.0.0.3"), (&b, "10.0.0.3")]
            .map(|(node, source)| join(node, source, "239.1.2.3", mgid));
    // The manager writes the switches' tables some time after a join, and at the latest in a sweep.
    rig.manager.sweep();
    let members = || {
        let records = rig.fabric.query(&format!("saquery --smkey 1 MCMR --mgid {mgid}")).stdout;
        records.matches("PortGid").count()
    };
    assert_eq!(members(), 2);

    sandbox.signal_daemon(Signal::SIGKILL);
    let _daemon = sandbox.start_daemon();
    wait_until("the manager's answer", || {
        rig.fabric.on("node0002", "sminfo").output().status.success()
    });
    assert_eq!(first.ask("leave"), "0");
    assert_eq!(members(), 2);
    assert_eq!(sender.ask("part"), "0");
    assert_eq!(second.ask("receive"), "10.0.0.2");
    wait_until("the port to leave", || members() == 1);
    second.signal(Signal::SIGKILL);
    wait_until("the group to end", || members() == 0);
}
