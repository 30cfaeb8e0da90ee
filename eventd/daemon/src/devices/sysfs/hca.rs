//! The files of an InfiniBand device.

use uhca_pages::device::{INFINIBAND_GIDS, PortState};

use super::format::{Files, hex_groups, state_files};
use crate::devices::device::Hca;

pub fn fixed_files(Hca { spec, .. }: &Hca) -> Files {
    // NodeDescription has room for 64 bytes.
    let fits =
        (0..=spec.description.len().min(64)).rfind(|&at| spec.description.is_char_boundary(at));
    let mut files = Files::from([
        ("node_desc".into(), spec.description[..fits.unwrap_or(0)].into()),
        ("hw_rev".into(), "0".into()),
    ]);
    for port in 1..=spec.ports {
        files.insert(format!("ports/{port}/link_layer"), "InfiniBand".into());
        for index in 0..INFINIBAND_GIDS {
            files.insert(format!("ports/{port}/gid_attrs/types/{index}"), "IB/RoCE v1".into());
        }
    }
    files
}

pub fn changing_files(hca: &Hca) -> Files {
    let mut files = Files::new();
    for (number, port) in (1..).zip(&hca.ports) {
        let PortState { subnet, gids, .. } = port;
        let mut put = |path: &str, line| _ = files.insert(format!("ports/{number}/{path}"), line);
        for (name, line) in state_files(port) {
            put(name, line.into());
        }
        put("lid", format!("{:#x}", subnet.lid));
        put("lid_mask_count", subnet.lmc.to_string());
        put("sm_lid", format!("{:#x}", subnet.sm_lid));
        put("sm_sl", subnet.sm_sl.to_string());
        put("cap_mask", format!("{:#010x}", subnet.capability_mask));
        for (index, gid) in gids[..INFINIBAND_GIDS].iter().enumerate() {
            put(&format!("gids/{index}"), hex_groups(gid));
        }
        for (index, pkey) in subnet.pkeys.iter().enumerate() {
            put(&format!("pkeys/{index}"), format!("{pkey:#06x}"));
        }
    }
    files
}
