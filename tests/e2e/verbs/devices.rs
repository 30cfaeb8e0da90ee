//! What stock programs see of a device.

use uhca_tests::{Output, Sandbox, wait_until};

/// The GIDs that `ibv_devinfo -v` printed, in the order of their indexes.
fn gids(info: &Output) -> Vec<&str> {
    let lines = info.stdout.lines().filter(|line| line.trim_start().starts_with("GID["));
    lines.filter_map(|line| Some(line.split_once("]:")?.1.trim())).collect()
}

#[test]
fn ibv_devices_lists_uhca0_with_its_guid() {
    let sandbox = Sandbox::new(&["ibv_devices", "ibv_devinfo"]);
    let list = sandbox.run(["ibv_devices"]).succeed();
    let guid =
        sandbox.run(["ibv_devinfo", "-d", "uhca0"]).succeed().field("node_guid").replace(':', "");
    let ours = list.stdout.lines().filter(|line| line.contains("uhca"));
    let ours: Vec<Vec<_>> = ours.map(|line| line.split_whitespace().collect()).collect();
    assert_eq!(ours, [["uhca0", &guid]], "{list}");
    assert_ne!(u64::from_str_radix(&guid, 16).unwrap(), 0);
    assert_eq!(list.stderr, "");
}

#[test]
fn uhca0_is_an_active_ethernet_port_on_loopback() {
    let sandbox = Sandbox::new(&["ibv_devinfo"]);
    let info = sandbox.run(["ibv_devinfo", "-v", "-d", "uhca0"]).succeed();
    for (name, value) in [
        ("transport", "InfiniBand (0)"),
        ("phys_port_cnt", "1"),
        ("state", "PORT_ACTIVE (4)"),
        ("phys_state", "LINK_UP (5)"),
        ("link_layer", "Ethernet"),
        ("active_mtu", "4096 (5)"),
        ("pkey_tbl_len", "1"),
    ] {
        assert_eq!(info.field(name), value, "{name} in {info}");
    }
    assert_eq!(gids(&info).first(), Some(&"::ffff:127.0.0.1, RoCE v2"), "{info}");
    assert_eq!(info.stderr, "");
}

#[test]
fn gids_are_the_addresses_of_the_netdev_with_ipv4_first() {
    let sandbox = Sandbox::isolated(&["ibv_devinfo"]);
    sandbox.veth("v0", "v1");
    for address in ["2001:db8::1/64", "192.0.2.1/24", "198.51.100.1/24"] {
        sandbox.add_address("v0", address);
    }
    sandbox.add_address("v1", "203.0.113.1/24");
    let info = sandbox.run_with(["--netdev", "v0"], ["ibv_devinfo", "-v", "-d", "uhca0"]).succeed();
    let wanted = ["::ffff:192.0.2.1", "::ffff:198.51.100.1", "2001:db8::1"];
    assert_eq!(gids(&info), wanted.map(|gid| format!("{gid}, RoCE v2")), "{info}");
    assert_eq!(info.field("active_mtu"), "1024 (3)");
}

#[test]
fn the_gid_and_pkey_queries_agree() {
    let sandbox = Sandbox::new(&[]);
    let found = sandbox.run([sandbox.program("tables")]).succeed();
    assert_eq!(found.field("pkey"), "0xffff");
    assert_eq!(found.field("gid 0"), "::ffff:127.0.0.1 on lo");
}

#[test]
fn guids_differ_by_device_and_outlast_the_daemon() {
    let sandbox = Sandbox::isolated(&["ibv_devinfo"]);
    sandbox.veth("v0", "v1");
    let guids = || {
        let guids = [("uhca0", "lo"), ("uhca1", "v0")].map(|(name, netdev)| {
            sandbox.uhca(["link", "add", name, "netdev", netdev]).succeed();
            sandbox.run(["ibv_devinfo", "-d", name]).succeed().field("node_guid").to_owned()
        });
        sandbox.uhca(["stop"]).succeed();
        wait_until("the daemon's end", || sandbox.daemons().is_empty());
        guids
    };
    let first = guids();
    assert_ne!(first[0], first[1]);
    std::fs::remove_dir_all(sandbox.runtime_dir()).ok();
    assert_eq!(guids(), first);
}
