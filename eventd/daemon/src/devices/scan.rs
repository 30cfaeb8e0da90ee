//! Asking the kernel which of the adopted devices are there, and their drivers whether their ports
//! are active.

use std::io;
use std::time::{Duration, Instant};

use uhca_control::device::{DeviceId, PortState};
use uhca_link::rdma::{KernelDevice, Rdma};
use uhca_link::source::Asker;

use super::Devices;

/// No uevent tells that a port has another netdev, and some namespaces get none at all.
const INTERVAL: Duration = Duration::from_secs(1);
/// While a context is open. A driver tells only its own contexts when its mind changes.
const INTERVAL_IN_USE: Duration = Duration::from_millis(100);

/// A port whose link was up when the question was put.
#[derive(Clone, Copy)]
pub(super) struct Subject {
    device: DeviceId,
    /// The kernel's number for the device.
    index: u32,
    port: u8,
    epoch: u64,
    /// Whether a "down" from the driver would be news.
    is_thought_up: bool,
}

impl Subject {
    fn is_active_in(&self, list: &[KernelDevice]) -> Option<bool> {
        let ports = &list.iter().find(|device| device.index == self.index)?.ports;
        Some(ports.iter().find(|port| port.number == self.port)?.state == PortState::ACTIVE)
    }
}

pub struct Question {
    names: Vec<String>,
    indexes: Vec<u32>,
    links: Vec<u32>,
    subjects: Vec<Subject>,
}

pub struct Scan {
    subjects: Vec<Subject>,
    list: io::Result<Vec<KernelDevice>>,
}

impl Question {
    /// It waits for the drivers, and for the RTNL lock.
    pub fn ask(self, asker: &Asker) -> Scan {
        Scan { list: self.list(asker), subjects: self.subjects }
    }

    fn list(&self, asker: &Asker) -> io::Result<Vec<KernelDevice>> {
        let Some(rdma) = Rdma::open()? else { return Ok(Vec::new()) };
        let wanted =
            |it: &KernelDevice| self.names.contains(&it.name) || self.indexes.contains(&it.index);
        let list = rdma.devices_where(wanted)?;
        if !self.subjects.iter().any(|it| it.is_thought_up && it.is_active_in(&list) == Some(false))
        {
            return Ok(list);
        }
        // The driver may not have heard yet that the link is up, or may have heard before the daemon
        // that it is down. A question about the link shows either, and so changes the port's epoch.
        let ask_about_links = || self.links.iter().try_for_each(|&link| asker.ask(link));
        ask_about_links()?;
        let list = rdma.devices_where(wanted)?;
        ask_about_links().map(|()| list)
    }
}

impl Devices {
    /// Has the next survey scan the adopted devices, if there are any.
    pub fn rescan(&mut self) {
        self.scanner.is_due |= self.adopted().count() > 0;
    }

    /// Has the next survey look for a device that is to be adopted.
    pub fn consider(&mut self, name: &str) {
        self.scanner.candidates.push(name.to_owned());
        self.scanner.is_due = true;
    }

    pub(super) fn next_scan(&self) -> Option<Instant> {
        let in_use = self.adopted().map(|(device, _)| device.audience.len() > 0).max()?;
        let interval = if in_use { INTERVAL_IN_USE } else { INTERVAL };
        (!self.scanner.is_due).then_some(self.scanner.scanned_at + interval)
    }

    fn subjects(&self) -> impl Iterator<Item = (Subject, bool)> {
        self.adopted().flat_map(|(device, kernel)| {
            (1..).zip(device.ports()).filter_map(|(number, port)| {
                let (index, epoch) = kernel.index.zip(port.link_epoch())?;
                let (device, is_thought_up) = (device.info.id, !port.agrees_with(false));
                Some((
                    Subject { device, index, port: number, epoch, is_thought_up },
                    port.awaits_verdict(),
                ))
            })
        })
    }

    /// Whether a link has come up whose driver has not answered since.
    fn awaits_verdict(&self) -> bool {
        let is_answered = |new: &Subject| {
            let key = |it: &Subject| (it.device, it.port, it.epoch);
            self.scanner.answered.iter().any(|old| key(old) == key(new))
        };
        self.subjects().any(|(subject, waits)| waits && !is_answered(&subject))
    }

    pub fn is_scan_due(&self) -> bool {
        self.scanner.is_due || self.awaits_verdict()
    }

    /// Whether all that the kernel has announced has taken its full effect.
    pub fn is_settled(&self) -> bool {
        !self.is_stale() && !self.awaits_verdict()
    }

    pub fn begin_scan(&mut self, now: Instant) -> Option<Question> {
        self.is_scan_due().then(|| self.question(now))
    }

    fn question(&mut self, now: Instant) -> Question {
        (self.scanner.is_due, self.scanner.scanned_at) = (false, now);
        let mut names = std::mem::take(&mut self.scanner.candidates);
        names.extend(self.adopted().map(|(device, _)| device.info.name.clone()));
        Question {
            names,
            indexes: self.adopted().filter_map(|(_, kernel)| kernel.index).collect(),
            links: self.links_of(&self.adopted_ids()),
            subjects: self.subjects().map(|(subject, _)| subject).collect(),
        }
    }

    /// A whole scan on the caller's thread, for the time before the loop runs.
    pub(super) fn scan_now(&mut self) {
        let scan = self.question(Instant::now()).ask(&self.asker());
        // The netdevs in the list must be known. An error comes up again.
        let _ = self.follow_links();
        self.end_scan(scan);
    }

    /// Call [`Self::follow_links`] first.
    pub fn end_scan(&mut self, Scan { subjects, list }: Scan) {
        match &list {
            Ok(list) => {
                self.follow_list(list);
                subjects.iter().for_each(|subject| self.take_verdict(subject, list));
            }
            Err(error) => tracing::warn!("cannot list the kernel's devices: {error}"),
        }
        self.scanner.answered = subjects;
        self.scanner.list = list.map_err(|error| error.to_string());
    }

    fn take_verdict(&mut self, subject: &Subject, list: &[KernelDevice]) {
        let Some(device) = self.all.get_mut(&subject.device) else { return };
        let port = &device.ports()[usize::from(subject.port - 1)];
        if let Some(active) = subject.is_active_in(list)
            && port.link_epoch() == Some(subject.epoch)
            && !port.agrees_with(active)
        {
            device.set_verdict(subject.port, active);
            self.after_change(subject.device);
        }
    }
}
