//! How much an RC requester has under way.
//!
//! Where the medium loses packets to a receiver that falls behind, every loss costs all that was
//! sent after it. So the window there grows slowly and shrinks by a fraction, like TCP's.

use std::time::Duration;

use uhca_hal::Profile;
use uhca_wire::Mtu;

use crate::timers::Timers;

/// In bytes. It bounds the work of one call, and lies far inside half the circle of PSNs.
const LOSSLESS_WINDOW: usize = 4 << 20;
/// In packets.
const INITIAL: u64 = 32;
const LEAST: u64 = 4;
const MOST: u64 = 512;
/// Packets added to the window for each window acknowledged, once there has been a loss.
const GROWTH: u64 = 2;
const LEAST_PROBE_DELAY: Duration = Duration::from_millis(1);
const LONGEST_GUESS: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) struct Pace {
    window: u64,
    /// Up to here the window doubles each round trip.
    threshold: u64,
    credit: u64,
    /// Whether just one packet goes out, to learn what became of the others.
    probing: bool,
    /// The count of acknowledged packets that ends the round trip being timed, and its start.
    timed: Option<(u64, Duration)>,
    round_trip: Option<Duration>,
}

impl Default for Pace {
    fn default() -> Self {
        Self {
            window: INITIAL,
            threshold: MOST,
            credit: 0,
            probing: false,
            timed: None,
            round_trip: None,
        }
    }
}

impl Pace {
    /// In packets.
    #[inline]
    pub fn window(&self, profile: Profile, mtu: Mtu) -> u64 {
        match (self.probing, profile.lossy) {
            (true, _) => 1,
            (_, true) => self.window,
            (_, false) => mtu.packets(LOSSLESS_WINDOW).into(),
        }
    }

    /// Times the round trip of the packets before `end`, unless one is being timed.
    pub fn time_packet(&mut self, end: u64, timers: &Timers) {
        self.timed.get_or_insert_with(|| (end, timers.now()));
    }

    /// `count` more packets were acknowledged, up to `acked`, out of `flying`.
    #[inline]
    pub fn note_acknowledged(&mut self, acked: u64, count: u64, flying: u64, timers: &Timers) {
        self.probing = false;
        if let Some((_, start)) = self.timed.take_if(|(end, _)| *end <= acked) {
            let sample = timers.now().saturating_sub(start);
            self.round_trip = Some(self.round_trip.map_or(sample, |mean| {
                if sample < mean { (mean + sample) / 2 } else { (mean * 7 + sample) / 8 }
            }));
        }
        // A window that is not being used proves nothing about a larger one.
        if flying * 2 < self.window {
            return;
        }
        if self.window < self.threshold {
            self.window = (self.window + count).min(self.threshold);
        } else {
            self.credit += count * GROWTH;
            let growth = self.credit / self.window;
            self.credit %= self.window;
            self.window = (self.window + growth).min(MOST);
        }
    }

    pub fn note_loss(&mut self) {
        self.window = (self.window * 7 / 10).max(LEAST);
        self.threshold = self.window;
    }

    /// The silence may also mean that the round trip has grown beyond the probe's delay. No sample
    /// could show that, so the estimate is raised until one does.
    pub fn note_silence(&mut self) {
        self.note_loss();
        self.round_trip = Some((self.probe_delay() / 2).min(LONGEST_GUESS));
    }

    /// Packets are sent again, so an acknowledgement no longer tells a round trip (Karn's rule).
    pub fn note_resending(&mut self, probing: bool) {
        (self.timed, self.probing) = (None, probing);
    }

    /// The silence after which a loss is likelier than a delay.
    pub fn probe_delay(&self) -> Duration {
        self.round_trip.map_or(8 * LEAST_PROBE_DELAY, |mean| (4 * mean).max(LEAST_PROBE_DELAY))
    }
}
