//! Completion queues.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use uhca_sys::{BiasedMutex, heap};
use uhca_wire::{Extra, Qpn};

use crate::fifo::Fifo;
use crate::{Clock, Error, Event, Listener, limits};

/// Numbered as in `enum ibv_wc_status`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Status {
    #[default]
    Success = 0,
    LocalLength = 1,
    LocalQpOperation = 2,
    LocalProtection = 4,
    Flushed = 5,
    WindowBind = 6,
    BadResponse = 7,
    RemoteInvalidRequest = 9,
    RemoteAccess = 10,
    RemoteOperation = 11,
    RetryExceeded = 12,
    RnrRetryExceeded = 13,
}

/// Numbered as in `enum ibv_wc_opcode`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum CompletionOpcode {
    #[default]
    Send = 0,
    Write = 1,
    Read = 2,
    CompareSwap = 3,
    FetchAdd = 4,
    Bind = 5,
    Invalidate = 6,
    Flush = 8,
    AtomicWrite = 9,
    Receive = 128,
    ReceiveWrite = 129,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Completion {
    pub id: u64,
    pub status: Status,
    pub opcode: CompletionOpcode,
    pub len: u32,
    pub extra: Extra,
    pub qp: Qpn,
    /// The sending queue pair, for a receive.
    pub source: Qpn,
    /// Whether the buffer starts with a GRH.
    pub grh: bool,
    /// Whether an IPv4 header stands in for that GRH.
    pub ipv4: bool,
    /// Only a receive on InfiniBand has an LRH.
    pub lrh_source: Option<LrhSource>,
    /// The time of completion in nanoseconds, if the CQ has a clock.
    pub time: u64,
}

/// How a message came through an InfiniBand subnet.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct LrhSource {
    pub slid: u16,
    pub sl: u8,
    pub dlid_path_bits: u8,
    pub pkey_index: u8,
}

/// Which completion gives the next notification.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Notify {
    Never,
    /// A solicited receive, or any error.
    Solicited,
    Any,
}

/// A notification that is due waits for `count` completions or for `period`, whichever is first.
#[derive(Debug, Default)]
struct Moderation {
    /// With 0 only the period counts.
    count: u16,
    /// With 0 nothing waits.
    period: Duration,
    /// The completions since a notification became due, and when it is to be given at the latest.
    held: u32,
    period_end: Option<Duration>,
}

/// What became of a completion.
pub(crate) enum Pushed {
    Done,
    /// Its notification is held back, and the caller is to start the period.
    Moderated,
    /// The CQ has overrun, now or before.
    Overrun,
}

struct CqState {
    entries: Fifo<Completion>,
    capacity: usize,
    notify: Notify,
    moderation: Moderation,
    overrun: bool,
    on_overrun: Option<OnOverrun>,
}

impl CqState {
    /// Ends the request for a notification.
    fn disarm(&mut self) {
        self.notify = Notify::Never;
        self.moderation.held = 0;
        self.moderation.period_end = None;
    }
}

/// It gets the QP, the request's id and the opcode.
type OnOverrun = Box<dyn Fn(Qpn, u64, CompletionOpcode) + Send>;

pub struct Cq {
    state: BiasedMutex<CqState>,
    /// A copy of the number of entries, so that polling in vain takes no lock.
    len: AtomicUsize,
    clock: Option<Clock>,
    listener: Listener,
}

/// The capacity is one less than a power of two, as on hardware: programs rely on that slack.
fn capacity_for(wanted: u32) -> Result<usize, Error> {
    Error::check((1..=limits::MAX_CQE).contains(&wanted), "a CQ holds from 1 to max_cqe entries")?;
    Ok((wanted as usize + 1).next_power_of_two() - 1)
}

impl Cq {
    pub fn new(entries: u32, clock: Option<Clock>, listener: Listener) -> Result<Self, Error> {
        let capacity = capacity_for(entries)?;
        // All entries are allocated now: nobody could be told if a completion found no memory.
        let mut entries = Fifo::default();
        heap::grow(|| entries.try_reserve(capacity))?;
        let state = CqState {
            entries,
            capacity,
            notify: Notify::Never,
            moderation: Moderation::default(),
            overrun: false,
            on_overrun: None,
        };
        Ok(Self { state: BiasedMutex::new(state), len: AtomicUsize::new(0), clock, listener })
    }

    pub fn capacity(&self) -> u32 {
        self.state.lock().capacity as u32
    }

