//! One requester's share of the [congestion window](crate::congestion) to its peer.

use std::time::Duration;

use uhca_wire::Qpn;

use crate::congestion::{Window, WindowId, Windows};
use crate::timers::Timers;

/// Where a requester stands in the window's line.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Place {
    Outside,
    Waiting,
    /// It has come to the front, and goes before those that still wait.
    Called,
    /// It may send one packet although the window is full.
    Overdraft,
}

/// The next burst, as the requester would send it with all the room in the world.
pub(super) struct Wish {
    pub packets: u64,
    /// What each packet is charged.
    pub cost: usize,
    /// A read that is asked for again must keep its length.
    pub is_divisible: bool,
}

#[derive(Debug)]
pub(super) struct Share {
    id: WindowId,
    charged: usize,
    place: Place,
    /// The window's number for the last burst.
    last_burst: u64,
    /// The count of acknowledged packets that ends the round trip being timed, and its start.
    timed: Option<(u64, Duration)>,
    /// The window's count of answers when the requester last looked.
    answers_seen: u64,
}

impl Share {
    pub fn new(id: WindowId) -> Self {
        Self { id, charged: 0, place: Place::Outside, last_burst: 0, timed: None, answers_seen: 0 }
    }

    pub fn leave(mut self, windows: &mut Windows) {
        self.release_all(windows);
        windows.leave(self.id);
    }

    pub fn window<'a>(&self, windows: &'a mut Windows) -> &'a mut Window {
        &mut windows[self.id]
    }

    pub fn is_charged(&self) -> bool {
        self.charged > 0
    }

    pub fn is_waiting(&self) -> bool {
        self.place == Place::Waiting
    }

    pub fn call(&mut self) {
        if self.is_waiting() {
            self.place = Place::Called;
        }
    }

    pub fn allow_overdraft(&mut self) {
        self.place = Place::Overdraft;
    }

    /// How many packets may go now. With none, an ACK or the window's line calls the requester back.
    pub fn claim(&mut self, qp: Qpn, wish: &Wish, windows: &mut Windows) -> Option<u64> {
        let window = &mut windows[self.id];
        let fitting = |bytes: usize| match wish.is_divisible {
            true => wish.packets.min((bytes / wish.cost).max(1) as u64),
            false => wish.packets,
        };
        match self.place {
            Place::Waiting => return None,
            Place::Overdraft => return Some(fitting(0)),
            Place::Outside | Place::Called => {}
        }
        // Two bursts fit, so that one travels while the other is received.
        let packets = fitting(window.most_for_one() / 2);
        let bytes = packets as usize * wish.cost;
        if self.charged > 0 && self.charged + bytes > window.most_for_one() {
            self.place = Place::Outside;
            return None;
        }
        let is_first = self.place == Place::Called || !window.has_waiters();
        if !is_first || window.room() < bytes.min(window.least_grant()) {
            self.place = Place::Waiting;
            self.answers_seen = window.answers;
            window.wait(qp);
            return None;
        }
        Some(packets.min(fitting(window.room())))
    }

    pub fn on_sent(&mut self, bytes: usize, windows: &mut Windows) {
        self.place = Place::Outside;
        self.charged += bytes;
        self.last_burst = windows[self.id].on_sent(bytes);
    }

    /// Times the round trip of the packets before `end`, unless one is being timed.
    pub fn time_packet(&mut self, end: u64, timers: &Timers) {
        self.timed.get_or_insert_with(|| (end, timers.now()));
    }

    /// `count` more packets were acknowledged, up to `acked`, out of `flying`.
    pub fn on_ack(
        &mut self,
        acked: u64,
        count: u64,
        flying: u64,
        windows: &mut Windows,
        timers: &Timers,
    ) {
        let window = &mut windows[self.id];
        if let Some((_, start)) = self.timed.take_if(|(end, _)| *end <= acked) {
            window.on_round_trip(timers.now().saturating_sub(start));
        }
        let is_all = count >= flying;
        let bytes =
            if is_all { self.charged } else { self.charged * count as usize / flying as usize };
        window.on_ack(bytes, is_all.then_some(self.last_burst));
        self.charged -= bytes;
        windows.release(self.id, bytes);
    }

    /// What was in flight is gone, and an ACK no longer tells a round trip (Karn's rule).
    pub fn release_all(&mut self, windows: &mut Windows) {
        self.timed = None;
        windows.release(self.id, std::mem::take(&mut self.charged));
    }

    /// Gives up the charge for packets that have had no answer although later ones have. They lie
    /// in no buffer that the others need.
    pub fn release_if_passed(&mut self, windows: &mut Windows) {
        if self.is_charged() && windows[self.id].has_passed(self.last_burst) {
            self.release_all(windows);
        }
    }

    pub fn on_loss(&self, now: Duration, windows: &mut Windows) {
        windows[self.id].on_loss(self.last_burst, now);
    }

    pub fn on_probe(&self, windows: &mut Windows) {
        windows[self.id].on_probe(self.last_burst);
    }

    /// Whether the peer has answered any queue pair since the last call, or since this one began
    /// to wait.
    pub fn has_heard_peer(&mut self, windows: &Windows) -> bool {
        let answers = windows[self.id].answers;
        std::mem::replace(&mut self.answers_seen, answers) != answers
    }
}
