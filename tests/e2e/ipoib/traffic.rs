//! IP between stock programs.

use uhca_tests::ipoib::Rig;
use uhca_tests::{Signal, wait_until};

#[test]
fn ping_crosses_the_fabric_at_every_size() {
    let rig = Rig::new(&[]);
    let [(a, mut near), (_b, far)] = [2, 3].map(|number| rig.host(number));
    for (address, fits) in [("10.0.0.3", 2044 - 28), ("fd00::3", 2044 - 48)] {
        a.reach(address);
        let ping = |options: String| a.command(&format!("ping -n -c 1 {options} {address}"));
        ping(format!("-M do -s {fits}")).succeed();
        ping(format!("-M do -s {}", fits + 1)).output().assert_contains("too long");
        let fragmented = ping("-s 60000 -p 0123456789abcd".into()).succeed();
        assert!(!fragmented.stdout.contains("wrong data"), "{fragmented}");
    }
    assert_eq!(near.dropped()["too_long"], 0);
    rig.finish([near, far]);
}

#[test]
fn a_tcp_transfer_outlives_the_cable_under_it() {
    const HALF: usize = 2 << 20;
    let mut rig = Rig::new(&["busybox", "ibroute", "sha256sum"]);
    let [(a, near), (b, far)] = [2, 3].map(|number| rig.host(number));
    let [leaf, target] = rig.fabric.lids(["leaf01", "node0003"]);
    let uplink = || {
        let routes = rig.fabric.query(&format!("ibroute --no_dests {leaf} {target} {target}"));
        if routes.stdout.contains(&format!("{target:#06x} 003")) { 3 } else { 4 }
    };
    let first = uplink();
    a.reach("10.0.0.3");
    let shell = |script: String| ["-ec".to_owned(), script];
    let receive = format!("(head -c {HALF}; echo half >&2; cat) | sha256sum >&2; echo done");
    let mut receiver = b.command("busybox nc -l -p 5001 -e sh").args(shell(receive)).spawn();
    receiver.wait_listening(5001);
    let send = format!(
        "head -c {} /dev/urandom > data; sha256sum < data
        (head -c {HALF}; read -r go <&3; cat) 3<&0 < data | busybox nc 10.0.0.3 5001",
        2 * HALF
    );
    let mut sender = a.command("sh").args(shell(send)).spawn();
    let sum = sender.next_line();
    receiver.wait_for("half");

    // The manager is held back until the transfer has run into the gap.
    rig.manager.process.signal(Signal::SIGSTOP);
    rig.fabric.cable(&format!("leaf01/{first}"), "down");
    let lost = rig.fabric.sandbox.counter("dropped_no_route");
    sender.send_line("go");
    wait_until("a lost packet", || rig.fabric.sandbox.counter("dropped_no_route") > lost);
    rig.manager.process.signal(Signal::SIGCONT);

    assert_eq!(receiver.next_line(), sum);
    assert_ne!(uplink(), first);
    sender.succeed();
    rig.finish([near, far]);
}

#[test]
fn a_stopped_peer_does_not_hold_up_the_others() {
    let rig = Rig::new(&[]);
    let [(a, near), (_b, mut stopped), (_c, other)] = [2, 3, 4].map(|number| rig.host(number));
    a.reach("10.0.0.3");
    stopped.process.signal(Signal::SIGSTOP);
    // Some 3,000 packets, which is more than lies between two processes.
    for _ in 0..10 {
        let flood = a.command("ping -nq -c 10 -l 10 -W 0.01 -s 60000 10.0.0.3").output();
        flood.assert_contains(" 0 received");
    }
    a.reach("10.0.0.4");
    // Were each of these waited for, the answers of the other would take minutes.
    let steady = a.command("ping -nq -i 0.002 10.0.0.3").spawn();
    a.command("ping -nq -c 200 -i 0.002 -w 20 10.0.0.4").succeed();
    drop(steady);
    let ports = rig.fabric.sandbox.uhca(["statistic", "--json"]).succeed().json();
    assert!(ports.as_array().unwrap().iter().any(|it| it["counters"]["dropped_no_receive"] != 0));
    stopped.process.signal(Signal::SIGCONT);
    a.reach("10.0.0.3");
    rig.finish([near, stopped, other]);
}
