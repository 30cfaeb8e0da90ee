//! Keeps the devices in step with the network interfaces, and reports their events.

use std::collections::BTreeSet;
use std::io;
use std::time::{Duration, Instant};

use uhca_control::admin::{Cause, EventReport};
use uhca_control::device::DeviceId;
use uhca_control::event::EventKind;
use uhca_link::netdev::Change;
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
        let result = self.drain_links();
        self.consult_drivers(|_, port| port.awaits_verdict());
        result
    }

    pub(super) fn drain_links(&mut self) -> io::Result<()> {
        let (mut touched, mut any) = (BTreeSet::new(), false);
        let result = self.source.drain(&mut |change| {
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
        if self.journal.is_empty() {
            return Vec::new();
        }
        let passed = self.watchdog.passed();
        // What the kernel announced before the barrier has to be in. An error comes up again.
        let _ = self.follow_links();
        std::iter::from_fn(|| self.journal.next(passed)).collect()
    }

    /// Asks the kernel about a device's links, so that [`Self::follow_links`] also finds a change
    /// of carrier that has not been announced yet.
    pub fn ask_about(&self, id: DeviceId) -> io::Result<()> {
        let ports = self.all.get(&id).into_iter().flat_map(Device::ports);
        let mut links = ports.map(|port| port.state().ifindex).filter(|&ifindex| ifindex != 0);
        links.try_for_each(|ifindex| self.source.asker().ask(ifindex))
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