    /// Has `action` called, under the CQ's lock, with the first completion that finds no room.
    pub fn on_overrun(&self, action: OnOverrun) {
        self.state.lock().on_overrun = Some(action);
    }

    pub fn resize(&self, entries: u32) -> Result<(), Error> {
        let capacity = capacity_for(entries)?;
        let mut state = self.state.lock();
        Error::check(
            state.entries.len() <= entries as usize,
            "the CQ holds more entries than that",
        )?;
        let free = capacity - state.entries.len();
        heap::grow(|| state.entries.try_reserve(free))?;
        state.capacity = capacity;
        Ok(())
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len.load(Ordering::Acquire)
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Hands up to `most` completions to `take`, oldest first, and returns how many.
    #[inline(always)]
    pub fn poll(&self, most: usize, mut take: impl FnMut(usize, &Completion)) -> usize {
        if self.is_empty() {
            return 0;
        }
        let mut state = self.state.lock();
        let mut count = 0;
        while count < most
            && let Some(completion) = state.entries.pop_front()
        {
            take(count, completion);
            count += 1;
        }
        self.len.store(state.entries.len(), Ordering::Release);
        count
    }

    /// Asks for one notification. A request for any completion outranks one for solicited ones.
    pub fn request(&self, notify: Notify) {
        let mut state = self.state.lock();
        state.notify = state.notify.max(notify);
    }

    /// Withdraws the request, so that the listener is not called for it after this returns.
    pub fn cancel_request(&self) {
        self.state.lock().disarm();
    }

    pub fn moderate(&self, count: u16, period_micros: u16) -> Result<(), Error> {
        Error::check(period_micros <= limits::MAX_CQ_PERIOD, "cq_period is above max_cq_period")?;
        let moderation = &mut self.state.lock().moderation;
        moderation.count = count;
        moderation.period = Duration::from_micros(period_micros.into());
        Ok(())
    }

    /// Gives the time for [`Self::end_period`], if a notification is held and has none yet.
    pub(crate) fn start_period(&self, now: Duration) -> Option<Duration> {
        let moderation = &mut self.state.lock().moderation;
        let is_new = moderation.held > 0 && moderation.period_end.is_none();
        is_new.then(|| *moderation.period_end.insert(now + moderation.period))
    }

    pub(crate) fn end_period(&self, now: Duration) {
        let mut state = self.state.lock();
        if state.moderation.period_end.is_some_and(|end| end <= now) {
            state.disarm();
            (self.listener)(Event::Completion);
        }
    }

    /// Has the CQ overrun although it has room.
    pub fn inject_overrun(&self) {
        if !std::mem::replace(&mut self.state.lock().overrun, true) {
            (self.listener)(Event::InjectedCqError);
        }
    }

    pub fn has_overrun(&self) -> bool {
        self.state.lock().overrun
    }

    #[inline(always)]
    pub(crate) fn push(&self, mut completion: Completion, solicited: bool) -> Pushed {
        let mut state = self.state.lock();
        if state.overrun || state.entries.len() == state.capacity {
            if !std::mem::replace(&mut state.overrun, true) {
                log::warn!("QP {}: its CQ of {} entries overran", completion.qp, state.capacity);
                if let Some(action) = &state.on_overrun {
                    action(completion.qp, completion.id, completion.opcode);
                }
                (self.listener)(Event::CqError);
            }
            return Pushed::Overrun;
        }
        if let Some(clock) = &self.clock {
            completion.time = clock().as_nanos() as u64;
        }
        let urgent = solicited || completion.status != Status::Success;
        state.entries.push_back(|| completion);
        self.len.store(state.entries.len(), Ordering::Release);
        let is_due = state.notify >= if urgent { Notify::Solicited } else { Notify::Any };
        if !is_due && state.moderation.held == 0 {
            return Pushed::Done;
        }
        let moderation = &mut state.moderation;
        moderation.held += 1;
        let is_full = (1..=moderation.held).contains(&moderation.count.into());
        // An error waits for nothing, since a flush of the queues starts no timer.
        if !is_full && !moderation.period.is_zero() && completion.status == Status::Success {
            return if moderation.held == 1 { Pushed::Moderated } else { Pushed::Done };
        }
        state.disarm();
        drop(state);
        (self.listener)(Event::Completion);
        Pushed::Done
    }

    /// Drops the completions of a QP that is reset or destroyed, as hardware's providers do.
    pub(crate) fn forget(&self, qp: Qpn) {
        let mut state = self.state.lock();
        state.entries.retain(|completion| completion.qp != qp);
        self.len.store(state.entries.len(), Ordering::Release);
    }
}
