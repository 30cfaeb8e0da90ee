//! Whether a read or write that a grant covers waits for the next ones, to share their system call.
//!
//! That helps a program that posts many before it polls, and delays one that waits for an answer
//! without polling. So the requester tries it now and then, and goes on only while it pays.

use std::ops::RangeInclusive;
use std::time::Duration;

use uhca_wire::Qpn;

use crate::Backoff;
use crate::qp::Common;
use crate::timers::Timer;

const LONGEST_WAIT: Duration = Duration::from_micros(200);
/// A timer that expires takes the CPU from the program, so it runs longer once so many batches in a
/// row have paid.
const STREAM: u32 = 64;
const LONGEST_WAIT_IN_STREAM: Duration = Duration::from_millis(2);
/// A batch of fewer requests has not repaid the setting of the timer.
const LEAST_BATCH: usize = 4;
/// So many requests go at once after a batch that was too small, and after one that was left waiting.
const SKIPS_IF_SMALL: RangeInclusive<u32> = 0..=1 << 14;
const SKIPS_IF_LATE: RangeInclusive<u32> = 1 << 6..=1 << 18;
/// A QP first does so many at once, so a program with little to send never waits.
const WARM_UP: u32 = 256;

#[derive(Debug, Default)]
pub(super) struct Batching {
    /// The accesses since the last one that had to go as packets.
    granted: u32,
    /// The batches in a row that have paid.
    streak: u32,
    backoff: Backoff,
    deadline: Option<Duration>,
}

impl Batching {
    pub fn is_waiting(&self) -> bool {
        self.deadline.is_some()
    }

    /// Whether a request is to wait. Only a no uses up the occasion.
    #[inline]
    pub fn is_due(&mut self) -> bool {
        self.granted >= WARM_UP && self.backoff.is_due()
    }

    /// Has the only request of the send queue wait.
    pub fn begin_wait(&mut self, qpn: Qpn, common: &mut Common) {
        let wait = if self.streak < STREAM { LONGEST_WAIT } else { LONGEST_WAIT_IN_STREAM };
        let deadline = common.timers.now() + wait;
        common.timers.set(qpn, Timer::Batch, &mut self.deadline, Some(deadline));
        if !common.batching.contains(&qpn) {
            common.batching.push(qpn);
        }
    }

    /// Ends the wait, if there is one, in which so many requests have gathered.
    pub fn end_wait(&mut self, qpn: Qpn, gathered: usize, common: &mut Common) {
        let Some(deadline) = self.deadline else { return };
        common.timers.set(qpn, Timer::Batch, &mut self.deadline, None);
        let streak = std::mem::take(&mut self.streak);
        if common.timers.now() >= deadline {
            self.backoff.on_failure(SKIPS_IF_LATE);
        } else if gathered < LEAST_BATCH {
            self.backoff.on_failure(SKIPS_IF_SMALL);
        } else {
            self.streak = streak.saturating_add(1);
            self.backoff.on_success();
        }
    }

    /// Notes how many requests an access has done.
    pub fn on_access(&mut self, done: usize) {
        self.granted = if done == 0 { 0 } else { self.granted.saturating_add(done as u32) };
    }
}
