//! Events on their way to `uhca monitor` and the log.
//!
//! The kernel takes a netdev down before it deletes or moves it, and consumers are told at once.
//! Only the report waits, until the kernel has finished, so that it can name the true cause.

use std::collections::VecDeque;

use uhca_control::admin::{Cause, EventReport};

struct Entry {
    report: EventReport,
    ifindex: u32,
    /// The report waits for this barrier of the watchdog.
    barrier: u64,
}

#[derive(Default)]
pub struct PendingReports(VecDeque<Entry>);

impl PendingReports {
    pub fn push(&mut self, report: EventReport, ifindex: u32, barrier: u64) {
        self.0.push_back(Entry { report, ifindex, barrier });
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The netdev has gone, which explains all from its last going down on.
    pub fn note_removal(&mut self, ifindex: u32) {
        let entries = self.0.iter_mut().rev().filter(|entry| entry.ifindex == ifindex);
        for entry in entries.take_while(|entry| entry.barrier > 0) {
            entry.report.cause = Cause::Removed;
        }
    }

    /// Returns the next report, in order, unless it waits for a barrier beyond `passed`.
    pub fn pop(&mut self, passed: u64) -> Option<EventReport> {
        self.0.front().filter(|entry| entry.barrier <= passed)?;
        self.0.pop_front().map(|entry| entry.report)
    }
}
