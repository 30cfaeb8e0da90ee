//! An RC connection between two peers, and the account of its traffic.

use std::time::Duration;

use fastrand::Rng;
use serde_json::Value;

use crate::peer::Peer;
use crate::world::{PEERS, host_of};

/// How long a lane bears with silence.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Timeout {
    /// At least 8.6 s, which outlasts the faults and a busy scheduler.
    Long,
    /// A fraction of a second. Such a lane exists only beside a fault that may break it.
    Short,
}

/// An outage of this length, with the timeouts at its two ends, may break a long-timeout lane.
pub const LONG_OUTAGE: Duration = Duration::from_secs(6);

#[derive(Debug)]
pub struct Lane {
    pub ends: [usize; 2],
    pub timeout: Timeout,
    /// Whether a fault explains a timeout.
    pub may_break: bool,
    /// How many messages the end that has left had seen.
    pub seen_by_leaver: u64,
}

#[derive(Default)]
pub struct Traffic {
    pub lanes: u64,
    pub requests: u64,
    pub notices: u64,
    pub atomics: u64,
    pub bytes: u64,
    pub timeouts: u64,
    pub failed: u64,
}

fn number(value: &Value) -> u64 {
    value.as_u64().expect("a count")
}

impl Lane {
    pub fn open(peers: &mut [Peer], ends: [usize; 2], timeout: Timeout, rng: &mut Rng) -> Self {
        let lane = Self { ends, timeout, may_break: timeout == Timeout::Short, seen_by_leaver: 0 };
        let code = if timeout == Timeout::Long { 18 } else { rng.u8(12..=13) };
        // The PSN soon wraps.
        let (reads, psn) = (rng.u8(1..=8), (1 << 24) - rng.u32(1..20_000));
        let opened = [0, 1].map(|side| lane.ask(peers, side, "open", &rng.u64(..).to_string()));
        for side in [0, 1] {
            let address = opened[1 - side]["address"].as_str().expect("an address");
            lane.ask(peers, side, "connect", &format!("{code} {reads} {psn} {address}"));
        }
        for side in [0, 1] {
            lane.ask(peers, side, "start", "");
        }
        lane
    }

    pub fn is_on_the_wire(&self) -> bool {
        host_of(self.ends[0]) != host_of(self.ends[1])
    }

    pub fn ask(&self, peers: &mut [Peer], side: usize, verb: &str, rest: &str) -> Value {
        let slot = self.ends[1 - side] + PEERS * self.timeout as usize;
        let answer = peers[self.ends[side]].ask(&format!("{verb} {slot} {rest}"));
        assert!(
            self.may_break || answer["timed_out"] != true,
            "no fault explains the timeout of peer {} on {self:?}",
            self.ends[side]
        );
        answer
    }

    /// Waits until both directions move.
    pub fn advance(&self, peers: &mut [Peer]) {
        for side in [0, 1] {
            self.ask(peers, side, "advance", "");
        }
    }

    /// Each end must have seen all that succeeded at the other, and no more than was posted there.
    pub fn close(self, peers: &mut [Peer], traffic: &mut Traffic) {
        for side in [0, 1] {
            self.ask(peers, side, "drain", "");
        }
        let counts = [0, 1].map(|side| self.close_end(peers, side, traffic));
        for (side, what) in
            [0, 1].into_iter().flat_map(|side| [(side, "notices"), (side, "atomics")])
        {
            let (sent, seen) = (&counts[side][what], number(&counts[1 - side]["seen"][what]));
            let possible = number(&sent[0])..=number(&sent[1]);
            assert!(possible.contains(&seen), "{seen} {what} arrived of {possible:?} on {self:?}");
        }
        traffic.lanes += 1;
    }

    /// Closes the end that has outlived the peer `dead`.
    pub fn abandon(mut self, peers: &mut [Peer], dead: usize, traffic: &mut Traffic) {
        self.may_break = true;
        let side = usize::from(self.ends[0] == dead);
        self.ask(peers, side, "notices", &self.seen_by_leaver.to_string());
        let succeeded = number(&self.close_end(peers, side, traffic)["notices"][0]);
        assert!(
            succeeded >= self.seen_by_leaver,
            "only {succeeded} messages succeeded on {self:?}"
        );
        traffic.lanes += 1;
    }

    fn close_end(&self, peers: &mut [Peer], side: usize, traffic: &mut Traffic) -> Value {
        let counts = self.ask(peers, side, "close", "");
        traffic.requests += number(&counts["requests"][0]);
        traffic.failed += number(&counts["requests"][1]) - number(&counts["requests"][0]);
        traffic.notices += number(&counts["notices"][0]);
        traffic.atomics += number(&counts["atomics"][0]);
        traffic.bytes += number(&counts["bytes"]);
        traffic.timeouts += u64::from(counts["timed_out"] == true);
        counts
    }
}
