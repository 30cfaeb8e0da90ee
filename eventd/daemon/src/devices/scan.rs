//! Asking the kernel which of the adopted devices are there, and their drivers whether their ports
//! are active.

use std::io;
use std::time::{Duration, Instant};

use uhca_link::rdma::{KernelDevice, Rdma};
use uhca_link::source::LinkQuerier;
use uhca_pages::device::{DeviceId, PortState};

use super::device::Device;

/// No uevent tells that a port has another netdev, and some namespaces get none at all.
const INTERVAL: Duration = Duration::from_secs(1);
/// This holds while a context is open. A driver tells only its own contexts when its mind changes.
const INTERVAL_IN_USE: Duration = Duration::from_millis(100);

/// A port whose link was up when the question was put.
#[derive(Clone, Copy)]
pub struct PortProbe {
    pub device: DeviceId,
    /// The kernel's number for the device.
    index: u32,
    pub port: u8,
    pub epoch: u64,
    /// Whether a "down" from the driver would be news.
    is_thought_up: bool,
    /// Whether the port stays down until the driver answers.
    is_awaited: bool,
}

impl PortProbe {
    pub fn is_active_in(&self, list: &[KernelDevice]) -> Option<bool> {
        let ports = &list.iter().find(|device| device.index == self.index)?.ports;
        Some(ports.iter().find(|port| port.number == self.port)?.state == PortState::ACTIVE)
    }
}

pub struct ScanRequest {
    names: Vec<String>,
    indexes: Vec<u32>,
    links: Vec<u32>,
    probes: Vec<PortProbe>,
}

pub struct ScanResult {
    pub(super) probes: Vec<PortProbe>,
    pub(super) list: io::Result<Vec<KernelDevice>>,
}

impl ScanRequest {
    /// This waits for the drivers, and for the RTNL lock.
    pub fn run(self, querier: &LinkQuerier) -> ScanResult {
        ScanResult { list: self.list(querier), probes: self.probes }
    }

    fn list(&self, querier: &LinkQuerier) -> io::Result<Vec<KernelDevice>> {
        let Some(rdma) = Rdma::open()? else { return Ok(Vec::new()) };
        let wanted =
            |it: &KernelDevice| self.names.contains(&it.name) || self.indexes.contains(&it.index);
        let list = rdma.devices_where(wanted)?;
        if !self.probes.iter().any(|it| it.is_thought_up && it.is_active_in(&list) == Some(false)) {
            return Ok(list);
        }
        // The driver may not have heard yet that the link is up, or may have heard before the daemon
        // that it is down. A question about the link shows either, and so changes the port's epoch.
        let ask_about_links = || self.links.iter().try_for_each(|&link| querier.ask(link));
        ask_about_links()?;
        let list = rdma.devices_where(wanted)?;
        ask_about_links().map(|()| list)
    }
}

/// Knows when the kernel is next asked, and what it last said.
pub struct Scanner {
    pub is_due: bool,
    scanned_at: Instant,
    /// The next scan also looks for these names, since they are to be adopted.
    pub candidates: Vec<String>,
    /// The last scan has asked about these ports.
    answered: Vec<PortProbe>,
    pub list: Result<Vec<KernelDevice>, String>,
}

impl Scanner {
    pub fn new(now: Instant) -> Self {
        Self {
            is_due: false,
            scanned_at: now,
            candidates: Vec::new(),
            answered: Vec::new(),
            list: Ok(Vec::new()),
        }
    }

    pub fn next_scan(&self, is_in_use: bool) -> Option<Instant> {
        let interval = if is_in_use { INTERVAL_IN_USE } else { INTERVAL };
        (!self.is_due).then_some(self.scanned_at + interval)
    }

    /// Whether a link has come up whose driver has not answered since.
    pub fn awaits_driver(&self, device: &Device) -> bool {
        let key = |it: &PortProbe| (it.device, it.port, it.epoch);
        let is_answered = |new: &PortProbe| self.answered.iter().any(|old| key(old) == key(new));
        probes(device).any(|probe| probe.is_awaited && !is_answered(&probe))
    }

    pub fn begin(&mut self, adopted: &[&Device], links: Vec<u32>, now: Instant) -> ScanRequest {
        self.is_due = false;
        self.scanned_at = now;
        let mut names = std::mem::take(&mut self.candidates);
        names.extend(adopted.iter().map(|device| device.info.name.clone()));
        let indexes = adopted.iter().filter_map(|device| device.adoption()?.index).collect();
        let probes = adopted.iter().flat_map(|device| probes(device)).collect();
        ScanRequest { names, indexes, links, probes }
    }

    pub fn end(&mut self, result: ScanResult) {
        self.answered = result.probes;
        self.list = result.list.map_err(|error| error.to_string());
    }
}

fn probes(device: &Device) -> impl Iterator<Item = PortProbe> {
    (1..=device.info.ports).zip(device.ports()).filter_map(|(number, port)| {
        Some(PortProbe {
            device: device.info.id,
            index: device.adoption()?.index?,
            port: number,
            epoch: port.link_epoch()?,
            is_thought_up: !port.agrees_with(false),
            is_awaited: port.awaits_driver(),
        })
    })
}
