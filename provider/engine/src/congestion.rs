//! The congestion window of a medium that loses packets when its receiver falls behind.
//!
//! What overflows is the buffer of the peer's socket, which all its queue pairs share. So all that
//! go to one address share one window, and wait for room in it in turn. A read is charged for its
//! response, which lands in a buffer of this side. The window is counted in the bytes that Linux
//! charges a socket. It grows and shrinks as TCP's does, but never beyond what the buffer holds.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use rustc_hash::FxHashMap;
use slab::Slab;
use uhca_wire::{Gid, Mtu, Qpn};

use crate::lock;

/// The initial and the least window, and its growth, are counted in packets of the path MTU.
const INITIAL_PACKETS: usize = 32;
const LEAST_PACKETS: usize = 4;
/// This many packets are added for each window that is acknowledged, once there has been a loss.
const GROWTH_PACKETS: usize = 2;
const LARGEST_WINDOW: usize = 2 << 20;
const LEAST_PROBE_DELAY: Duration = Duration::from_millis(1);
const MAX_RTT_ESTIMATE: Duration = Duration::from_secs(1);
/// For so long after a loss, a short silence is taken for another. On a path that loses nothing it
/// only means that the peer is waiting for a CPU.
const LOSS_MEMORY: Duration = Duration::from_secs(10);
/// How often a queue pair that holds or awaits part of a window looks whether it is stuck.
pub(crate) const WINDOW_TICK: Duration = Duration::from_millis(64);

/// What a packet with `payload` bytes takes of a socket's buffer, if it arrives by itself. Linux
/// rounds it up to a power of two with its headers and `skb_shared_info`, and adds the `sk_buff`.
#[inline]
pub(crate) fn cost(payload: usize) -> usize {
    ((payload + 448).next_power_of_two() + 320).max(1024)
}

/// What all engines of a process have in flight to each peer.
#[derive(Debug, Default)]
pub struct Totals(Mutex<FxHashMap<Gid, Weak<AtomicUsize>>>);

impl Totals {
    fn of(&self, peer: Gid) -> Arc<AtomicUsize> {
        let mut all = lock(&self.0);
        if all.len() == all.capacity() {
            all.retain(|_, total| total.strong_count() > 0);
        }
        let total = all.get(&peer).and_then(Weak::upgrade).unwrap_or_default();
        all.insert(peer, Arc::downgrade(&total));
        total
    }
}

/// One engine's window to one peer.
#[derive(Debug)]
pub(crate) struct CongestionWindow {
    peer: Gid,
    users: usize,
    packet_cost: usize,
    limit: usize,
    cwnd: usize,
    ssthresh: usize,
    bytes_acked: usize,
    in_flight: usize,
    total_in_flight: Arc<AtomicUsize>,
    waiting: VecDeque<Qpn>,
    /// Bursts are numbered as they are sent.
    last_burst: u64,
    last_burst_answered: u64,
    /// A loss among the bursts up to this one has already been acted on.
    recovery_end: u64,
    last_loss: Option<Duration>,
    last_overdraft: Duration,
    round_trip: Option<Duration>,
    /// The number of the peer's answers, which shows a silence without a look at the clock.
    pub answers: u64,
    /// The peer has not answered a UC packet that asked for it, as no other adapter would.
    pub ignores_uc: bool,
}

impl CongestionWindow {
    /// The most that one queue pair may hold. One whose peer has gone then holds up no other.
    pub fn max_per_qp(&self) -> usize {
        self.cwnd / 8 * 7
    }

    /// A queue pair waits rather than send less than this, unless it has less to send.
    pub fn min_claim(&self) -> usize {
        self.cwnd / 8
    }

    /// An engine with nothing in flight always has some room, since only its own ACKs wake it.
    pub fn room(&self) -> usize {
        let in_process = self.limit.saturating_sub(self.total_in_flight.load(Ordering::Relaxed));
        let room = self.cwnd.saturating_sub(self.in_flight).min(in_process);
        if self.in_flight == 0 { room.max(self.min_claim()) } else { room }
    }

    /// Whether over a quarter of the window is in use once `bytes` more have been sent.
    pub fn is_filled_by(&self, bytes: usize) -> bool {
        self.room() < self.cwnd / 4 * 3 + bytes
    }

    pub fn has_waiters(&self) -> bool {
        !self.waiting.is_empty()
    }

    pub fn wait(&mut self, qp: Qpn) {
        self.waiting.push_back(qp);
    }

    /// Charges the window for a burst, and returns the number of that burst.
    pub fn on_sent(&mut self, bytes: usize) -> u64 {
        self.in_flight += bytes;
        self.total_in_flight.fetch_add(bytes, Ordering::Relaxed);
        self.last_burst += 1;
        self.last_burst
    }

    /// Grows the window. Call it before the bytes are released. `burst`, if given, was answered.
    pub fn on_ack(&mut self, bytes: usize, burst: Option<u64>) {
        self.answers += 1;
        self.last_burst_answered = self.last_burst_answered.max(burst.unwrap_or(0));
        // A window that is not being used proves nothing about a larger one.
        if self.in_flight * 3 < self.cwnd {
            return;
        }
        if self.cwnd < self.ssthresh {
            self.cwnd = (self.cwnd + bytes).min(self.ssthresh);
        } else {
            self.bytes_acked += bytes * GROWTH_PACKETS;
            let growth = self.bytes_acked / self.cwnd * self.packet_cost;
            self.bytes_acked %= self.cwnd;
            self.cwnd = (self.cwnd + growth).min(self.limit);
        }
    }

