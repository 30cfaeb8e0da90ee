//! What the files in a device's directory say, in the kernel's formats.

use std::fs;

use uhca_pages::device::{DEFAULT_PKEY, GID_TABLE_LEN};

use super::format::{Files, hex_groups, state_files};
use super::hca;
use crate::devices::device::Device;

/// Holds a directory for each netdev.
pub const NETDEVS: &str = "device/net";

/// What `ibv_query_port` reports of every Ethernet port.
const PORT_CONSTANTS: [(&str, &str); 6] = [
    ("link_layer", "Ethernet"),
    ("cap_mask", "0x04010000"),
    ("lid", "0x0"),
    ("lid_mask_count", "0"),
    ("sm_lid", "0x0"),
    ("sm_sl", "0"),
];

pub fn fixed_files(device: &Device) -> Files {
    let info = &device.info;
    let mut files = Files::from([
        ("node_type".into(), "1: CA".into()),
        ("node_desc".into(), info.name.clone()),
        ("node_guid".into(), hex_groups(&info.guid.to_be_bytes())),
        ("sys_image_guid".into(), hex_groups(&info.system_guid.to_be_bytes())),
        ("fw_ver".into(), env!("CARGO_PKG_VERSION").into()),
        ("hca_type".into(), "uhca".into()),
        ("board_id".into(), device.driver.as_ref().map_or("uhca", |it| &it.name).into()),
    ]);
    files.extend(locality(device.ports().first().map_or("", |port| port.netdev_name())));
    files.extend(device.hca().into_iter().flat_map(hca::fixed_files));
    if let Some(driver) = &device.driver {
        files.insert("fw_ver".into(), driver.fw_ver.clone());
        files.insert("hw_rev".into(), format!("{:#x}", driver.hw_ver));
    }
    for port in 1..=device.ports().len() {
        files.extend(
            PORT_CONSTANTS.map(|(name, line)| (format!("ports/{port}/{name}"), line.into())),
        );
        files.insert(format!("ports/{port}/pkeys/0"), format!("{DEFAULT_PKEY:#06x}"));
        for index in 0..GID_TABLE_LEN {
            files.insert(format!("ports/{port}/gid_attrs/types/{index}"), "RoCE v2".into());
        }
    }
    files
}

pub fn changing_files(device: &Device) -> Files {
    let mut files = device.hca().map(hca::changing_files).unwrap_or_default();
    for number in 1..=device.info.ports {
        files.insert(format!("ports/{number}/rate"), device.page().speed(number).to_string());
    }
    for (number, port) in (1..).zip(device.ports()) {
        let mut put = |path: &str, line| files.insert(format!("ports/{number}/{path}"), line);
        for (name, line) in state_files(port.state()) {
            put(name, line.into());
        }
        for (index, gid) in port.state().gids.iter().enumerate() {
            put(&format!("gids/{index}"), hex_groups(gid));
        }
        for (index, _) in port.gids().filter(|_| device.driver.is_none()) {
            put(&format!("gid_attrs/ndevs/{index}"), port.netdev_name().into());
        }
        if port.state().ifindex != 0 {
            let netdev = format!("{NETDEVS}/{}", port.netdev_name());
            files.insert(format!("{netdev}/ifindex"), port.state().ifindex.to_string());
            files.insert(format!("{netdev}/dev_port"), (number - 1).to_string());
        }
    }
    files
}

/// A device is where the hardware of its first netdev is. Without any, it is near every CPU.
fn locality(netdev: &str) -> [(String, String); 3] {
    let read = |path: &str| Some(fs::read_to_string(path).ok()?.trim().to_owned());
    let last_cpu = read("/sys/devices/system/cpu/present")
        .and_then(|list| list.rsplit([',', '-']).next()?.parse().ok())
        .unwrap_or(0);
    let anywhere = [
        ("numa_node", "-1".to_owned()),
        ("local_cpus", cpu_mask(last_cpu)),
        ("local_cpulist", format!("0-{last_cpu}")),
    ];
    anywhere.map(|(name, default)| {
        let line = read(&format!("/sys/class/net/{netdev}/device/{name}"));
        (format!("device/{name}"), line.unwrap_or(default))
    })
}

/// CPUs 0 to `last`, in groups of 32 with the highest first.
fn cpu_mask(last: usize) -> String {
    format!("{:x}{}", u32::MAX >> (31 - last % 32), ",ffffffff".repeat(last / 32))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cpu_mask_has_a_bit_for_each_cpu() {
        let masks = ["1", "3f", "ffffffff", "1,ffffffff", "ffffffff,ffffffff"];
        assert_eq!([0, 5, 31, 32, 63].map(cpu_mask), masks);
    }
}
