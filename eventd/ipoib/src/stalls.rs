//! Peers that take no packets, such as stopped processes.
//!
//! The fabric is lossless and a send queue is in order, so a packet to such a peer holds up those
//! to all others. This decides when to give the queue up, and whom to send nothing for a while.

use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use crate::translate::Sender;

/// How long one send may stay at the head of the queue.
const PATIENCE: Duration = Duration::from_millis(200);
/// How long its peer is then left out, unless it is heard from.
const PAUSE: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Stalls {
    /// The number of the oldest send, and when it is overdue.
    head: Option<(u64, Instant)>,
    left_out: FxHashMap<Sender, Instant>,
}

impl Stalls {
    /// Takes the number and the peer of the oldest send, and says whether to give the queue up.
    pub fn is_stuck(&mut self, oldest: Option<(u64, Sender)>, now: Instant) -> bool {
        self.left_out.retain(|_, end| now < *end);
        let known = self.head.take();
        let Some((number, peer)) = oldest else { return false };
        let due = known.filter(|it| it.0 == number).map_or(now + PATIENCE, |it| it.1);
        if now < due {
            self.head = Some((number, due));
            return false;
        }
        self.left_out.insert(peer, now + PAUSE);
        true
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.head.map(|(_, due)| due)
    }

    pub fn is_left_out(&self, peer: Sender, now: Instant) -> bool {
        self.left_out.get(&peer).is_some_and(|end| now < *end)
    }

    pub fn heard(&mut self, peer: Sender) {
        if !self.left_out.is_empty() {
            self.left_out.remove(&peer);
        }
    }
}

#[cfg(test)]
mod tests {
    use uhca_wire::Qpn;

    use super::*;

    #[test]
    fn only_a_send_that_stays_at_the_head_has_its_peer_left_out() {
        let [peer, other] = [1, 2].map(|lid| Sender { lid, qpn: Qpn::new(2) });
        let (mut stalls, mut now) = (Stalls::default(), Instant::now());
        for number in 0..3 {
            assert!(!stalls.is_stuck(Some((number, peer)), now));
            now = stalls.deadline().unwrap();
        }
        assert!(stalls.is_stuck(Some((2, peer)), now));
        assert!(stalls.is_left_out(peer, now) && !stalls.is_left_out(other, now));
        assert!(!stalls.is_left_out(peer, now + PAUSE));
        stalls.heard(peer);
        assert!(!stalls.is_left_out(peer, now) && stalls.deadline().is_none());
    }
}
