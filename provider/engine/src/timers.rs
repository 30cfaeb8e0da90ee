//! One deadline for each queue pair.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use uhca_wire::Qpn;

/// The time since some fixed moment. It is asked only when needed: most messages pass without.
pub type Clock = Arc<dyn Fn() -> Duration + Send + Sync>;

pub(crate) struct Timers {
    clock: Clock,
    due: BTreeSet<(Duration, Qpn)>,
    earliest: Option<Duration>,
}

impl Timers {
    pub fn new(clock: Clock) -> Self {
        Self { clock, due: BTreeSet::new(), earliest: None }
    }

    pub fn now(&self) -> Duration {
        (self.clock)()
    }

    /// Moves the deadline of `qpn`, which the queue pair remembers in `current`.
    pub fn set(&mut self, qpn: Qpn, current: &mut Option<Duration>, new: Option<Duration>) {
        if let Some(old) = std::mem::replace(current, new) {
            self.due.remove(&(old, qpn));
        }
        if let Some(time) = new {
            self.due.insert((time, qpn));
        }
        self.earliest = self.due.first().map(|(time, _)| *time);
    }

    #[inline]
    pub fn earliest(&self) -> Option<Duration> {
        self.earliest
    }

    /// A queue pair whose deadline has passed. It stays until its deadline is moved.
    pub fn expired(&self, now: Duration) -> Option<Qpn> {
        self.due.first().filter(|(time, _)| *time <= now).map(|(_, qpn)| *qpn)
    }
}
