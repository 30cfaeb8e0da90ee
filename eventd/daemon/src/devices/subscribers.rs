//! The contexts that hear of one device's events.

use std::collections::BTreeMap;
use std::io::Write;

use uhca_control::event::EventKind;
use uhca_control::message::ContextId;
use uhca_link::queue::EventQueue;

use crate::peer::ConnectionId;

pub type ContextKey = (ConnectionId, ContextId);
type Queue = EventQueue<Box<dyn EventSink>>;

/// Takes one context's event records, and never blocks.
pub trait EventSink: Write {
    /// Whether no more than about so many records are unread.
    fn has_at_most(&self, records: usize) -> bool;
}

/// Most programs never read their events. Those that do are told first, so that a thousand others
/// do not delay them.
#[derive(Default)]
pub struct Subscribers {
    /// These contexts had read all earlier events when they were last looked at.
    readers: BTreeMap<ContextKey, Queue>,
    others: BTreeMap<ContextKey, Queue>,
    /// Events dropped for contexts that have closed since.
    dropped: u64,
}

impl Subscribers {
    pub fn len(&self) -> usize {
        self.readers.len() + self.others.len()
    }

    pub fn connections(&self) -> impl Iterator<Item = ConnectionId> {
        self.readers.keys().chain(self.others.keys()).map(|(connection, _)| *connection)
    }

    pub fn dropped(&self) -> u64 {
        self.dropped
            + self.readers.values().chain(self.others.values()).map(Queue::dropped).sum::<u64>()
    }

    pub fn add(&mut self, key: ContextKey, sink: Box<dyn EventSink>) {
        self.readers.insert(key, EventQueue::new(sink));
    }

    pub fn remove(&mut self, key: ContextKey) {
        let queue = self.readers.remove(&key).or_else(|| self.others.remove(&key));
        let dropped = queue.map_or(0, |queue| queue.dropped());
        if dropped > 0 {
            tracing::warn!("a context that did not read its events missed {dropped} of them");
        }
        self.dropped += dropped;
    }

    pub fn absorb(&mut self, other: Self) {
        self.others.extend(other.readers.into_iter().chain(other.others));
    }

    /// A context's socket has room again.
    pub fn flush(&mut self, key: ContextKey) {
        if let Some(queue) = self.readers.get_mut(&key).or_else(|| self.others.get_mut(&key)) {
            queue.flush();
        }
    }

    pub fn send_to(
        &mut self,
        key: ContextKey,
        kinds: impl Iterator<Item = EventKind>,
        element: u64,
    ) {
        if let Some(queue) = self.readers.get_mut(&key).or_else(|| self.others.get_mut(&key)) {
            kinds.for_each(|kind| queue.push(kind, element));
        }
    }

    pub fn send(&mut self, kinds: impl Iterator<Item = EventKind> + Clone, element: u64) {
        let count = kinds.clone().count();
        if count == 0 {
            return;
        }
        let send = |queue: &mut Queue| kinds.clone().for_each(|kind| queue.push(kind, element));
        // The kernel wakes a reader on this CPU, in the belief that the writer is done.
        for (told, queue) in (1usize..).zip(self.readers.values_mut()) {
            send(queue);
            if told.is_power_of_two() {
                std::thread::yield_now();
            }
        }
        self.others.values_mut().for_each(send);
        if self.len() > 1 {
            let keeps_up = |queue: &Queue| queue.socket().has_at_most(count);
            let all = std::mem::take(&mut self.readers)
                .into_iter()
                .chain(std::mem::take(&mut self.others));
            (self.readers, self.others) = all.partition(|(_, queue)| keeps_up(queue));
        }
    }
}
