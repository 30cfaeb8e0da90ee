//! The state file. Every later release must read it, so its types are its own: a field may be added
//! with a default, and any other change needs a new version and a migration.

use std::io;
use std::net::Ipv6Addr;
use std::path::Path;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use uhca_ipc::location::STATE;

use super::file;

pub const VERSION: u32 = 1;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct State {
    pub version: u32,
    /// The daemon that wrote it, and those before, the latest first.
    pub incarnations: Vec<u64>,
    /// `uhca env` has asked an on-demand daemon to stay.
    pub stays: bool,
    /// The holds of `uhca env` that have not been given up.
    pub holds: Vec<u64>,
    pub next_device: u32,
    pub devices: Vec<Device>,
    pub adopted: Vec<Adopted>,
    pub blocks: Vec<Block>,
    pub socket_groups: Vec<SocketGroup>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Device {
    pub id: u32,
    pub name: String,
    pub guid: u64,
    pub made_by: Maker,
    pub ports: Vec<Port>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Maker {
    Run,
    Hand,
    Configuration,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Adopted {
    pub name: String,
    pub made_by: Maker,
    pub ports: Vec<Port>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Port {
    pub netdev: String,
    pub held: bool,
    pub hold_down_ms: u64,
    pub faults: Option<Faults>,
    /// Each with its index, by which QPs know it.
    pub gids: Vec<(u16, Ipv6Addr)>,
}

/// The chances are in parts of a million.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Faults {
    pub loss: u32,
    pub duplicate: u32,
    pub reorder: u32,
    pub delay_us: u32,
    pub seed: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Block {
    pub block: u16,
    pub endpoint: u64,
    pub user: u32,
}

/// The UDP sockets of one netdev and address family.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SocketGroup {
    pub ifindex: u32,
    pub ipv6: bool,
    pub udp_port: u16,
    pub device: u32,
    pub port: u8,
    /// The inode of the daemon's own socket.
    pub first: u64,
    /// For each of the others, its user and the endpoint that has it.
    pub loans: Vec<(u32, Option<u64>)>,
}

impl State {
    pub fn load(dir: &Path) -> Self {
        file::load(dir, STATE, Self::parse).unwrap_or_default()
    }

    fn parse(bytes: &[u8]) -> Result<Self> {
        file::check_version(bytes, VERSION)?;
        Ok(serde_json::from_slice(bytes)?)
    }

    pub fn save(&self, dir: &Path) -> io::Result<()> {
        file::replace(dir, STATE, &serde_json::to_vec(self)?)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    /// As the first release writes it. This text never changes.
    const VERSION_1: &str = r#"{"version":1,"incarnations":[7,6],"stays":true,"next_device":3,
        "devices":[{"id":2,"name":"a","guid":5,"made_by":"hand","ports":[{"netdev":"eth0",
        "held":true,"hold_down_ms":9,"gids":[[1,"::ffff:10.0.0.1"]],
        "faults":{"loss":1,"duplicate":2,"reorder":3,"delay_us":4,"seed":5}}]}],
        "adopted":[{"name":"rxe0","made_by":"configuration","ports":[]}],
        "blocks":[{"block":4,"endpoint":11,"user":1000}]}"#;

    #[test]
    fn version_1_is_read_whole() {
        let again = serde_json::to_value(State::parse(VERSION_1.as_bytes()).unwrap()).unwrap();
        let first: serde_json::Map<_, _> = serde_json::from_str(VERSION_1).unwrap();
        first.iter().for_each(|(key, value)| assert_eq!(&again[key], value));
    }

    #[test]
    fn a_file_of_a_later_version_is_kept() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join(STATE), r#"{"version":2}"#).unwrap();
        assert_eq!(State::load(dir.path()), State::default());
        assert_eq!(fs::read(dir.path().join("state.json.unread")).unwrap(), br#"{"version":2}"#);
    }
}
