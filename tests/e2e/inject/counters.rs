//! `uhca inject counter`, and ibsim's `PerformanceSet`.

use uhca_tests::{Fabric, Sandbox, Signal, wait_until};

use crate::fabric::values::{counter, number};

#[test]
fn an_ethernet_counter_is_set_rises_saturates_and_outlasts_the_daemon() {
    let sandbox = Sandbox::new(&[]);
    let _daemon = sandbox.start_daemon();
    let uhca = |line: &str| sandbox.uhca(line.split(' '));
    let dir = sandbox.runtime_dir().join("sys/class/infiniband/a/ports/1/counters");
    let read = |name: &str| std::fs::read_to_string(dir.join(name)).unwrap().trim().to_owned();
    uhca("link add a netdev lo").succeed();
    let mut monitor = uhca("monitor").spawn();
    monitor.wait_for("listening");
    uhca("inject counter a/1 link_downed --set 7").succeed();
    monitor.wait_for("counter link_downed set 7");
    assert_eq!(read("link_downed"), "7");
    uhca("inject flap a/1 --down 0 --up 0").succeed();
    // Nothing but the rate makes the daemon write the second of these.
    uhca("inject counter a/1 LocalLinkIntegrityErrors --rate 30/s").succeed();
    wait_until("the counter to saturate", || read("local_link_integrity_errors") == "15");
    assert_eq!(read("link_downed"), "8");

    let script = sandbox.write("script", "uhca-script 1\ncounter a/1 link_downed set 99\nsleep 1h");
    let mut script = uhca("inject script").arg(script).spawn();
    wait_until("the script's value", || read("link_downed") == "99");
    script.signal(Signal::SIGKILL);
    wait_until("the command's value", || read("link_downed") == "7");

    for (line, cause) in [
        ("a/1 link_downed --set 256", "stops at 255"),
        ("a/2 link_downed --set 1", "has no port 2"),
        ("a/1 PortLoopingErrors --set 1", "only InfiniBand ports"),
        ("a/1 errors --set 1", "symbol_error"),
        ("a/1 symbol_error --rate 5", "N/s"),
    ] {
        let output = uhca(&format!("inject counter {line}")).output();
        assert!(!output.status.success() && output.stderr.contains(cause), "{output}");
    }
    sandbox.signal_daemon(Signal::SIGKILL);
    let _daemon = sandbox.start_daemon();
    let path = "/sys/class/infiniband/a/ports/1/counters/link_downed";
    assert_eq!(sandbox.run(["cat", path]).succeed().stdout, "7\n");
    uhca("inject counter a/1 link_downed --clear").succeed();
    assert_eq!(read("link_downed"), "0");
}

#[test]
fn the_diags_read_and_reset_the_counters_of_any_node() {
    // Each is at its limit less one, so that a field of the wrong width or place shows.
    const BASIC: [(&str, u64); 13] = [
        ("SymbolErrorCounter", 65534),
        ("LinkErrorRecoveryCounter", 254),
        ("LinkDownedCounter", 253),
        ("PortRcvErrors", 65533),
        ("PortRcvRemotePhysicalErrors", 65532),
        ("PortRcvSwitchRelayErrors", 65531),
        ("PortXmitDiscards", 65530),
        ("PortXmitConstraintErrors", 252),
        ("PortRcvConstraintErrors", 251),
        ("LocalLinkIntegrityErrors", 14),
        ("ExcessiveBufferOverrunErrors", 13),
        ("VL15Dropped", 65529),
        ("PortXmitWait", 4_294_967_294),
    ];
    let mut topology = Fabric::topology("two-spine");
    for (name, value) in BASIC {
        topology +=
            &format!("do PerformanceSet \"S-0200000200000020\"[2] PortCounters.{name}={value}\n");
    }
    let fabric = Fabric::load(Sandbox::new(&["perfquery", "ibqueryerrors"]), &topology);
    let _manager = fabric.manage("");
    let inject = |line: &str| fabric.sandbox.uhca(["inject"]).args(line.split(' ')).succeed();
    let [spine, node] = fabric.lids(["spine02", "node0003"]);
    let before = fabric.query(&format!("perfquery --reset_after_read {spine} 2"));
    let after = fabric.query(&format!("perfquery {spine} 2"));
    for (name, value) in BASIC {
        assert_eq!([number(&before, name), number(&after, name)], [value, 0], "{name}");
    }

    inject("counter node0003/1 symbol_error --set 12");
    inject("PerformanceSet spine02[1] PortCounters.PortXmitDiscards=5");
    inject("PerformanceSet spine02[1] PortXmitDiscardDetails.PortSwHOQLifetimeLimitDiscards=5");
    let errors = fabric.on(Fabric::FIRST, "ibqueryerrors").output();
    errors.assert_contains("[SymbolErrorCounter == 12]");
    errors.assert_contains("[PortXmitDiscards == 5]");
    errors.assert_contains("2 ports have errors");
    let details = fabric.query(&format!("perfquery --xmtdisc {spine} 1"));
    assert_eq!(number(&details, "PortSwHOQLifetimeLimitDiscards"), 5);
    let file = "cat /sys/class/infiniband/uhca_ib2/ports/1/counters/symbol_error";
    assert_eq!(fabric.on("node0003", file).succeed().stdout, "12\n");

    inject("counter node0003/1 PortRcvErrors --set 60000 --rate 100/s");
    let errors = || counter(&fabric, node, 1, "PortRcvErrors");
    wait_until("the counter to rise", || errors() > 60000);
    fabric.query(&format!("perfquery -R {node} 1"));
    wait_until("it to rise from zero", || (1..60000).contains(&errors()));
}
