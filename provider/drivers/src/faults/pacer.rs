//! The limit on a port's rate.
//!
//! Each sender books its next burst on the port's clock, so senders take turns in the order of their
//! asking, whether they poll or sleep. Until its turn a burst stays in its send queue, where the
//! wait costs RC no retry.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use uhca_pages::device::DevicePort;
use uhca_pages::port_clocks::PortClocks;
use uhca_pages::shared::Page;
use uhca_wire::Mtu;

/// A burst takes the port for about this long at most, unless it is a single packet.
const QUANTUM: Duration = Duration::from_millis(1);
/// A sender that is woken late may make up for this much time.
const SLACK: Duration = Duration::from_millis(4);
/// A clock that is further ahead is taken for that of another time namespace.
const LONGEST_QUEUE: Duration = Duration::from_secs(60);

pub struct Pacer {
    rate_kbit: u64,
    /// The page and the word of the port's clock. Without them the sender has `own_clock`.
    shared_clock: Option<(Arc<Page>, usize)>,
    own_clock: AtomicU64,
    /// The bytes that are booked and not yet sent.
    booked: usize,
    /// When those may go.
    turn: Duration,
    is_waiting: bool,
}

impl Pacer {
    /// Gives `None` for a port without a limit.
    pub fn new(rate_kbit: u32, port: DevicePort, clocks: Option<&Arc<Page>>) -> Option<Self> {
        (rate_kbit != 0).then(|| Self {
            rate_kbit: rate_kbit.into(),
            shared_clock: clocks.and_then(|it| Some((it.clone(), PortClocks(it).enter(port)?))),
            own_clock: AtomicU64::new(0),
            booked: 0,
            turn: Duration::ZERO,
            is_waiting: false,
        })
    }

    /// The most payload in one burst.
    pub fn burst(&self, mtu: Mtu) -> usize {
        let bytes = (self.rate_kbit * QUANTUM.as_millis() as u64 / 8) as usize;
        (bytes / mtu.bytes()).max(1) * mtu.bytes()
    }

    /// Says whether so many bytes may go now, or else when to ask again.
    pub fn admit(&mut self, bytes: usize, now: Duration) -> Result<(), Duration> {
        if now >= self.turn && bytes > self.booked {
            self.turn = self.book(bytes - self.booked, now);
            self.booked = bytes;
        }
        self.is_waiting = now < self.turn;
        if self.is_waiting { Err(self.turn) } else { Ok(()) }
    }

    /// Notes that bytes which were admitted have gone.
    pub fn on_sent(&mut self, bytes: usize) {
        self.booked = self.booked.saturating_sub(bytes);
    }

    /// When a refused sender is to try again. A time that has come is given once.
    pub fn take_deadline(&mut self, now: Duration) -> Option<Duration> {
        let deadline = self.is_waiting.then_some(self.turn);
        self.is_waiting &= now < self.turn;
        deadline
    }

    /// Returns when the port will have sent these bytes, after all that were booked before.
    fn book(&self, bytes: usize, now: Duration) -> Duration {
        let time = Duration::from_nanos((bytes as u64 * 8_000_000).div_ceil(self.rate_kbit));
        let end = |taken_until| {
            let taken_until = Duration::from_nanos(taken_until);
            let start = if taken_until > now + LONGEST_QUEUE { now } else { taken_until };
            start.max(now.saturating_sub(SLACK)) + time
        };
        let clock = self.shared_clock.as_ref().map_or(&self.own_clock, |(page, at)| &page[*at]);
        let (Ok(before) | Err(before)) =
            clock.fetch_update(Relaxed, Relaxed, |it| Some(end(it).as_nanos() as u64));
        end(before)
    }
}

#[cfg(test)]
mod tests {
    use uhca_pages::device::DeviceId;
    use uhca_pages::shared::Rights;

    use super::*;

    #[test]
    fn senders_share_a_port_evenly_however_often_they_ask() {
        let page = Page::create("test", PortClocks::WORDS, Rights::ReadWrite).unwrap().0;
        let page = Arc::new(page);
        let pacer = |number| {
            Pacer::new(8000, DevicePort { device: DeviceId(1), number }, Some(&page)).unwrap()
        };
        // Each has its period in microseconds, and counts the bursts that it has sent.
        let mut senders = [(pacer(1), 1, 0), (pacer(1), 700, 0), (pacer(2), 700, 0)];
        for micros in 1_000_000..2_000_000 {
            for (pacer, period, sent) in &mut senders {
                let now = Duration::from_micros(micros);
                while micros % *period == 0 && pacer.admit(1000, now).is_ok() {
                    pacer.on_sent(1000);
                    *sent += 1;
                }
            }
        }
        let [eager, sleepy, alone] = senders.map(|(.., sent)| sent);
        assert!((995..=1005).contains(&(eager + sleepy)) && sleepy >= 495, "{eager} {sleepy}");
        assert!((995..=1005).contains(&alone), "{alone}");
    }
}
