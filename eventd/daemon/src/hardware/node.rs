//! The node that a driver's InfiniBand device is to its subnet.

use uhca_control::fabric::{EndPort, NodeKind, NodeSpec};
use uhca_driver_host::Info;

/// Describes a device, which has no LID until a subnet manager gives it one.
pub fn node_spec(kind: NodeKind, id: &str, description: String, info: &Info) -> NodeSpec {
    let end_port = |guid| EndPort { guid, lid: 0, lmc: 0 };
    let end_ports = if kind == NodeKind::Switch {
        // Only a switch's port 0 has an address.
        vec![end_port(info.guid)]
    } else {
        (1..=info.ports).map(|number| end_port(info.port_guid(number))).collect()
    };
    NodeSpec {
        kind,
        id: id.to_owned(),
        description,
        guid: info.guid,
        system_guid: info.guid,
        vendor_id: info.vendor_id,
        device_id: info.vendor_part_id as u16,
        ports: info.ports,
        enhanced_port_0: false,
        end_ports,
    }
}
