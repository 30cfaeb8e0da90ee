//! Whether an ACK waits while its program polls. Each costs both sides about as much as a message.
//!
//! It waits one turn for the program's answer, if the last had one. In a stream it waits for further
//! messages, which it then covers too.

use std::ops::RangeInclusive;
use std::time::Duration;

use crate::Backoff;

/// An ACK in a stream goes after so many turns in which nothing has come, or so many messages.
const QUIET_TURNS: u8 = 6;
const MOST_MESSAGES: u32 = 32;
/// A program that takes longer over those turns is too slow to gain from the wait.
const LONGEST_WAIT: Duration = Duration::from_micros(50);
/// So many ACKs go at once after one has waited in vain.
const SKIPS: RangeInclusive<u32> = 0..=1024;

#[derive(Debug, Default, Clone, Copy)]
enum Wait {
    #[default]
    None,
    ForAnswer,
    /// `first` and `latest` are MSNs.
    ForMore {
        first: u32,
        latest: u32,
        turns_left: u8,
        end: Duration,
    },
}

#[derive(Debug, Default)]
pub(super) struct DelayedAck {
    wait: Wait,
    /// The program has posted a send since an ACK last waited for one.
    has_posted_send: bool,
    backoff: Backoff,
}

impl DelayedAck {
    #[inline(always)]
    pub fn is_waiting(&self) -> bool {
        !matches!(self.wait, Wait::None)
    }

    #[inline(always)]
    pub fn on_send_posted(&mut self) {
        self.has_posted_send = true;
    }

    /// Says whether the ACK for `msn` is to wait another turn. If not, [`Self::end`] is due.
    #[inline(always)]
    pub fn waits(&mut self, msn: u32, now: impl Fn() -> Duration) -> bool {
        match &mut self.wait {
            Wait::None if std::mem::take(&mut self.has_posted_send) => self.wait = Wait::ForAnswer,
            Wait::None if self.backoff.is_due() => {
                let end = now() + LONGEST_WAIT;
                self.wait = Wait::ForMore { first: msn, latest: msn, turns_left: QUIET_TURNS, end };
            }
            Wait::None | Wait::ForAnswer => return false,
            Wait::ForMore { .. } if self.has_posted_send => return false,
            Wait::ForMore { end, .. } if now() >= *end => {
                self.wait = Wait::None;
                self.backoff.on_failure(SKIPS);
                return false;
            }
            Wait::ForMore { first, latest, turns_left, .. } => {
                let is_quiet = std::mem::replace(latest, msn) == msn;
                *turns_left = if is_quiet { *turns_left - 1 } else { QUIET_TURNS };
                return *turns_left > 0 && msn.wrapping_sub(*first) < MOST_MESSAGES;
            }
        }
        true
    }

    #[inline(always)]
    pub fn end(&mut self) {
        match std::mem::take(&mut self.wait) {
            Wait::ForMore { first, latest, .. } if first == latest => {
                self.backoff.on_failure(SKIPS)
            }
            Wait::ForMore { .. } => self.backoff.on_success(),
            Wait::None | Wait::ForAnswer => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The turns that an ACK waits if so many messages come in each.
    fn turns(ack: &mut DelayedAck, messages: u32) -> u32 {
        let turns = (0..).find(|turn| !ack.waits(turn * messages, || Duration::ZERO)).unwrap();
        ack.end();
        turns
    }

    #[test]
    fn an_ack_waits_for_an_answer_or_a_stream_and_ever_less_for_neither() {
        let mut ack = DelayedAck::default();
        assert_eq!(turns(&mut ack, 2), MOST_MESSAGES / 2);
        ack.on_send_posted();
        assert_eq!(turns(&mut ack, 2), 1);
        assert_eq!([0; 7].map(|_| turns(&mut ack, 0)), [6, 6, 0, 6, 0, 0, 6]);
    }

    #[test]
    fn an_ack_does_not_wait_for_the_stream_of_a_slow_program() {
        let mut ack = DelayedAck::default();
        assert_eq!([0, 1].map(|turn| ack.waits(turn, || turn * LONGEST_WAIT)), [true, false]);
    }
}
