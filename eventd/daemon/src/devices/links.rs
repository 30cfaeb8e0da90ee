//! Keeps the devices in step with the network interfaces, and reports their events.

use std::collections::BTreeSet;
use std::io;
use std::time::{Duration, Instant};

use uhca_control::admin::{Cause, EventReport};
use uhca_control::device::DeviceId;
use uhca_control::event::EventKind;
use uhca_link::netdev::Change;
use uhca_link::source::{Asker, Dump, Source};
use uhca_link::watchdog::{Round, Watchdog};

use super::Devices;
use crate::device::Device;
use crate::journal::Journal;

impl Devices {
    /// Sets how often links are polled while a context is open, if at all.
    pub fn set_poll_interval(&mut self, interval: Option<Duration>) {
        self.poll_interval = interval;
        self.aim_watchdog();
    }

    pub(super) fn aim_watchdog(&mut self) {
        let in_use = self.all.values().filter(|device| device.audience.len() > 0);
        let ifindexes = in_use.flat_map(Device::ports).map(|port| port.state().ifindex);
        let links = self.source.netdevs().with_all_below(ifindexes);
        self.watchdog.watch(Round { links, interval: self.poll_interval });
    }

    /// Takes in all that the kernel has announced.
    pub fn follow_links(&mut self) -> io::Result<()> {
        self.follow(|source, mut report| source.drain(&mut report))
    }

    /// Whether announcements have been lost, which only a dump makes up for.
    pub fn is_stale(&self) -> bool {
        self.source.is_stale()
    }

    pub fn begin_dump(&mut self) -> bool {
        self.source.begin_dump()
    }

    pub fn end_dump(&mut self, dump: io::Result<Dump>) -> io::Result<()> {
        self.follow(|source, mut report| source.end_dump(dump, &mut report))
    }

    fn follow(
        &mut self,
        read: impl FnOnce(&mut Source, &mut dyn FnMut(Change)) -> io::Result<()>,
    ) -> io::Result<()> {
        let (mut touched, mut any) = (BTreeSet::new(), false);
        let result = read(&mut self.source, &mut |change| {
            any = true;
            if let Change::Gone(ifindex) = change {
                self.journal.note_removal(ifindex);
            }
            for (id, device) in &mut self.all {
                if device.observe(change, Instant::now()) {
                    touched.insert(*id);
                    record(device, &mut self.journal, &mut self.watchdog);
                }
            }
        });
        // Files are slow, so they wait until every event is out.
        touched.into_iter().for_each(|id| self.after_change(id));
        if any {
            self.aim_watchdog();
        }
        result
    }

    /// The reports of events whose cause is now certain.
    pub fn take_reports(&mut self) -> Vec<EventReport> {
        if self.journal.is_empty() || self.is_stale() {
            return Vec::new();
        }
        let passed = self.watchdog.passed();
        // What the kernel announced before the barrier has to be in. An error comes up again.
        let _ = self.follow_links();
        std::iter::from_fn(|| self.journal.next(passed)).collect()
    }

    /// The links of these devices whose carrier may have changed unannounced.
    pub fn links_of(&self, devices: &[DeviceId]) -> Vec<u32> {
        let ports = devices.iter().filter_map(|id| self.all.get(id)).flat_map(Device::ports);
        self.source.netdevs().with_all_below(ports.map(|port| port.state().ifindex))
    }

    pub fn asker(&self) -> Asker {
        self.source.asker()
    }
}

/// Enters what a device has told its audience into the journal.
pub(super) fn record(device: &mut Device, journal: &mut Journal, watchdog: &mut Watchdog) {
    let mut barrier = None;
    for (report, ifindex) in device.told.drain(..) {
        let may_be_a_removal = matches!(
            (report.kind, report.cause),
            (EventKind::PortErr, Cause::Admin) | (EventKind::GidChange, Cause::Address)
        );
        let barrier = if may_be_a_removal {
            *barrier.get_or_insert_with(|| watchdog.set_barrier())
        } else {
            0
        };
        journal.record(report, ifindex, barrier);
    }
}