    /// Whether the peer has answered something that was sent after `burst`.
    pub fn has_passed(&self, burst: u64) -> bool {
        self.last_burst_answered > burst
    }

    /// Shrinks the window, since a burst up to `burst` is taken to be lost.
    pub fn on_congestion(&mut self, burst: u64) {
        if burst > self.recovery_end {
            self.recovery_end = self.last_burst;
            self.cwnd = (self.cwnd * 7 / 10).max(LEAST_PACKETS * self.packet_cost).min(self.limit);
            self.ssthresh = self.cwnd;
        }
    }

    pub fn on_loss(&mut self, burst: u64, now: Duration) {
        self.last_loss = Some(now);
        self.on_congestion(burst);
    }

    /// The silence may also mean that the round trip has grown beyond the probe's delay. No sample
    /// could show that, so the estimate is raised until one does.
    pub fn on_probe(&mut self, burst: u64) {
        if burst > self.recovery_end {
            self.round_trip = Some((self.silence_to_probe() / 2).min(MAX_RTT_ESTIMATE));
        }
        self.on_congestion(burst);
    }

    pub fn on_round_trip(&mut self, sample: Duration) {
        self.round_trip = Some(self.round_trip.map_or(sample, |mean| {
            if sample < mean { (mean + sample) / 2 } else { (mean * 7 + sample) / 8 }
        }));
    }

    fn silence_to_probe(&self) -> Duration {
        self.round_trip.map_or(8 * LEAST_PROBE_DELAY, |mean| (4 * mean).max(LEAST_PROBE_DELAY))
    }

    /// The silence after which a loss is likelier than a delay, if the path has lost packets.
    pub fn probe_delay(&self, now: Duration) -> Option<Duration> {
        self.last_loss.filter(|&time| now < time + LOSS_MEMORY).map(|_| self.silence_to_probe())
    }

    /// Whether one packet may pass a full window, to learn if the peer still answers anyone.
    pub fn allows_overdraft(&mut self, now: Duration) -> bool {
        let is_due = now >= self.last_overdraft + WINDOW_TICK;
        if is_due {
            self.last_overdraft = now;
        }
        is_due
    }
}

/// The index of a [`CongestionWindow`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct WindowId(u32);

#[derive(Debug)]
pub(crate) struct Windows {
    all: Slab<CongestionWindow>,
    by_peer: FxHashMap<Gid, WindowId>,
    /// These windows have got room while queue pairs wait there.
    opened: Vec<WindowId>,
    totals: Arc<Totals>,
}

impl Windows {
    pub fn new(totals: Arc<Totals>) -> Self {
        Self { all: Slab::new(), by_peer: FxHashMap::default(), opened: Vec::new(), totals }
    }

    /// Adds a user to the window to `peer`, whose socket is taken to have the same buffer size as
    /// this side's.
    pub fn join(&mut self, peer: Gid, mtu: Mtu, receive_buffer: Option<usize>) -> WindowId {
        let id = *self.by_peer.entry(peer).or_insert_with(|| {
            // Linux frees up to a quarter of the buffer late. Half of the rest is for the responses
            // to the peer's own reads.
            let fits = receive_buffer.map_or(LARGEST_WINDOW, |bytes| bytes / 8 * 3);
            let packet_cost = cost(mtu.bytes());
            let limit = fits.clamp(LEAST_PACKETS * packet_cost, LARGEST_WINDOW);
            WindowId(self.all.insert(CongestionWindow {
                peer,
                users: 0,
                packet_cost,
                limit,
                cwnd: limit.min(INITIAL_PACKETS * packet_cost),
                ssthresh: limit,
                bytes_acked: 0,
                in_flight: 0,
                total_in_flight: self.totals.of(peer),
                waiting: VecDeque::new(),
                last_burst: 0,
                last_burst_answered: 0,
                recovery_end: 0,
                last_loss: None,
                last_overdraft: Duration::ZERO,
                round_trip: None,
                answers: 0,
                ignores_uc: false,
            }) as u32)
        });
        self[id].users += 1;
        id
    }

    pub fn leave(&mut self, id: WindowId) {
        self[id].users -= 1;
        if self[id].users == 0 {
            self.by_peer.remove(&self.all.remove(id.0 as usize).peer);
            self.opened.retain(|opened| *opened != id);
        }
    }

    pub fn release(&mut self, id: WindowId, bytes: usize) {
        self[id].in_flight -= bytes;
        self[id].total_in_flight.fetch_sub(bytes, Ordering::Relaxed);
        if self[id].has_waiters() && !self.opened.contains(&id) {
            self.opened.push(id);
        }
    }

    #[inline]
    pub fn has_opened(&self) -> bool {
        !self.opened.is_empty()
    }

    /// The first queue pair that waits at a window which now has room.
    #[inline]
    pub fn next_waiter(&mut self) -> Option<Qpn> {
        while let Some(&id) = self.opened.last() {
            if self[id].room() >= self[id].min_claim()
                && let Some(qp) = self[id].waiting.pop_front()
            {
                return Some(qp);
            }
            self.opened.pop();
        }
        None
    }
}

impl std::ops::Index<WindowId> for Windows {
    type Output = CongestionWindow;

    fn index(&self, id: WindowId) -> &CongestionWindow {
        &self.all[id.0 as usize]
    }
}

impl std::ops::IndexMut<WindowId> for Windows {
    fn index_mut(&mut self, id: WindowId) -> &mut CongestionWindow {
        &mut self.all[id.0 as usize]
    }
}
