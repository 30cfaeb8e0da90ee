//! The rows of `devices.jsonl`. What a connection holds ends with it, and so is left out.

use std::net::Ipv6Addr;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use uhca_control::gid_order::GidOrder;
use uhca_link::port::Port;
use uhca_pages::faults::PacketFaults;
use uhca_pages::speed::LinkSpeed;

use super::device::{Device, Kind, Origin};
use crate::peer::Scope;
use crate::refusal::Result;
use crate::state::Row;

#[derive(PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Entry {
    NextId(u32),
    Ethernet(SavedDevice),
    Adopted(SavedAdoption),
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Key {
    NextId,
    Ethernet(u32),
    Adopted(u32),
}

#[derive(PartialEq, Serialize, Deserialize)]
pub struct SavedDevice {
    pub id: u32,
    pub name: String,
    pub guid: u64,
    #[serde(default)]
    pub gid_order: GidOrder,
    pub made_by: Origin,
    pub ports: Vec<SavedPort>,
}

#[derive(PartialEq, Serialize, Deserialize)]
pub struct SavedAdoption {
    /// The id only tells rows apart. The next daemon gives the device a new one.
    id: u32,
    pub name: String,
    pub made_by: Origin,
    pub ports: Vec<SavedPort>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SavedPort {
    pub netdev: String,
    pub held: bool,
    pub hold_down_ms: u64,
    pub faults: Option<SavedFaults>,
    /// Each GID has its index, by which QPs know it, from before any move.
    pub gids: Vec<(u16, Ipv6Addr)>,
    /// Each move has the old and the new index.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub gid_moves: Vec<(u8, u8)>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub speed: Option<SavedSpeed>,
}

/// The width and the speed are as in `ibv_port_attr`.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct SavedSpeed {
    pub width: u8,
    pub speed: u8,
    pub mbit: u32,
}

/// The chances are in parts of a million.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct SavedFaults {
    pub loss: u32,
    pub duplicate: u32,
    pub reorder: u32,
    pub delay_us: u32,
    pub seed: u64,
    #[serde(default, skip_serializing_if = "is_zero")]
    pub corrupt: u32,
    #[serde(default, skip_serializing_if = "is_zero")]
    pub rate_kbit: u32,
}

fn is_zero(number: &u32) -> bool {
    *number == 0
}

impl Row for Entry {
    type Key = Key;

    fn key(&self) -> Key {
        match self {
            Self::NextId(_) => Key::NextId,
            Self::Ethernet(device) => Key::Ethernet(device.id),
            Self::Adopted(device) => Key::Adopted(device.id),
        }
    }
}

impl Entry {
    /// The fabric and the drivers make their devices again, so those have no entry.
    pub fn of(device: &Device) -> Option<Self> {
        let id = device.info.id.0;
        let name = device.info.name.clone();
        let ports = saved_ports(device);
        match &device.kind {
            Kind::Ethernet { origin, .. } => {
                let guid = device.info.guid;
                let gid_order = device.gid_order().unwrap_or_default();
                Some(Self::Ethernet(SavedDevice {
                    id,
                    name,
                    guid,
                    gid_order,
                    made_by: *origin,
                    ports,
                }))
            }
            Kind::Adopted(adoption) => {
                let made_by =
                    if adoption.in_file.is_some() { Origin::Configuration } else { Origin::Hand };
                Some(Self::Adopted(SavedAdoption { id, name, made_by, ports }))
            }
            Kind::Hca(_) | Kind::Driven(_) => None,
        }
    }
}

pub fn saved_ports(device: &Device) -> Vec<SavedPort> {
    let saved = |(number, port): (u8, Option<&Port>)| SavedPort {
        netdev: port.map_or("", Port::netdev_name).to_owned(),
        held: device.is_held_permanently(number),
        hold_down_ms: port.map_or(0, |port| port.hold_down().as_millis() as u64),
        faults: device.permanent_faults(number).map(|it| SavedFaults {
            loss: it.loss,
            duplicate: it.duplicate,
            reorder: it.reorder,
            delay_us: it.delay_micros,
            seed: it.seed,
            corrupt: it.corrupt,
            rate_kbit: it.rate_kbit,
        }),
        gids: port.map(|port| unmoved_gids(device, number, port)).unwrap_or_default(),
        gid_moves: (device.gid_moves(number).filter(|(scope, _)| *scope == Scope::Permanent))
            .map(|(_, done)| (done.from, done.to))
            .collect(),
        speed: (device.permanent_speed(number))
            .map(|LinkSpeed { width, speed, mbit }| SavedSpeed { width, speed, mbit }),
    };
    let port = |number| (number, device.ports().get(usize::from(number - 1)));
    (1..=device.info.ports).map(port).map(saved).collect()
}

fn unmoved_gids(device: &Device, number: u8, port: &Port) -> Vec<(u16, Ipv6Addr)> {
    let mut table = port.state().gids;
    for (_, done) in device.gid_moves(number).rev() {
        done.undo(&mut table);
    }
    (0..).zip(table.map(Ipv6Addr::from)).filter(|(_, gid)| !gid.is_unspecified()).collect()
}

pub fn apply_settings(device: &mut Device, ports: &[SavedPort]) -> Result<()> {
    for (number, port) in (1..).zip(ports) {
        if port.held {
            device.hold(number, Scope::Permanent, true)?;
        }
        if port.hold_down_ms != 0 {
            device.set_hold_down(number, Duration::from_millis(port.hold_down_ms))?;
        }
        if let Some(SavedFaults { loss, duplicate, reorder, delay_us, seed, corrupt, rate_kbit }) =
            port.faults
        {
            let faults = PacketFaults {
                loss,
                duplicate,
                reorder,
                delay_micros: delay_us,
                seed,
                corrupt,
                rate_kbit,
            };
            device.set_faults(number, Scope::Permanent, faults)?;
        }
        if let Some(SavedSpeed { width, speed, mbit }) = port.speed {
            device.set_speed(number, Scope::Permanent, Some(LinkSpeed { width, speed, mbit }))?;
        }
        for &(from, to) in &port.gid_moves {
            // The address may have gone meanwhile.
            let _ = device.move_gid(number, Scope::Permanent, from, Some(to));
        }
    }
    // No context was open, so there is nothing to report.
    device.reports.clear();
    Ok(())
}

pub fn warn_of_loss(name: &str, restored: Result<()>) {
    if let Err(refusal) = restored {
        tracing::warn!("cannot take back {name:?}: {}", refusal.into_reason());
    }
}
