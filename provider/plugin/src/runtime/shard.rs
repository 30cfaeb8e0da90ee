//! Who does an endpoint's work: the program's threads while they poll, else the progress thread.
//!
//! An *armed* shard has asked its queue to wake the progress thread, which costs each sender a
//! system call. The thread disarms a shard that it finds being polled, and from then on only
//! checks it now and then, to arm it again once the polling stops.

use std::ops::RangeInclusive;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::Duration;

use nix::errno::Errno;
use uhca_engine::{Caller, Engine, Error, SendRequest};
use uhca_sys::{BiasedGuard, BiasedMutex};
use uhca_wire::{QpType, Qpn};

use super::Endpoint;
use super::pipeline::Activity;
use crate::process::fork::{Origin, lock};

/// So many polls show a program that spins. One that waits for events polls a few times for each.
const SPINNING: u32 = 64;
/// After so many polls in vain, some tens of microseconds, the peer may be waiting for this core.
const POLLS_BEFORE_YIELD: u32 = 1024;
/// A poller that takes this long for those polls has had to wait behind many others for its CPU.
const CROWDED: Duration = Duration::from_millis(10);
/// A program that left a one-sided request to the progress thread will leave the next one too,
/// although it polls in between. So its shard stays armed for so many wake-ups.
const STAY_ARMED: u32 = 16;
/// About what it costs to sleep and be woken.
const LINGER: Duration = Duration::from_micros(30);
/// A thread that is about to sleep for a completion spins for this long, in which a peer can be woken.
const SPIN: Duration = Duration::from_micros(50);
/// After spinning in vain, so many occasions are skipped. An idle peer then costs under 1 µs for each.
const SKIPS: RangeInclusive<u32> = 0..=64;
/// The progress thread turns to other shards after so many rounds.
const ROUNDS: usize = 64;

/// An endpoint and its lock, aligned so that the shards of different threads share no cache line.
#[repr(align(128))]
pub struct Shard {
    index: usize,
    origin: Origin,
    endpoint: BiasedMutex<Endpoint>,
    /// Whoever waits for `endpoint` holds this. A spinning poller would otherwise never let it in.
    turnstile: Mutex<()>,
    is_wanted: AtomicBool,
    is_armed: AtomicBool,
    // These four are statistics: an update lost between two pollers does no harm.
    polls: AtomicU32,
    polls_seen: AtomicU32,
    polls_in_vain: AtomicU32,
    /// When the poller last thought of yielding, in nanoseconds.
    last_pause: AtomicU64,
    /// The wake-ups for which the shard stays armed, polled or not.
    stay_armed: AtomicU32,
}

impl Shard {
    pub(super) fn new(index: usize, endpoint: Endpoint) -> Self {
        Self {
            index,
            origin: Origin::here(),
            endpoint: BiasedMutex::new(endpoint),
            turnstile: Mutex::new(()),
            is_wanted: AtomicBool::new(false),
            is_armed: AtomicBool::new(true),
            polls: AtomicU32::new(0),
            polls_seen: AtomicU32::new(0),
            polls_in_vain: AtomicU32::new(0),
            last_pause: AtomicU64::new(0),
            stay_armed: AtomicU32::new(0),
        }
    }

    pub(super) fn index(&self) -> usize {
        self.index
    }

    /// Stands for this shard in a set of shards.
    pub fn bit(&self) -> u32 {
        1 << self.index
    }

    /// An XRC receive QP does not count, since no CQ ties it to a thread.
    pub(super) fn is_empty(&self) -> bool {
        self.with(|endpoint| endpoint.engine.qps().all(|qp| qp.init().qp_type == QpType::XrcRecv))
            .unwrap_or(false)
    }

    #[inline]
    pub fn is_armed(&self) -> bool {
        self.is_armed.load(Relaxed)
    }

