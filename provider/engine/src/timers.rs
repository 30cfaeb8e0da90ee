//! The deadlines of queue pairs, and of the CQs that hold back a notification.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use uhca_hal::earlier;
use uhca_wire::Qpn;

use crate::Cq;

/// The time since some fixed moment. It is asked only when needed: most messages pass without.
pub type Clock = Arc<dyn Fn() -> Duration + Send + Sync>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Timer {
    /// The ACK timeout, the wait after an RNR NAK, and what the congestion window needs.
    Retry,
    /// The rate limit lets the next burst go.
    Pacing,
    /// Reads or writes have waited long enough for more.
    Batch,
}

pub(crate) struct Timers {
    clock: Clock,
    due: BTreeSet<(Duration, Qpn, Timer)>,
    /// Each CQ is here once at most.
    moderated: Vec<(Duration, Arc<Cq>)>,
    earliest: Option<Duration>,
}

impl Timers {
    pub fn new(clock: Clock) -> Self {
        Self { clock, due: BTreeSet::new(), moderated: Vec::new(), earliest: None }
    }

    pub fn now(&self) -> Duration {
        (self.clock)()
    }

    /// Moves a deadline of `qpn`, which the queue pair remembers in `current`.
    pub fn set(
        &mut self,
        qpn: Qpn,
        timer: Timer,
        current: &mut Option<Duration>,
        new: Option<Duration>,
    ) {
        if let Some(old) = std::mem::replace(current, new) {
            self.due.remove(&(old, qpn, timer));
        }
        if let Some(time) = new {
            self.due.insert((time, qpn, timer));
        }
        self.find_earliest();
    }

    /// Starts the period of a CQ that has begun to hold back its notification.
    pub fn moderate(&mut self, cq: &Arc<Cq>) {
        if let Some(end) = cq.start_period(self.now()) {
            self.moderated.retain(|(_, other)| !Arc::ptr_eq(other, cq));
            self.moderated.push((end, Arc::clone(cq)));
            self.find_earliest();
        }
    }

    /// Has the CQs whose period is over notify.
    pub fn end_moderation(&mut self, now: Duration) {
        self.moderated
            .extract_if(.., |(end, _)| *end <= now)
            .for_each(|(_, cq)| cq.end_period(now));
        self.find_earliest();
    }

    fn find_earliest(&mut self) {
        let of_cqs = self.moderated.iter().map(|(end, _)| *end).min();
        self.earliest = earlier(self.due.first().map(|(time, ..)| *time), of_cqs);
    }

    #[inline]
    pub fn earliest(&self) -> Option<Duration> {
        self.earliest
    }

    /// A queue pair whose deadline has passed. It stays until its deadline is moved.
    pub fn expired(&self, now: Duration) -> Option<(Qpn, Timer)> {
        self.due.first().filter(|(time, ..)| *time <= now).map(|&(_, qpn, timer)| (qpn, timer))
    }
}
