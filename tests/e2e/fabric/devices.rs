//! HCAs as devices: who sees them, how long they last, and what the `uhca` command does with them.

use uhca_tests::{Cmd, Fabric, Watch, wait_until};

#[track_caller]
fn refused(command: Cmd, reason: &str) {
    let output = command.output();
    assert!(output.status.code() == Some(1) && output.stderr.contains(reason), "{output}");
}

fn watch(fabric: &Fabric) -> Watch {
    Watch::of(fabric.on("node0002", "ibv_asyncwatch"))
}

fn links(fabric: &Fabric) -> String {
    let all = fabric.sandbox.uhca(["link", "show"]).succeed().stdout;
    all.lines().filter(|line| line.contains("uhca_ib")).collect()
}

#[test]
fn a_program_sees_its_own_hca_and_no_other() {
    let fabric = Fabric::new("one-switch", &["ibv_asyncwatch", "ibstat"]);
    let _other = watch(&fabric);
    let seen = |options: &[&str], line: &str| {
        let output = fabric.sandbox.run_with(options, line.split(' ')).succeed().stdout;
        let names = output.split_whitespace().filter(|word| word.starts_with("uhca"));
        names.collect::<Vec<_>>().join(" ")
    };
    for line in ["ibv_devices", "ibstat -l", "ls /sys/class/infiniband"] {
        assert_eq!(seen(&[], line), "uhca0", "{line}");
        assert_eq!(seen(&["--node", "node0001"], line), "uhca_ib0", "{line}");
    }
    let both = ["--node", "0x200000100000020", "--netdev", "lo"];
    assert_eq!(seen(&both, "ibv_devices"), "uhca_ib0 uhca0");
    assert_eq!(seen(&both, "ls /sys/class/infiniband"), "uhca0 uhca_ib0");
    let script = "readlink -e /sys/class/infiniband_verbs/uverbs*/device/infiniband/*";
    let real = fabric.sandbox.run_with(&both, ["sh", "-c", script]).succeed().stdout;
    let expected = "/sys/devices/pci7569:01/7569:01:00.0/infiniband/uhca_ib0\n\
                    /sys/devices/pci7568:";
    assert!(real.contains(expected) && real.ends_with("/infiniband/uhca0\n"), "{real}");
    let files = fabric.on("node0002", "ls /sys/class/infiniband_mad").succeed();
    assert_eq!(files.stdout, "abi_version\nissm0\numad0\n");

    refused(fabric.on("node0003", "true"), "the fabric has no node \"node0003\"");
    refused(fabric.on("switch01", "true"), "is a switch, and programs run on HCAs");
}

#[test]
fn a_device_lasts_while_it_is_used_and_ends_with_the_fabric() {
    let fabric = Fabric::new("one-switch", &["ibv_asyncwatch"]);
    let uhca = |line: &str| fabric.sandbox.uhca(line.split(' '));
    assert_eq!(links(&fabric), "");
    uhca("env --node node0001").succeed().assert_contains("UHCA_NODE='0x0200000100000020'");
    fabric.on("node0002", "ibv_devinfo").succeed().assert_contains("PORT_INIT");
    wait_until("only the HCA of `uhca env` to stay", || {
        links(&fabric) == "link uhca_ib0/1 state INIT physical_state LINK_UP lid 0 sm_lid 0"
    });

    let watch = watch(&fabric);
    refused(uhca("fabric load fabric.topo"), "`uhca fabric unload` first");
    uhca("fabric unload").succeed();
    watch.expect_removal();
    assert_eq!(links(&fabric), "");
    refused(fabric.on("node0001", "true"), "no fabric is loaded");
}

#[test]
fn the_commands_for_devices_work_on_an_hca_or_name_the_remedy() {
    let fabric = Fabric::new("one-switch", &["ibv_asyncwatch"]);
    let uhca = |line: &str| fabric.sandbox.uhca(line.split(' '));
    let _manager = fabric.manage("");
    let mut watch = watch(&fabric);

    refused(uhca("link set uhca_ib1/1 down"), "`uhca fabric cable 0x0200000100000030/1 down|up`");
    refused(uhca("link delete uhca_ib1"), "`uhca fabric unload`");
    refused(uhca("fabric cable switch01/3 down"), "has no cable");
    uhca("statistic show link uhca_ib1").succeed().assert_contains("tx_packets");
    uhca("resource show").succeed().assert_contains("dev uhca_ib1 processes 1");
    uhca("inject packets uhca_ib1/1 --loss 5%").succeed();
    uhca("link show uhca_ib1").succeed().assert_contains("state ACTIVE").assert_contains("loss 5%");
    uhca("inject event uhca_ib1/1 sm_change").succeed();
    watch.expect("IBV_EVENT_SM_CHANGE (13), port 1");

    uhca("inject flap uhca_ib1/1 --count 1 --down 1ms --up 1ms").succeed();
    watch.expect(Watch::ERR);
    wait_until("the manager to take the port back", || {
        links(&fabric).contains("uhca_ib1/1 state ACTIVE")
    });
}
