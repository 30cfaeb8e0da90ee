//! Which values of IPv4's identification field a sender can have used.
//!
//! The ICRC covers that field, and a UDP socket does not tell it. Every value that is accepted lets
//! one damaged packet in 2^32 pass, so each flow is held to what it has been doing:
//!
//! | Sender | Its values | Accepted |
//! |---|---|---|
//! | uhca, one packet at a time | 0 | 0, and the next value |
//! | uhca, in batches | 0, 1, 2… in each batch | Those below the size of a batch |
//! | Soft-RoCE, and others that count | A counter, which other flows move too | What it can have reached since |

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::time::Duration;

/// The most segments that Linux makes of one datagram.
const BATCH: u16 = 64;
/// A counter may seem to jump this far ahead or behind, because packets are lost, overtaken or read
/// late.
const AHEAD: u32 = 128;
const BEHIND: u16 = 16;
/// A counter moves at most once in this time, be it for another flow or, as in Linux, when idle.
const STEP: Duration = Duration::from_micros(2);
/// The table is cleared when it has this many flows, which bounds its memory.
const MOST_FLOWS: usize = 1 << 16;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum IdPattern {
    Zero,
    Batches,
    Counter,
}

#[derive(Debug, Clone, Copy)]
struct Flow {
    pattern: IdPattern,
    last: u16,
    time: Duration,
    /// The last value that was refused, unless a packet has passed since.
    refused: Option<u16>,
}

impl Flow {
    fn starting_with(value: u16, time: Duration) -> Self {
        let pattern = if value == 0 { IdPattern::Zero } else { IdPattern::Counter };
        Self { pattern, last: value, time, refused: None }
    }

    fn expects(&self, value: u16, now: Duration) -> bool {
        let step = value.wrapping_sub(self.last);
        let reach =
            || u128::from(AHEAD) + now.saturating_sub(self.time).as_nanos() / STEP.as_nanos();
        match self.pattern {
            _ if value == 0 || step == 1 => true,
            IdPattern::Zero => false,
            IdPattern::Batches => value < BATCH,
            IdPattern::Counter => step.wrapping_neg() <= BEHIND || u128::from(step) <= reach(),
        }
    }

    fn admit(&mut self, value: u16, now: Duration) -> bool {
        if !self.expects(value, now) {
            // Two packets in a row that agree show a new sender, or a jump. Damage does not agree.
            let agrees =
                self.refused.replace(value).is_some_and(|it| value.wrapping_sub(it) <= BATCH);
            if agrees {
                *self = Self::starting_with(value, now);
            }
            return agrees;
        }
        // A counter reaches zero only by wrapping, so a zero after a small value starts a batch.
        let starts_anew = value == 0 && self.last < BATCH;
        self.pattern = match self.pattern {
            _ if value >= BATCH => IdPattern::Counter,
            IdPattern::Zero if value != 0 => IdPattern::Batches,
            IdPattern::Counter if starts_anew => IdPattern::Batches,
            pattern => pattern,
        };
        *self = Self { last: value, time: now, refused: None, ..*self };
        true
    }
}

/// What each flow has been doing.
#[derive(Debug, Default)]
pub(crate) struct Senders {
    flows: HashMap<(Ipv4Addr, u16), Flow>,
    /// The flow of the last packet is kept outside the table, since the next is mostly of it too.
    latest: Option<((Ipv4Addr, u16), Flow)>,
}

impl Senders {
    /// Whether the flow from `source` can have sent `value`. Its first packet may have any.
    pub fn admit(&mut self, source: (Ipv4Addr, u16), value: u16, now: Duration) -> bool {
        if let Some((other, flow)) = self.latest.take_if(|latest| latest.0 != source) {
            if self.flows.len() == MOST_FLOWS || self.flows.try_reserve(1).is_err() {
                self.flows.clear();
            } else {
                self.flows.insert(other, flow);
            }
        }
        self.latest = self.latest.or_else(|| self.flows.remove_entry(&source));
        match &mut self.latest {
            Some((_, flow)) => flow.admit(value, now),
            None => self.latest.replace((source, Flow::starting_with(value, now))).is_none(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(values: impl IntoIterator<Item = u16>) -> Flow {
        let mut values = values.into_iter();
        let mut flow = Flow::starting_with(values.next().unwrap(), Duration::ZERO);
        values
            .for_each(|value| assert!(flow.admit(value, Duration::ZERO), "{value} after {flow:?}"));
        flow
    }

    fn accepted(flow: Flow, now: Duration) -> usize {
        (0..=u16::MAX).filter(|&value| flow.expects(value, now)).count()
    }

    #[test]
    fn each_sender_is_held_to_its_habit() {
        let later = Duration::from_secs(100);
        assert_eq!(accepted(after([0, 0, 0]), later), 2);
        assert_eq!(accepted(after([0, 1, 2, 0, 0, 7, 9]), later), 64);
        assert_eq!(accepted(after([5, 6, 0, 1]), later), 64);
        assert_eq!(accepted(after([900, 901, 960, 959]), Duration::ZERO), 146);
        assert_eq!(accepted(after([900]), later), 1 << 16);
    }

    #[test]
    fn a_counter_is_followed_from_anywhere_and_through_its_wrap() {
        for start in [0, 1, 63, 40_000] {
            after((0..200_000u32).map(|count| (start + count) as u16));
        }
        after((0..200_000u32).map(|count| (1 + count * 97) as u16));
        after([77; 10]);
    }

    #[test]
    fn a_new_sender_on_an_old_port_loses_one_packet() {
        let mut flow = after([0, 0]);
        let verdicts = [5000, 5001, 5003].map(|value| flow.admit(value, Duration::ZERO));
        assert_eq!(verdicts, [false, true, true]);
    }

    #[test]
    fn a_sound_packet_between_two_damaged_ones_keeps_them_from_agreeing() {
        let mut flow = after([0, 0]);
        let verdicts = [5000, 0, 5001].map(|value| flow.admit(value, Duration::ZERO));
        assert_eq!(verdicts, [false, true, false]);
    }
}
