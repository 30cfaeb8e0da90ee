//! The queue behind a context's `async_fd` or a completion channel.
//!
//! The program sees the read end of an [`EventFile`], so blocking, `O_NONBLOCK`, epoll and signals
//! are the kernel's doing. The daemon writes its events straight into the event file. The
//! provider's own events name objects that may be destroyed before they are read, so they wait in
//! memory and the event file holds a token for each. Whoever takes one record out of the event file
//! gets one event.

mod event_file;

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::{AsRawFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use nix::errno::Errno;
use uhca_control::event::{EventKind, EventRecord};
use zerocopy::IntoBytes;

use self::event_file::EventFile;
use crate::process::boundary::{errno_of, uncancellable};
use crate::process::fork::{Global, Identity, Origin, identity, lock};

const TOKEN: EventRecord = EventRecord { element: 0, kind: u32::MAX, sequence: 0 };

/// The queues by the file descriptor that the program holds.
static QUEUES: Global<BTreeMap<RawFd, Arc<EventQueue>>> = Global::new(BTreeMap::new());

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Event {
    /// An object's address or a port's number.
    pub element: u64,
    pub event_type: u32,
}

/// Tells a queue from a later one behind the same file descriptor, without holding on to it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct QueueId(u64);

pub struct EventQueue {
    id: QueueId,
    origin: Origin,
    identity: Option<Identity>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// This is closed when the program closes its end.
    event_file: Option<EventFile>,
    /// Each event, and its sequence number if it came from the daemon.
    waiting: VecDeque<(Event, Option<u32>)>,
    /// Tokens for which the event file had no room.
    unwritten_tokens: usize,
    /// How many events the program has got for each object.
    delivered: BTreeMap<u64, u32>,
    /// For each port, whether the last of its PORT_ACTIVE and PORT_ERR was the former.
    reported_active: BTreeMap<u64, bool>,
    ending: bool,
    ended: bool,
}

/// The program's end of a new queue.
pub struct ReadEnd(OwnedFd);

impl EventQueue {
    /// Makes a queue for the provider's own events.
    pub fn new() -> Result<(Arc<Self>, ReadEnd), Errno> {
        EventFile::pipe().map(Self::on)
    }

    /// Makes a queue that a daemon writes to as well.
    pub fn for_context() -> Result<(Arc<Self>, ReadEnd), Errno> {
        EventFile::socket().map(Self::on)
    }

    fn on((event_file, reader): (EventFile, OwnedFd)) -> (Arc<Self>, ReadEnd) {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = QueueId(NEXT_ID.fetch_add(1, Ordering::Relaxed));
        let state = Mutex::new(State { event_file: Some(event_file), ..State::default() });
        let queue =
            Self { id, origin: Origin::here(), identity: identity(reader.as_raw_fd()), state };
        (Arc::new(queue), ReadEnd(reader))
    }

    /// Gives up the read end to libibverbs, which will close it.
    pub fn publish(self: &Arc<Self>, end: ReadEnd) -> RawFd {
        let fd = end.0.into_raw_fd();
        QUEUES.with(|queues| queues.insert(fd, self.clone()));
        fd
    }

    /// As [`Self::publish`], but the read end takes the place of the open file `fd`.
    #[allow(unsafe_code)]
    pub fn publish_as(self: &Arc<Self>, end: ReadEnd, fd: RawFd) -> Result<(), Errno> {
        // SAFETY: no memory is involved, and `fd` stays open for its owner.
        Errno::result(unsafe { libc::dup3(end.0.as_raw_fd(), fd, libc::O_CLOEXEC) })?;
        QUEUES.with(|queues| queues.insert(fd, self.clone()));
        Ok(())
    }

    pub fn behind(fd: RawFd) -> Option<Arc<Self>> {
        QUEUES.with(|queues| queues.get(&fd).cloned()).filter(|queue| queue.is_behind(fd))
    }

    /// Whether the descriptor that it was published as is still its own. A child may have closed
    /// all that it has inherited.
    pub fn is_behind(&self, fd: RawFd) -> bool {
        !self.origin.is_inherited() || identity(fd) == self.identity
    }

    /// Ends the queue behind `fd`, if there is one, since `fd` is about to be closed.
    pub fn withdraw(fd: RawFd) {
        if let Some(queue) = QUEUES.with(|queues| queues.remove(&fd)) {
            queue.change(|state| {
                state.ended = true;
                state.event_file = None;
            });
        }
    }

    /// Makes every read fail with EIO once the events that wait have been read.
    pub fn end(&self) {
        self.change(|state| {
            state.ending = true;
            state.unwritten_tokens += 1;
            self.write_tokens(state);
        });
    }

    /// Gives a descriptor that a daemon can write events to.
    pub fn writer(&self) -> Result<OwnedFd, Errno> {
        let copy = self
            .change(|state| state.event_file.as_ref().map(|it| it.writer().try_clone_to_owned()))
            .flatten();
        copy.ok_or(Errno::EBADF)?.map_err(|error| errno_of(&error))
    }

    /// Takes in all that a daemon wrote before it ended, since the next counts its records from 0.
    /// Gives, for each port that has had a PORT_ACTIVE or a PORT_ERR from it, whether it is then active.
    pub fn close_series(&self) -> BTreeMap<u64, bool> {
        self.change(|state| {
            while let Some(record) = state.take_record() {
                state.admit(record);
                state.unwritten_tokens += 1;
            }
            for (_, it) in state.waiting.iter_mut() {
                *it = it.and(Some(u32::MAX));
            }
            self.write_tokens(state);
            std::mem::take(&mut state.reported_active)
        })
        .unwrap_or_default()
    }

    /// Queues the DEVICE_FATAL of a device that no daemon has any more.
    pub fn end_with_fatal(&self) {
        let kind = EventKind::DeviceFatal as u32;
        self.change(|state| {
            state.admit(EventRecord { element: EventRecord::LAST, kind, sequence: 0 });
            state.unwritten_tokens += 1;
            self.write_tokens(state);
        });
    }

    /// Fails in a forked child, whose reads would take its parent's events.
    pub fn id(&self) -> Result<QueueId, Errno> {
        if self.origin.is_inherited() { Err(Errno::EIO) } else { Ok(self.id) }
    }

    /// Queues an event of the object at `element`. Never blocks.
    pub fn push(&self, element: u64, event_type: u32) {
        self.change(|state| {
            if !state.ended {
                state.waiting.push_back((Event { element, event_type }, None));
                state.unwritten_tokens += 1;
                self.write_tokens(state);
            }
        });
    }

    /// Whether none of the events that were pushed is unread.
    pub fn is_empty(&self) -> bool {
        self.change(|state| state.waiting.is_empty()).unwrap_or(true)
    }

    /// Removes an object's unread events, and returns how many the program has got.
    pub fn forget(&self, element: u64) -> u32 {
        self.change(|state| {
            self.take_out(state, |event| event.element == element);
            state.delivered.remove(&element).unwrap_or(0)
        })
        .unwrap_or(0)
    }

    /// Removes and returns those unread events that were pushed and that `unwanted` picks.
    pub fn discard(&self, unwanted: impl Fn(&Event) -> bool) -> Vec<Event> {
        self.change(|state| self.take_out(state, unwanted)).unwrap_or_default()
    }

    fn take_out(&self, state: &mut State, unwanted: impl Fn(&Event) -> bool) -> Vec<Event> {
        let mut taken = Vec::new();
        state.waiting.retain(|(event, sequence)| {
            let stays = sequence.is_some() || !unwanted(event);
            taken.extend((!stays).then_some(*event));
            stays
        });
        if !state.ended {
            self.take_back(state, taken.len());
        }
        taken
    }

    /// The event that is due for a record just read from the event file. There is none if the event
    /// was forgotten in the meantime.
    pub fn event_for(&self, record: EventRecord) -> Result<Option<Event>, Errno> {
        self.change(|state| {
            state.ended |= state.ending && state.waiting.is_empty();
            let outcome = if state.ended { Err(Errno::EIO) } else { Ok(state.next(record)) };
            if state.ended {
                // A token always stays in the event file now, to wake the next reader.
                state.unwritten_tokens = 1;
            }
            self.write_tokens(state);
            outcome
        })
        .unwrap_or(Err(Errno::EIO))
    }

    /// Does nothing in a forked child, where the lock may be held and the event file is the
    /// parent's.
    fn change<T>(&self, action: impl FnOnce(&mut State) -> T) -> Option<T> {
        (!self.origin.is_inherited()).then(|| uncancellable(|| action(&mut lock(&self.state))))
    }

    fn write_tokens(&self, state: &mut State) {
        while state.unwritten_tokens > 0
            && state.event_file.as_ref().is_some_and(|it| it.write(TOKEN.as_bytes()).is_ok())
        {
            state.unwritten_tokens -= 1;
        }
    }

    /// Lowers the number of records in the event file, so that it is readable only while events
    /// wait.
    fn take_back(&self, state: &mut State, count: usize) {
        let unwritten = count.min(state.unwritten_tokens);
        state.unwritten_tokens -= unwritten;
        for _ in unwritten..count {
            let Some(record) = state.take_record() else { break };
            state.admit(record);
        }
    }
}

impl Drop for EventQueue {
    fn drop(&mut self) {
        // In a forked child the number may be the program's by now.
        if self.origin.is_inherited() {
            let state = self.state.get_mut().unwrap_or_else(PoisonError::into_inner);
            std::mem::forget(state.event_file.take());
        }
    }
}

impl State {
    fn take_record(&self) -> Option<EventRecord> {
        let mut record = TOKEN;
        let len = self.event_file.as_ref()?.read(record.as_mut_bytes());
        (len == Ok(size_of::<EventRecord>())).then_some(record)
    }

    fn admit(&mut self, record: EventRecord) {
        if record.kind == TOKEN.kind {
            return;
        }
        let is_active = record.kind == EventKind::PortActive as u32;
        if is_active || record.kind == EventKind::PortErr as u32 {
            self.reported_active.insert(record.element, is_active);
        }
        // The tokens of the provider's waiting events lie behind this record, so it goes ahead of
        // them, unless nothing could be read after it.
        let place = if record.element == EventRecord::LAST {
            self.waiting.len()
        } else {
            let earlier = |other: u32| record.sequence.wrapping_sub(other).cast_signed() > 0;
            let last = self.waiting.iter().rposition(|(_, other)| other.is_some_and(earlier));
            last.map_or(0, |index| index + 1)
        };
        let event = Event { element: record.element, event_type: record.kind };
        self.waiting.insert(place, (event, Some(record.sequence)));
    }

    fn next(&mut self, record: EventRecord) -> Option<Event> {
        self.admit(record);
        let (mut event, sequence) = self.waiting.pop_front()?;
        if sequence.is_none() {
            let count = self.delivered.entry(event.element).or_default();
            *count = count.wrapping_add(1);
        } else if event.element == EventRecord::LAST {
            event.element = 0;
            self.ended = true;
        }
        Some(event)
    }
}

#[cfg(test)]
mod tests;
