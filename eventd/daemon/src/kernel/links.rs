//! The sockets and the thread by which the daemon learns of links and of the kernel's devices.

use std::io;
use std::time::Duration;

use anyhow::Context;
use uhca_control::admin::{Cause, EventReport};
use uhca_control::event::EventKind;
use uhca_link::source::Source;
use uhca_link::uevent::Uevents;
use uhca_link::watchdog::{PollSet, Watchdog};

use super::reports::PendingReports;
use crate::os::watch::{Wake, Watched, Watcher};

pub struct LinkMonitor {
    pub source: Watched<Source>,
    pub reports: PendingReports,
    watchdog: Watched<Watchdog>,
    /// The socket is open only while a device is adopted.
    uevents: Option<Watched<Uevents>>,
}

impl LinkMonitor {
    pub fn start(watcher: &Watcher) -> anyhow::Result<Self> {
        let source = Source::open().context("cannot list the network interfaces by rtnetlink")?;
        let watchdog = Watchdog::start(source.querier()).context("cannot start to poll links")?;
        Ok(Self {
            source: watcher.watch(source, Wake::Netlink)?,
            reports: PendingReports::default(),
            watchdog: watcher.watch(watchdog, Wake::BarrierPassed)?,
            uevents: None,
        })
    }

    /// Sets which links are polled, and how often.
    pub fn poll(&mut self, links: Vec<u32>, interval: Option<Duration>) {
        self.watchdog.watch(PollSet { links, interval });
    }

    pub fn listen_to_uevents(&mut self, listens: bool, watcher: &Watcher) {
        if !listens {
            self.uevents = None;
        } else if self.uevents.is_none() {
            let warn = |error: &io::Error| tracing::warn!("cannot listen to uevents: {error}");
            let socket = Uevents::open().and_then(|socket| watcher.watch(socket, Wake::Uevent));
            self.uevents = socket.inspect_err(warn).ok();
        }
    }

    /// Says whether one of the kernel's devices may have come, gone or been renamed.
    pub fn drain_uevents(&self) -> bool {
        self.uevents.as_ref().is_some_and(|socket| socket.drain())
    }

    /// Queues a report. One that a removal could explain waits until the kernel has finished.
    pub fn add_report(&mut self, report: EventReport, ifindex: u32) {
        let may_be_a_removal = matches!(
            (report.kind, report.cause),
            (EventKind::PortErr, Cause::Admin) | (EventKind::GidChange, Cause::Address)
        );
        let barrier = if may_be_a_removal { self.watchdog.set_barrier() } else { 0 };
        self.reports.push(report, ifindex, barrier);
    }

    /// Returns the last barrier that has been passed, if reports wait and no news has been lost.
    pub fn passed_barrier(&self) -> Option<u64> {
        (!self.reports.is_empty() && !self.source.is_stale()).then(|| self.watchdog.passed())
    }
}
