//! Which counters a port shows, and what their values are.

use std::time::Instant;

use uhca_pages::counters::Counter;
use uhca_subnet::counters::{Counter as AgentCounter, Counters};

use crate::counters::Totals;
use crate::devices::device::Device;

/// Gives what a port has counted beside its agent, which an Ethernet port does not have.
pub fn counted_by_device(device: &Device, totals: &Totals, port: u8, counter: AgentCounter) -> u64 {
    let ours = totals.sums(device.info.id, port);
    let sum = |parts: &[Counter]| {
        parts.iter().map(|&part| ours[part as usize]).fold(0, u64::saturating_add)
    };
    match counter {
        AgentCounter::RcvErrors => sum(&[Counter::DroppedMalformed, Counter::DroppedBadIcrc]),
        _ if device.hca().is_some() => 0,
        AgentCounter::LinkDowned => device.link_downed(port),
        AgentCounter::XmitDiscards => sum(&[Counter::DroppedPortDown, Counter::DroppedNoRoute]),
        AgentCounter::RcvConstraintErrors => sum(&[Counter::DroppedBadPkey]),
        AgentCounter::XmitData => sum(&[Counter::TxBytes]) / 4,
        AgentCounter::RcvData => sum(&[Counter::RxBytes]) / 4,
        AgentCounter::XmitPackets => sum(&[Counter::TxPackets]),
        AgentCounter::RcvPackets => sum(&[Counter::RxPackets]),
        _ => 0,
    }
}

pub struct Reading {
    port: u8,
    dir: &'static str,
    name: &'static str,
    pub value: u64,
}

impl Reading {
    /// The path is relative to the device's directory.
    pub fn path(&self) -> String {
        format!("ports/{}/{}/{}", self.port, self.dir, self.name)
    }
}

/// Gives the same counters of a device in the same order each time. `agent` has those of an HCA's
/// ports, and the faults of any.
pub fn read(device: &Device, totals: &Totals, agent: &[Counters]) -> Vec<Reading> {
    let now = Instant::now();
    let mut readings = Vec::new();
    for port in 1..=device.info.ports {
        let agent = agent.get(usize::from(port - 1)).cloned().unwrap_or_default();
        for &counter in AgentCounter::ALL {
            let is_shown = device.hca().is_some() || counter.is_on_ethernet();
            let Some(name) = counter.file().filter(|_| is_shown) else { continue };
            let beside = counted_by_device(device, totals, port, counter);
            let value = agent.shown(counter, agent.counted(counter).saturating_add(beside), now);
            readings.push(Reading { port, dir: "counters", name, value });
        }
        let ours = totals.sums(device.info.id, port);
        for (counter, &value) in Counter::ALL.iter().zip(ours) {
            readings.push(Reading { port, dir: "hw_counters", name: counter.name(), value });
        }
    }
    readings
}
