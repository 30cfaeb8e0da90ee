//! One requester's share of the [congestion window](crate::congestion) to its peer.

use std::time::Duration;

use uhca_wire::Qpn;

use crate::congestion::{CongestionWindow, WindowId, Windows};
use crate::timers::Timers;

/// Where a requester stands among those that wait for the window.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum WaitState {
    Outside,
    Waiting,
    /// The requester has come to the front, and goes before those that still wait.
    Woken,
    /// The requester may send one packet although the window is full.
    Overdraft,
}

/// The next burst, as the requester would send it if the window had room.
pub(super) struct WantedBurst {
    pub packets: u64,
    /// Each packet is charged this many bytes.
    pub cost: usize,
    /// A read that is asked for again must keep its length.
    pub is_divisible: bool,
}

#[derive(Debug)]
pub(super) struct WindowShare {
    id: WindowId,
    charged: usize,
    wait_state: WaitState,
    /// The window's number for the last burst.
    last_burst: u64,
    /// The count of acknowledged packets that ends the round trip being timed, and its start.
    timed: Option<(u64, Duration)>,
    /// The window's count of answers when the requester last looked.
    answers_seen: u64,
}

impl WindowShare {
    pub fn new(id: WindowId) -> Self {
        Self {
            id,
            charged: 0,
            wait_state: WaitState::Outside,
            last_burst: 0,
            timed: None,
            answers_seen: 0,
        }
    }

    pub fn leave(mut self, windows: &mut Windows) {
        self.release_all(windows);
        windows.leave(self.id);
    }

    pub fn window<'a>(&self, windows: &'a mut Windows) -> &'a mut CongestionWindow {
        &mut windows[self.id]
    }

    pub fn is_charged(&self) -> bool {
        self.charged > 0
    }

    pub fn is_waiting(&self) -> bool {
        self.wait_state == WaitState::Waiting
    }

    pub fn on_window_open(&mut self) {
        if self.is_waiting() {
            self.wait_state = WaitState::Woken;
        }
    }

    pub fn allow_overdraft(&mut self) {
        self.wait_state = WaitState::Overdraft;
    }

    /// How many packets may go now. With none, an ACK or the window's opening wakes the requester.
    pub fn claim(&mut self, qp: Qpn, wanted: &WantedBurst, windows: &mut Windows) -> Option<u64> {
        let window = &mut windows[self.id];
        let fitting = |bytes: usize| match wanted.is_divisible {
            true => wanted.packets.min((bytes / wanted.cost).max(1) as u64),
            false => wanted.packets,
        };
        match self.wait_state {
            WaitState::Waiting => return None,
            WaitState::Overdraft => return Some(fitting(0)),
            WaitState::Outside | WaitState::Woken => {}
        }
        // Two bursts fit, so that one travels while the other is received.
        let packets = fitting(window.max_per_qp() / 2);
        let bytes = packets as usize * wanted.cost;
        if self.charged > 0 && self.charged + bytes > window.max_per_qp() {
            self.wait_state = WaitState::Outside;
            return None;
        }
        let is_first = self.wait_state == WaitState::Woken || !window.has_waiters();
        if !is_first || window.room() < bytes.min(window.min_claim()) {
            self.wait_state = WaitState::Waiting;
            self.answers_seen = window.answers;
            window.wait(qp);
            return None;
        }
        Some(packets.min(fitting(window.room())))
    }

    pub fn on_sent(&mut self, bytes: usize, windows: &mut Windows) {
        self.wait_state = WaitState::Outside;
        self.charged += bytes;
        self.last_burst = windows[self.id].on_sent(bytes);
    }

    /// Times the round trip of the packets before `end`, unless one is being timed.
    pub fn time_packet(&mut self, end: u64, timers: &Timers) {
        self.timed.get_or_insert_with(|| (end, timers.now()));
    }

    /// Notes that `count` of the `in_flight` packets were acknowledged, up to `acked`.
    pub fn on_ack(
        &mut self,
        acked: u64,
        count: u64,
        in_flight: u64,
        windows: &mut Windows,
        timers: &Timers,
    ) {
        let window = &mut windows[self.id];
        if let Some((_, start)) = self.timed.take_if(|(end, _)| *end <= acked) {
            window.on_round_trip(timers.now().saturating_sub(start));
        }
        let is_all = count >= in_flight;
        let bytes =
            if is_all { self.charged } else { self.charged * count as usize / in_flight as usize };
        window.on_ack(bytes, is_all.then_some(self.last_burst));
        self.charged -= bytes;
        windows.release(self.id, bytes);
    }

    /// Releases the whole charge. A later ACK gives no sample of the round trip (Karn's rule).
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
