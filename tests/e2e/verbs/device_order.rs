//! The order in which a program finds the devices.

use uhca_tests::{Cmd, Sandbox};

/// Every CPU is on node 1, and so are v1 and v3.
const SYSFS: &str = "
    cpus=$(cd /sys/devices/system/cpu && echo cpu[0-9]*)
    mount -t tmpfs none /sys
    umask 022
    for cpu in $cpus; do mkdir -p /sys/devices/system/cpu/$cpu/node1; done
    for pair in v0:0 v1:1 v2:-1 v3:1; do
        mkdir -p /sys/class/net/${pair%:*}/device
        echo ${pair#*:} > /sys/class/net/${pair%:*}/device/numa_node
    done";

fn listed(command: Cmd) -> String {
    let output = command.succeed();
    let names = output.stdout.split_whitespace().filter(|word| word.starts_with("on-"));
    names.collect::<Vec<_>>().join(" ")
}

#[test]
fn netdev_options_set_the_order_and_else_near_devices_come_first() {
    let sandbox = Sandbox::isolated(&["ibv_devices", "mount"]);
    sandbox.veth("v0", "v1");
    sandbox.veth("v2", "v3");
    for netdev in ["v0", "v1", "v2", "v3", "lo"] {
        sandbox.uhca(["link", "add", &format!("on-{netdev}"), "netdev", netdev]).succeed();
    }
    let all = sandbox.run(["ibv_devices"]);
    assert_eq!(
        listed(all.clone().with_mounts("mount -t tmpfs none /sys")),
        "on-v0 on-v1 on-v2 on-v3 on-lo"
    );
    assert_eq!(listed(all.with_mounts(SYSFS)), "on-v1 on-v3 on-v0 on-v2 on-lo");
    let chosen = sandbox.run_with(["--netdev=v2", "--netdev=v3", "--netdev=v0"], ["ibv_devices"]);
    assert_eq!(listed(chosen.with_mounts(SYSFS)), "on-v2 on-v3 on-v0");
}
