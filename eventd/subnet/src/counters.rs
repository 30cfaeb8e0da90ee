//! The counters of a port, and the faults that are injected into them.

use std::time::Instant;

pub use uhca_control::port_counters::Counter;
use uhca_control::port_counters::CounterFault;

/// The counters of traffic come first in [`Counter`].
const TRAFFIC: usize = Counter::MulticastRcvPackets as usize + 1;
const MILLIS_PER_HOUR: u128 = 60 * 60 * 1000;

/// What a fault adds to a counter.
#[derive(Debug, Clone, Copy)]
struct Injected {
    counter: Counter,
    offset: i128,
    per_hour: u64,
    since: Instant,
}

#[derive(Debug, Clone, Default)]
pub struct Counters {
    /// Data is kept in bytes, and reported in units of four.
    traffic: [u64; TRAFFIC],
    /// Most ports never count an error, so these take no room until one does.
    errors: Vec<(Counter, u64)>,
    injected: Vec<Injected>,
}

impl Counters {
    #[inline]
    pub fn add(&mut self, counter: Counter, amount: u64) {
        let count = self.count_mut(counter);
        *count = count.saturating_add(amount);
    }

    #[inline]
    fn count_mut(&mut self, counter: Counter) -> &mut u64 {
        if let Some(count) = self.traffic.get_mut(counter as usize) {
            return count;
        }
        let index = self.errors.iter().position(|it| it.0 == counter).unwrap_or_else(|| {
            self.errors.push((counter, 0));
            self.errors.len() - 1
        });
        &mut self.errors[index].1
    }

    /// A counter that rises goes on from zero.
    pub(crate) fn clear(&mut self, counter: Counter, now: Instant) {
        if let Some(count) = self.traffic.get_mut(counter as usize) {
            *count = 0;
        }
        self.errors.retain(|it| it.0 != counter);
        for injected in self.injected.iter_mut().filter(|it| it.counter == counter) {
            injected.offset = 0;
            injected.since = now;
        }
    }

    /// Returns what has really been counted, in the unit that the agent reports.
    pub fn counted(&self, counter: Counter) -> u64 {
        let unit = if matches!(counter, Counter::XmitData | Counter::RcvData) { 4 } else { 1 };
        match self.traffic.get(counter as usize) {
            Some(count) => count / unit,
            None => self.errors.iter().find(|it| it.0 == counter).map_or(0, |it| it.1),
        }
    }

    /// Returns a counter as the agent reports it.
    pub fn get(&self, counter: Counter, now: Instant) -> u64 {
        self.shown(counter, self.counted(counter), now)
    }

    /// As [`Self::get`], where something else has `counted` what really happened.
    pub fn shown(&self, counter: Counter, counted: u64, now: Instant) -> u64 {
        let injected = self.injected.iter().find(|it| it.counter == counter).map_or(0, |it| {
            let millis = now.saturating_duration_since(it.since).as_millis();
            it.offset + (millis * u128::from(it.per_hour) / MILLIS_PER_HOUR) as i128
        });
        (i128::from(counted) + injected).clamp(0, counter.limit().into()) as u64
    }

    /// Replaces a counter's fault. With `None` it again shows only what has been `counted`.
    pub fn inject(
        &mut self,
        counter: Counter,
        fault: Option<CounterFault>,
        counted: u64,
        now: Instant,
    ) {
        let present = self.shown(counter, counted, now);
        self.injected.retain(|it| it.counter != counter);
        if let Some(CounterFault { start, per_hour }) = fault {
            let offset = i128::from(start.unwrap_or(present)) - i128::from(counted);
            self.injected.push(Injected { counter, offset, per_hour, since: now });
        }
    }

    /// Whether a counter changes with time alone.
    pub fn rise(&self) -> bool {
        self.injected.iter().any(|it| it.per_hour != 0)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_fault_adds_to_what_happens_saturates_and_rises_again_once_cleared() {
        let start = Instant::now();
        let after = |seconds| start + Duration::from_secs(seconds);
        let counter = Counter::LinkDowned;
        let mut counters = Counters::default();
        counters.add(counter, 7);
        counters.inject(counter, Some(CounterFault { start: Some(2), per_hour: 7200 }), 7, start);
        counters.add(counter, 1);
        assert_eq!([0, 10, 500].map(|it| counters.get(counter, after(it))), [3, 23, 255]);
        counters.clear(counter, after(500));
        counters.add(counter, 1);
        assert_eq!(counters.get(counter, after(505)), 11);
        counters.inject(counter, None, 1, after(505));
        assert_eq!(counters.get(counter, after(600)), 1);
    }
}