    #[inline(always)]
    fn try_enter(&self) -> Option<BiasedGuard<'_, Endpoint>> {
        if self.is_wanted.load(Relaxed) {
            return None;
        }
        self.endpoint.try_lock()
    }

    #[inline(always)]
    fn enter(&self) -> BiasedGuard<'_, Endpoint> {
        self.try_enter().unwrap_or_else(|| self.wait_to_enter())
    }

    #[cold]
    fn wait_to_enter(&self) -> BiasedGuard<'_, Endpoint> {
        let _turnstile = lock(&self.turnstile);
        self.is_wanted.store(true, Relaxed);
        let endpoint = self.endpoint.lock();
        self.is_wanted.store(false, Relaxed);
        endpoint
    }

    pub fn is_inherited(&self) -> bool {
        self.origin.is_inherited()
    }

    /// Fails in a forked child, which must leave its parent's rings alone.
    #[inline(always)]
    pub fn endpoint(&self) -> Result<BiasedGuard<'_, Endpoint>, Errno> {
        if self.origin.is_inherited() { Err(Errno::EIO) } else { Ok(self.enter()) }
    }

    /// Runs `action`, and sends whatever it made ready.
    pub fn with<T>(&self, action: impl FnOnce(&mut Endpoint) -> T) -> Result<T, Errno> {
        let mut endpoint = self.endpoint()?;
        // The action may end a queue pair that still owes an ACK.
        endpoint.transmit(Caller::Leaving);
        let result = action(&mut endpoint);
        endpoint.transmit(Caller::Leaving);
        Ok(result)
    }

    /// As [`Self::with`], for an action that only posts requests.
    #[inline(always)]
    pub fn post<T>(&self, action: impl FnOnce(&mut Engine) -> T) -> Result<T, Errno> {
        let mut endpoint = self.endpoint()?;
        let result = action(&mut endpoint.engine);
        endpoint.transmit(self.unless_armed(Caller::Polling));
        Ok(result)
    }

    /// As [`Self::post`], for a single request.
    #[inline(always)]
    pub fn post_one(&self, qp: Qpn, request: &mut SendRequest) -> Result<Result<(), Error>, Errno> {
        let mut endpoint = self.endpoint()?;
        Ok(endpoint.post(qp, request, self.unless_armed(Caller::Polling)))
    }

    /// Work can be left only while the progress thread keeps checking the shard.
    #[inline(always)]
    fn unless_armed(&self, caller: Caller) -> Caller {
        if self.is_armed() { Caller::Leaving } else { caller }
    }

    #[inline(always)]
    pub fn count_poll(&self) {
        self.polls.store(self.polls.load(Relaxed).wrapping_add(1), Relaxed);
    }

    /// One round of work for a thread that polls a completion queue.
    #[inline(always)]
    pub fn poll(&self) {
        self.count_poll();
        let mut endpoint = self.enter();
        let activity = endpoint.receive();
        endpoint.transmit(self.unless_armed(Caller::Answering));
        let in_vain =
            if activity.any { 0 } else { self.polls_in_vain.load(Relaxed) + activity.cost };
        self.polls_in_vain.store(if in_vain < POLLS_BEFORE_YIELD { in_vain } else { 0 }, Relaxed);
        if in_vain >= POLLS_BEFORE_YIELD {
            self.pause(endpoint);
        }
    }

    /// Yields if a peer waits for this CPU, or many threads do. Yielding to one other process would
    /// give away a whole time slice for nothing.
    #[cold]
    fn pause(&self, mut endpoint: BiasedGuard<Endpoint>) {
        let now = super::now().as_nanos() as u64;
        let waited = now.saturating_sub(self.last_pause.swap(now, Relaxed));
        if endpoint.kick_peers() || Duration::from_nanos(waited) > CROWDED {
            drop(endpoint);
            std::thread::yield_now();
        }
    }

    /// The program is about to wait for an event, so the progress thread takes over at once.
    pub fn hand_over(&self) {
        self.polls_since_last_look();
        let mut endpoint = self.enter();
        self.set_armed(&mut endpoint, true);
        // What came before the arming wakes nobody.
        endpoint.catch_up();
    }

    /// Does the work for a moment, unless `has_event` sooner, in a thread that would else sleep until it
    /// has one. That spares the waking of the progress thread, and then of this one.
    pub fn spin_for_event(&self, has_event: impl Fn() -> bool) {
        let Some(mut endpoint) = self.try_enter() else { return };
        if !endpoint.spinning.is_due() {
            return;
        }
        endpoint.arm(false);
        let end = super::now() + SPIN;
        while !has_event() && !self.is_wanted.load(Relaxed) && super::now() < end {
            endpoint.receive();
            endpoint.transmit(Caller::Polling);
        }
        if has_event() {
            endpoint.spinning.on_success()
        } else {
            endpoint.spinning.on_failure(SKIPS)
        }
        endpoint.arm(self.is_armed());
        endpoint.catch_up();
    }

    fn polls_since_last_look(&self) -> u32 {
        let polls = self.polls.load(Relaxed);
        polls.wrapping_sub(self.polls_seen.swap(polls, Relaxed))
    }

    fn set_armed(&self, endpoint: &mut Endpoint, armed: bool) {
        self.is_armed.store(armed, Relaxed);
        endpoint.arm(armed);
    }

    /// Whether the program has polled since the last call.
    pub(super) fn is_polled(&self) -> bool {
        self.polls_since_last_look() > 0
    }

    /// Waits a moment for work without sleeping.
    fn linger(&self, endpoint: &mut Endpoint) -> Activity {
        let end = super::now() + LINGER;
        loop {
            let activity = endpoint.receive();
            if activity.any || self.is_wanted.load(Relaxed) || super::now() > end {
                endpoint.transmit(Caller::Leaving);
                if activity.any {
                    endpoint.lingering.on_success()
                } else {
                    endpoint.lingering.on_failure(SKIPS)
                }
                return activity;
            }
        }
    }

    /// The progress thread's turn, after a wake-up with `token` if there is one. Returns whether
    /// work is left, for which nothing will wake the thread.
    pub(super) fn serve(&self, token: Option<u32>) -> bool {
        let woken = token.map_or(Activity::default(), |token| self.enter().woken(token));
        let mut armed = false;
        let mut was_one_sided = false;
        let mut stay_armed = self.stay_armed.load(Relaxed).saturating_sub(1);
        for _ in 0..ROUNDS {
            let mut endpoint = self.enter();
            let mut activity = endpoint.receive();
            endpoint.transmit(Caller::Leaving);
            // One request that the program never sees is mostly followed by another.
            if !activity.any
                && !armed
                && (endpoint.has_loans() || was_one_sided && endpoint.lingering.is_due())
            {
                activity = self.linger(&mut endpoint);
            }
            was_one_sided = activity.one_sided;
            if woken.one_sided || activity.one_sided {
                stay_armed = STAY_ARMED;
            }
            self.stay_armed.store(stay_armed, Relaxed);
            let polls = self.polls.load(Relaxed).wrapping_sub(self.polls_seen.load(Relaxed));
            if polls >= SPINNING && stay_armed == 0 {
                self.polls_since_last_look();
                self.set_armed(&mut endpoint, false);
                return false;
            }
            if armed && !activity.any {
                if stay_armed > 0 {
                    self.polls_since_last_look();
                }
                return false;
            }
            // A wake-up is good for one use, so this is due after each spell of work.
            armed = !activity.any;
            if armed {
                self.set_armed(&mut endpoint, true);
            }
        }
        true
    }
}
