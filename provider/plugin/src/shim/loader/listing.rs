//! The devices that are added to those of the kernel's RDMA netlink.

use uhca_pages::device::DeviceInfo;

pub use super::devices::{index, is_index, refresh};
pub use super::sysfs::{DeviceDescription, kernel_devices};

const NODE_TYPE_CA: u8 = 1;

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
