//! The formats that the files of all kinds of device share.

use std::collections::BTreeMap;

use uhca_pages::device::PortState;

/// Paths below a device's directory, each with its one line.
pub type Files = BTreeMap<String, String>;

pub fn state_files(port: &PortState) -> [(&'static str, &'static str); 2] {
    let state = match port.state {
        PortState::ACTIVE => "4: ACTIVE",
        PortState::ARMED => "3: ARMED",
        PortState::INIT => "2: INIT",
        _ => "1: DOWN",
    };
    let phys_state = match port.phys_state {
        PortState::LINK_UP => "5: LinkUp",
        PortState::POLLING => "2: Polling",
        _ => "3: Disabled",
    };
    [("state", state), ("phys_state", phys_state)]
}

pub fn hex_groups(bytes: &[u8]) -> String {
    let groups = bytes.chunks(2).map(|pair| format!("{:02x}{:02x}", pair[0], pair[1]));
    groups.collect::<Vec<_>>().join(":")
}
