//! The fabric's file: a line of JSON with a snapshot, and then one for each change since.
//!
//! Every later release must read it. A field may be added with a default, and any other change
//! needs a new version and a migration.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use uhca_control::fabric::{NodeId, PortId};
use uhca_pages::device::DeviceId;
use uhca_subnet::fabric::Fabric;
use uhca_subnet::fabric::image::{Image, SavedPortId};
use uhca_subnet::fabric::replay::Write;

use super::faults::{Faults, SavedFaults};
use crate::state::check_version;

pub const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct Snapshot {
    pub version: u32,
    pub fabric: Image,
    /// The cables that are out until the user puts them back, each by its lesser end.
    pub pulls: Vec<SavedPortId>,
    /// Each HCA that has been a device, and that device's id.
    pub devices: Vec<(u32, u32)>,
    #[serde(default)]
    pub faults: SavedFaults,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    Set(Write),
    Cable {
        end: SavedPortId,
        is_in: bool,
        is_pulled_for_good: bool,
    },
    Device {
        node: u32,
        id: u32,
    },
    Manager {
        port: SavedPortId,
        runs: bool,
    },
    /// Sets are left out from here on.
    Gap,
}

pub struct Restored {
    pub fabric: Fabric,
    pub pulls: BTreeSet<PortId>,
    pub devices: BTreeMap<NodeId, DeviceId>,
    pub faults: Faults,
}

pub fn parse(bytes: &[u8], now: Instant) -> Result<Restored> {
    // A line that was cut short is of a change that nobody has been told of.
    let mut lines = bytes.split_inclusive(|&byte| byte == b'\n').filter(|it| it.ends_with(b"\n"));
    let first = lines.next().context("it has no whole line")?;
    check_version(first, VERSION)?;
    let snapshot: Snapshot = serde_json::from_slice(first)?;
    let mut fabric = Fabric::from_image(snapshot.fabric, now)?;
    snapshot.faults.turn_off(&mut fabric, now)?;
    let mut pulls: BTreeSet<_> = snapshot.pulls.into_iter().map(PortId::from).collect();
    let mut devices = snapshot.devices;
    let mut has_gap = false;
    for (number, line) in (2..).zip(lines) {
        match serde_json::from_slice(line).with_context(|| format!("in line {number}"))? {
            Change::Set(write) => fabric.replay(write, now)?,
            Change::Cable { end, is_in, is_pulled_for_good } => {
                let end = fabric.check_port(end.into())?;
                fabric.set_cable(end, is_in, now);
                if is_pulled_for_good {
                    pulls.insert(end);
                } else {
                    pulls.remove(&end);
                }
            }
            Change::Device { node, id } => devices.push((node, id)),
            Change::Manager { port, runs } => {
                fabric.set_is_sm(fabric.check_port(port.into())?, runs, now);
            }
            Change::Gap => has_gap = true,
        }
    }
    // What a connection held ends with it.
    fabric.replace_cables(|end| pulls.contains(&end), now);
    let faults = snapshot.faults.restore(&mut fabric, now)?;
    if has_gap {
        tracing::warn!("the last daemon ended in a large sweep, so every link starts in Init");
        fabric.retrain_all(now);
    }
    fabric.end_replay();
    let devices = devices.into_iter().map(|(node, id)| {
        Ok((fabric.check_port(PortId { node: NodeId(node), number: 1 })?.node, DeviceId(id)))
    });
    Ok(Restored { devices: devices.collect::<Result<_>>()?, fabric, pulls, faults })
}

#[cfg(test)]
mod tests {
    use serde_json::Value;
    use uhca_subnet::port::State;

    use super::*;

    /// As the first release writes it: two HCAs on a switch, under opensm. It never changes.
    const VERSION_1: &str = include_str!("version_1.jsonl");

    fn read(text: &str) -> Result<Restored> {
        parse(text.as_bytes(), Instant::now())
    }

    fn port(node: u32, number: u8) -> PortId {
        PortId { node: NodeId(node), number }
    }

    #[test]
    fn a_snapshot_of_version_1_is_read_whole() {
        let first = VERSION_1.split_inclusive('\n').next().unwrap();
        let again = serde_json::to_value(read(first).unwrap().fabric.image()).unwrap();
        assert_eq!(again, serde_json::from_str::<Value>(first).unwrap()["fabric"]);
    }

    #[test]
    fn the_changes_of_version_1_are_made() {
        let Restored { fabric, pulls, devices, .. } = read(VERSION_1).unwrap();
        let states = [1, 2].map(|node| fabric.port(port(node, 1)).state());
        assert_eq!(states, [State::Active, State::Down]);
        assert_eq!(Vec::from_iter(pulls), [port(0, 2)]);
        assert_eq!(Vec::from_iter(fabric.managers()), [port(1, 1)]);
        assert!(devices.keys().eq(&[NodeId(1), NodeId(2)]));
    }

    #[test]
    fn a_torn_line_is_left_out_and_a_gap_resets_the_links() {
        let state =
            |end| read(&format!("{VERSION_1}{end}")).unwrap().fabric.port(port(1, 1)).state();
        assert_eq!([state("\"gap\""), state("\"gap\"\n")], [State::Active, State::Init]);
    }

    #[test]
    fn what_does_not_fit_is_refused() {
        let added = [
            r#"{"device":{"node":9,"id":1}}"#,
            r#"{"manager":{"port":[1,0],"runs":true}}"#,
            r#"{"cable":{"end":[0,200],"is_in":true,"is_pulled_for_good":false}}"#,
            "rubbish",
        ];
        let changed = [("\"version\":1", "\"version\":2"), ("\"hca\"", "\"switch\""), ("4x", "3x")];
        let added = added.map(|line| format!("{VERSION_1}{line}\n"));
        for text in changed.map(|(old, new)| VERSION_1.replace(old, new)).iter().chain(&added) {
            assert!(read(text).is_err());
        }
    }
}
