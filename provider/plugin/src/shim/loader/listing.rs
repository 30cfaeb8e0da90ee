//! The devices that are added to those of the kernel's RDMA netlink.

use uhca_pages::device::DeviceInfo;

use super::{devices, sysfs};

const NODE_TYPE_CA: u8 = 1;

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

pub use devices::{index, is_index, refresh};

pub fn describe(device: &DeviceInfo) -> DeviceDescription {
    DeviceDescription {
        index: Some(index(device)),
        name: device.name.clone(),
        guid: device.guid,
        ports: device.ports.into(),
        node_type: NODE_TYPE_CA,
        node: device.name.clone(),
        number: (0, 0),
        abi: 1,
    }
}

/// `SYSFS_PATH` may show the daemon's tree, whose nodes are named after their devices.
pub fn foreign_sysfs_devices() -> Vec<DeviceDescription> {
    sysfs::kernel_devices().into_iter().filter(|device| device.node != device.name).collect()
}
