//! What a path record says of the path between two ports.

use uhca_control::fabric::PortId;
use uhca_wire::mad::attributes::port_info::*;

use super::Fabric;
use super::forwarding::{Hops, Lane};
use crate::port::Port;

/// A path record's codes, by the rate in whole Gb/s.
#[rustfmt::skip]
const RATES: [(u64, u8); 23] = [
    (2, 2), (5, 5), (10, 3), (14, 11), (20, 6), (25, 15), (28, 19), (30, 4), (40, 7), (50, 20),
    (56, 12), (60, 8), (80, 9), (100, 16), (112, 13), (120, 10), (168, 14), (200, 17), (300, 18),
    (400, 21), (600, 22), (800, 23), (1200, 24),
];

/// Where a packet arrives, and the least MTU and rate of its links, as a path record has them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct UnicastPath {
    pub end: PortId,
    pub mtu: u8,
    pub rate: u8,
}

fn gigabits(port: &Port) -> u64 {
    let lanes = match port.get(LINK_WIDTH_ACTIVE) {
        2 => 4,
        4 => 8,
        8 => 12,
        16 => 2,
        _ => 1,
    };
    match port.get(LINK_SPEED_EXT_ACTIVE) {
        0 => lanes * port.get(LINK_SPEED_ACTIVE) * 5 / 2,
        1 => lanes * 14,
        extended => lanes * extended * 25 / 2,
    }
}

fn rate_code(gigabits: u64) -> u8 {
    RATES.into_iter().rfind(|&(rate, _)| rate <= gigabits).unwrap_or(RATES[0]).1
}

impl Fabric {
    /// Returns the rate of a port's own link, as a path record has it.
    pub fn rate(&self, port: PortId) -> u8 {
        rate_code(gigabits(self.port(port)))
    }

    /// Returns the path of a packet for the unicast `dlid`, if it arrives and the port takes its P_Key.
    pub fn unicast_path(&self, from: PortId, dlid: u16, pkey: u16) -> Option<UnicastPath> {
        let mut hops = Hops::new();
        let end = self.walk(from, dlid, Lane::Data(pkey), &mut hops).ok()?;
        self.port(end).pkey_index(pkey)?;
        let ports = || hops.iter().flatten().chain([&from]).map(|&port| self.port(port));
        let rate = rate_code(ports().map(gigabits).min()?);
        Some(UnicastPath {
            end,
            mtu: ports().map(|port| port.get(NEIGHBOR_MTU) as u8).min()?,
            rate,
        })
    }
}
