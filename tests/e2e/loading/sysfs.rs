//! The literal paths in /sys and /dev that programs probe.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use uhca_ipc::location;
use uhca_tests::{Connection, Sandbox, Signal, wait_until};

const DEVICE: &str = "/sys/class/infiniband/uhca0";

/// What a script prints under `uhca run`, with `$D` for [`DEVICE`]. It must not complain.
#[track_caller]
fn shell(sandbox: &Sandbox, script: &str) -> String {
    let output = sandbox.run(["bash", "-ec", script]).env("D", DEVICE).succeed();
    assert_eq!(output.stderr, "");
    output.stdout
}

#[test]
fn ls_cat_and_the_shell_see_the_device() {
    let sandbox = Sandbox::new(&["bash"]);
    let script = "ls -laR $D /dev/infiniband /sys/class/infiniband_verbs > /dev/null
        test -c /dev/infiniband/uhca0 -a -w /dev/infiniband/uhca0 -a -c /dev/infiniband/rdma_cm
        test ! -e /sys/class/infiniband/uhca9 -a ! -e /dev/infiniband/uhca9
        ls $D/device/net/
        cat $D/device/numa_node /sys/class/infiniband_verbs/uhca0/ibdev
        cat $D/ports/*/{state,gids/0,gid_attrs/{types,ndevs}/0,pkeys/0}
        cd $D/ports/1
        cat link_layer";
    let expected = "lo\n-1\nuhca0\n4: ACTIVE\n0000:0000:0000:0000:0000:ffff:7f00:0001\n\
                    RoCE v2\nlo\n0xffff\nEthernet\n";
    assert_eq!(shell(&sandbox, script), expected);
}

#[test]
fn each_device_has_a_pci_function_and_a_uverbs_name_beside_the_kernels() {
    let sandbox = Sandbox::isolated(&["bash", "ip", "mount"]);
    sandbox.veth("near", "far");
    let script = "uhca link add second netdev near
        cd /sys/class/infiniband_verbs
        cat /sys/class/infiniband_verbs/uverbs{0,1,2}/ibdev
        test -c /dev/infiniband/uverbs2 -a uverbs2/device -ef /sys/class/infiniband/second/device
        readlink -e $D/device
        address=$(basename $(readlink /sys/class/infiniband/second/device))
        cat $(realpath $D)/../../{vendor,device} /sys/bus/pci/devices/$address/numa_node
        ls $D/device/infiniband $D/device/infiniband_verbs | grep ^u
        uhca link delete second
        ls /dev/infiniband";
    let output = sandbox.run(["bash", "-ec", script]).env("D", DEVICE).with_mounts(
        "mount -t tmpfs -o mode=755 none /sys/class
         umask 022
         mkdir -p /sys/class/infiniband_verbs/uverbs0
         echo siw0 > /sys/class/infiniband_verbs/uverbs0/ibdev
         echo 231:192 > /sys/class/infiniband_verbs/uverbs0/dev",
    );
    let expected = "siw0 uhca0 second /sys/devices/pci7568:01/7568:01:00.0 0x7568 0x0001 -1 \
                    uhca0 uverbs1 rdma_cm uhca0 uverbs1 ";
    assert_eq!(output.succeed().stdout.replace('\n', " "), expected);
}

#[test]
fn a_copy_of_the_tree_stands_alone() {
    let sandbox = Sandbox::new(&["bash"]);
    let script = "cp -a $UHCA_DAEMON_DIR/sys copy
        uhca link delete uhca0
        cat copy/class/infiniband_verbs/*/device/infiniband/*/node_desc";
    assert_eq!(shell(&sandbox, script), "uhca0\nuhca0\n");
}

#[test]
fn the_files_agree_with_the_verbs() {
    let sandbox = Sandbox::new(&["bash", "ibv_devinfo"]);
    let info = sandbox.run(["ibv_devinfo", "-v"]).succeed();
    for (file, field) in
        [("fw_ver", "fw_ver"), ("node_guid", "node_guid"), ("ports/1/cap_mask", "port_cap_flags")]
    {
        assert_eq!(shell(&sandbox, &format!("cat $D/{file}")).trim(), info.field(field));
    }
    assert_eq!(shell(&sandbox, "cat $D/ports/1/rate"), "100 Gb/sec (4X EDR)\n");
    info.assert_contains("4X (2)").assert_contains("25.0 Gbps (32)");
}

#[test]
fn python_sees_the_device() {
    let sandbox = Sandbox::new(&["python3"]);
    let script = "import os, sys
device = sys.argv[1]
print('uhca0' in os.listdir('/sys/class/infiniband'), os.path.exists(device + '/device/net/'))
print(os.listdir(device + '/ports'), open(device + '/ports/1/phys_state').read(), end='')";
    let output = sandbox.run(["python3", "-c", script, DEVICE]).succeed();
    assert_eq!(output.stdout, "True True\n['1'] 5: LinkUp\n");
}

#[test]
fn the_files_follow_the_link_and_go_with_the_device() {
    let sandbox = Sandbox::isolated(&["bash", "ip"]);
    sandbox.veth("near", "far");
    sandbox.uhca(["link", "add", "uhca0", "netdev", "near"]).succeed();
    let look = || shell(&sandbox, "cat $D/ports/1/state; ls $D/device/net");
    assert_eq!(look(), "4: ACTIVE\nnear\n");
    sandbox.ip("link set far down");
    assert_eq!(look(), "1: DOWN\nnear\n");
    sandbox.ip("link set far up");
    assert_eq!(look(), "4: ACTIVE\nnear\n");
    sandbox.ip("link delete near");
    assert_eq!(look(), "1: DOWN\n");
    shell(&sandbox, "uhca link delete uhca0; test ! -e $D -a ! -e /dev/infiniband/uhca0");
}

#[test]
fn counters_are_current_while_a_program_runs() {
    let sandbox = Sandbox::new(&["bash"]);
    let mut connection = Connection::on_loopback(&sandbox);
    let look = || shell(&sandbox, "cat $D/ports/1/{hw_counters/rx_bytes,counters/port_rcv_data}");
    assert_eq!(look(), "0\n0\n");
    connection.exchange(10, 100);
    let seen = look();
    // A message that comes before its receive request is sent, and counted, again.
    let ports = sandbox.uhca(["statistic", "show", "--json"]).succeed().json();
    let bytes = ports[0]["counters"]["rx_bytes"].as_u64().unwrap();
    assert!(bytes >= 2000, "{ports}");
    assert_eq!(seen, format!("{bytes}\n{}\n", bytes / 4));
    connection.close();
}

#[test]
fn a_counter_that_is_kept_open_follows_with_no_look_up() {
    let sandbox = Sandbox::new(&[]);
    let mut connection = Connection::on_loopback(&sandbox);
    let device = location::sysfs_device(&location::sysfs_root(&sandbox.runtime_dir()), "uhca0");
    let path = device.join("ports/1/hw_counters/tx_bytes");
    let file = File::open(&path).unwrap();
    let read_again = || {
        let mut bytes = [0; 32];
        let length = file.read_at(&mut bytes, 0).unwrap();
        String::from_utf8_lossy(&bytes[..length]).into_owned()
    };
    assert_eq!(read_again(), "0\n");
    for _ in 0..2 {
        connection.exchange(10, 100);
        wait_until("the counter in both files", || {
            let ports = sandbox.uhca(["statistic", "show", "--json"]).succeed().json();
            let expected = format!("{}\n", ports[0]["counters"]["tx_bytes"]);
            read_again() == expected && fs::read_to_string(&path).unwrap() == expected
        });
    }
    assert_ne!(read_again(), "0\n");
    connection.close();
}

#[test]
fn link_downed_counts_each_loss_of_the_link_and_no_spurious_event() {
    let sandbox = Sandbox::isolated(&["bash", "ip"]);
    sandbox.veth("near", "far");
    sandbox.uhca(["link", "add", "uhca0", "netdev", "near"]).succeed();
    let look = || shell(&sandbox, "cat $D/ports/1/counters/link_downed");
    assert_eq!(look(), "0\n");
    for (count, end) in (1..).zip(["far", "near"]) {
        sandbox.ip(&format!("link set {end} down"));
        assert_eq!(look(), format!("{count}\n"));
        sandbox.ip(&format!("link set {end} up"));
        assert_eq!(look(), format!("{count}\n"));
    }
    sandbox.uhca(["inject", "event", "uhca0/1", "port-err", "--spurious"]).succeed();
    assert_eq!(look(), "2\n");
}

#[test]
fn node_exporter_reports_a_ports_state_and_traffic() {
    let sandbox = Sandbox::isolated(&["busybox", "ip", "prometheus-node-exporter"]);
    let mut connection = Connection::on_loopback(&sandbox);
    let root = location::sysfs_root(&sandbox.runtime_dir());
    let mut exporter = sandbox
        .command(["prometheus-node-exporter", "--web.listen-address=127.0.0.1:9100"])
        .args(["--collector.disable-defaults", "--collector.infiniband", "--path.sysfs"])
        .arg(root)
        .spawn();
    exporter.wait_listening(9100);
    let metric = |name: &str| {
        let scrape = ["busybox", "wget", "-q", "-Y", "off", "-O-", "http://127.0.0.1:9100/metrics"];
        let page = sandbox.command(scrape).succeed().stdout;
        let start = format!("node_infiniband_{name}{{device=\"uhca0\",port=\"1\"}} ");
        let value = page.lines().find_map(|line| line.strip_prefix(&start)?.parse::<f64>().ok());
        value.unwrap_or_else(|| panic!("no {name} in {page}"))
    };
    assert_eq!(["state_id", "rate_bytes_per_second"].map(metric), [4.0, 12.5e9]);
    connection.exchange(10, 100);
    wait_until("the traffic", || metric("port_data_received_bytes_total") >= 2000.0);
    sandbox.uhca(["link", "set", "uhca0/1", "down"]).succeed();
    wait_until("the loss of the link", || metric("link_downed_total") == 1.0);
    assert_eq!(metric("state_id"), 1.0);
}

#[test]
fn the_kernels_devices_keep_their_paths_and_are_listed_too() {
    let sandbox = Sandbox::isolated(&["bash", "mount"]);
    let script = "cd /sys/class/infiniband; ls; cat siw0/node_desc uhca0/node_desc
        realpath -e /sys/class/infiniband/siw0; cd /sys/class/infiniband/siw0; env pwd -P";
    let output = sandbox.run(["bash", "-ec", script]).with_mounts(
        "mount -t tmpfs -o mode=755 none /sys/class
         umask 022
         mkdir -p /sys/class/infiniband/siw0
         echo kernel > /sys/class/infiniband/siw0/node_desc",
    );
    let real = "/sys/class/infiniband/siw0\n";
    assert_eq!(output.succeed().stdout, format!("siw0\nuhca0\nkernel\nuhca0\n{real}{real}"));
}

#[test]
fn nothing_is_redirected_outside_uhca_run_or_to_a_dead_daemon() {
    let sandbox = Sandbox::new(&[]);
    sandbox.uhca(["link", "add", "uhca0", "netdev", "lo"]).succeed();
    let preloaded =
        sandbox.command(["test", "-e", DEVICE]).env("LD_PRELOAD", sandbox.product("libuhca.so"));
    let directed = preloaded.clone().env(location::DAEMON_DIR_VAR, sandbox.runtime_dir());
    assert_eq!(preloaded.output().status.code(), Some(1));
    directed.clone().succeed();
    sandbox.signal_daemon(Signal::SIGKILL);
    assert_eq!(directed.output().status.code(), Some(1));
}

#[test]
fn the_calls_keep_their_contracts() {
    let sandbox = Sandbox::new(&[]);
    let program = sandbox.run([sandbox.program("paths")]);
    assert_eq!(program.succeed().stdout, "passed\n");
}

#[test]
fn make_and_the_compiler_run_unharmed() {
    let sandbox = Sandbox::new(&["bash", "make", "cc"]);
    let script = r#"printf '#include <stdio.h>\nint main(void) { puts("built"); }' > hello.c
        make -s hello
        ./hello"#;
    let build = sandbox.run(["bash", "-ec", script]);
    let output = build.env_remove("MAKEFLAGS").succeed();
    assert_eq!((&*output.stdout, &*output.stderr), ("built\n", ""));
}
