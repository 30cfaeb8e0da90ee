//! The kernel's devices on a host that has no RDMA netlink.
//!
//! libibverbs would find them in sysfs, but it does not look there once netlink has answered.

use std::path::{Path, PathBuf};

use uhca_ipc::location::{NO_DEVICE_NUMBER, kernel_path};

/// A device, as libibverbs needs to know it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DeviceDescription {
    /// None for a kernel device that only sysfs shows.
    pub index: Option<u32>,
    pub name: String,
    pub guid: u64,
    pub ports: u32,
    pub node_type: u8,
    /// Its name in /dev/infiniband.
    pub node: String,
    /// The node's major and minor number. Zeros match any.
    pub number: (u32, u32),
    pub abi: u64,
}

pub fn kernel_devices() -> Vec<DeviceDescription> {
    scan(&std::env::var_os("SYSFS_PATH").map_or_else(|| kernel_path("/sys"), PathBuf::from))
}

fn scan(root: &Path) -> Vec<DeviceDescription> {
    let entries = std::fs::read_dir(root.join("class/infiniband_verbs")).into_iter().flatten();
    entries.flatten().filter_map(|entry| describe(root, &entry.path())).collect()
}

fn describe(root: &Path, verbs: &Path) -> Option<DeviceDescription> {
    let read =
        |dir: &Path, file| Some(std::fs::read_to_string(dir.join(file)).ok()?.trim().to_owned());
    let name = read(verbs, "ibdev")?;
    let device = root.join("class/infiniband").join(&name);
    // `SYSFS_PATH` or a sandbox may show the daemon's tree.
    let number = read(verbs, "dev").filter(|number| number != NO_DEVICE_NUMBER)?;
    let (major, minor) = number.split_once(':')?;
    let guid = read(&device, "node_guid").unwrap_or_default().replace(':', "");
    // It reads like "1: CA".
    let node_type =
        read(&device, "node_type").and_then(|text| text.split(':').next()?.parse().ok());
    Some(DeviceDescription {
        index: None,
        name,
        guid: u64::from_str_radix(&guid, 16).unwrap_or(0),
        ports: std::fs::read_dir(device.join("ports")).map_or(0, Iterator::count) as u32,
        node_type: node_type.unwrap_or(0),
        node: verbs.file_name()?.to_str()?.to_owned(),
        number: (major.parse().ok()?, minor.parse().ok()?),
        abi: read(verbs, "abi_version").and_then(|text| text.parse().ok()).unwrap_or(0),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_is_read_from_its_two_directories() {
        let root = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("infiniband_verbs/abi_version", "6\n"),
            ("infiniband_verbs/uverbs3/ibdev", "rxe0\n"),
            ("infiniband_verbs/uverbs3/dev", "231:195\n"),
            ("infiniband_verbs/uverbs3/abi_version", "2\n"),
            ("infiniband_verbs/uverbs0/ibdev", "uhca0\n"),
            ("infiniband_verbs/uverbs0/dev", "0:0\n"),
            ("infiniband/rxe0/node_type", "1: CA\n"),
            ("infiniband/rxe0/node_guid", "0200:aaff:fe00:0001\n"),
            ("infiniband/rxe0/ports/1/state", "4: ACTIVE\n"),
        ] {
            let path = root.path().join("class").join(file);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        let expected = DeviceDescription {
            index: None,
            name: "rxe0".into(),
            guid: 0x0200_aaff_fe00_0001,
            ports: 1,
            node_type: 1,
            node: "uverbs3".into(),
            number: (231, 195),
            abi: 2,
        };
        assert_eq!(scan(root.path()), [expected]);
    }
}
