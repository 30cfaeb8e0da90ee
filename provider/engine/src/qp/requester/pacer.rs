//! The rate limit of a send queue.

use std::time::Duration;

use uhca_wire::{Mtu, Qpn};

use crate::qp::RateLimit;
use crate::timers::{Timer, Timers};

/// Without a `max_burst`, a sender that is woken late may make up for this much time.
const DEFAULT_BURST_TIME: Duration = Duration::from_millis(2);

pub(super) struct Pacer {
    limit: RateLimit,
    /// When all that has been sent would have left at the limit's rate.
    busy_until: Duration,
    deadline: Option<Duration>,
}

impl Pacer {
    pub fn new(limit: RateLimit) -> Option<Self> {
        (limit.kbit != 0).then_some(Self { limit, busy_until: Duration::ZERO, deadline: None })
    }

    fn time_for(&self, bytes: usize) -> Duration {
        Duration::from_nanos((bytes as u64 * 8_000_000).div_ceil(self.limit.kbit.into()))
    }

    fn max_burst(&self) -> usize {
        match self.limit.max_burst {
            0 => self.limit.kbit as usize * DEFAULT_BURST_TIME.as_millis() as usize / 8,
            bytes => bytes as usize,
        }
    }

    /// Gives the most payload that may leave now, which is whole packets. If that is none, it sets
    /// the timer.
    pub fn admit(&mut self, qpn: Qpn, mtu: Mtu, timers: &mut Timers) -> Option<usize> {
        let now = timers.now();
        // One packet may always follow a pause, and the rest of a burst is saved up during it.
        let credit = self.time_for(self.max_burst().saturating_sub(mtu.bytes()));
        self.busy_until = self.busy_until.max(now.saturating_sub(credit));
        let Some(saved) = now.checked_sub(self.busy_until) else {
            // Waking for half a burst spares most wake-ups, and leaves the other half for a late one.
            let due = self.busy_until + (credit / 2).min(DEFAULT_BURST_TIME);
            if self.deadline.is_none() {
                timers.set(qpn, Timer::Pacing, &mut self.deadline, Some(due));
            }
            return None;
        };
        let bytes = (saved.as_nanos() * u128::from(self.limit.kbit) / 8_000_000) as usize;
        Some((1 + bytes / mtu.bytes()) * mtu.bytes())
    }

    /// Notes that so many bytes have gone onto the link.
    pub fn on_sent(&mut self, bytes: usize) {
        self.busy_until += self.time_for(bytes);
    }

    pub fn stop_timer(&mut self, qpn: Qpn, timers: &mut Timers) {
        timers.set(qpn, Timer::Pacing, &mut self.deadline, None);
    }
}
