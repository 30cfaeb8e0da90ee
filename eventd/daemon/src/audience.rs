//! The contexts that hear of one device's events.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::AsFd;

use uhca_control::event::{EventKind, EventRecord};
use uhca_control::message::ContextId;
use uhca_link::queue::EventQueue;

use crate::connection::ConnectionId;
use crate::process;
use crate::watch::Watched;

pub type Key = (ConnectionId, ContextId);
pub type Queue = EventQueue<Watched<File>>;

/// Most programs never read their events. Those that do are told first, so that a thousand others
/// do not delay them.
#[derive(Default)]
pub struct Audience {
    /// Those that had read all earlier events when last looked at, and the others.
    attentive: BTreeMap<Key, Queue>,
    others: BTreeMap<Key, Queue>,
    /// Events dropped for contexts that have closed since.
    dropped: u64,
}

impl Audience {
    pub fn len(&self) -> usize {
        self.attentive.len() + self.others.len()
    }

    pub fn keys(&self) -> impl Iterator<Item = Key> {
        self.attentive.keys().chain(self.others.keys()).copied()
    }

    pub fn dropped(&self) -> u64 {
        self.dropped
            + self.attentive.values().chain(self.others.values()).map(Queue::dropped).sum::<u64>()
    }

    pub fn join(&mut self, key: Key, queue: Queue) {
        self.attentive.insert(key, queue);
    }

    pub fn leave(&mut self, key: Key) {
        let queue = self.attentive.remove(&key).or_else(|| self.others.remove(&key));
        let dropped = queue.map_or(0, |queue| queue.dropped());
        if dropped > 0 {
            tracing::warn!("a context that did not read its events missed {dropped} of them");
        }
        self.dropped += dropped;
    }

    pub fn absorb(&mut self, other: Self) {
        self.others.extend(other.attentive.into_iter().chain(other.others));
    }

    /// A context's pipe has room again.
    pub fn flush(&mut self, key: Key) {
        if let Some(queue) = self.attentive.get_mut(&key).or_else(|| self.others.get_mut(&key)) {
            queue.flush();
        }
    }

    pub fn tell_one(&mut self, key: Key, kinds: impl Iterator<Item = EventKind>, element: u64) {
        if let Some(queue) = self.attentive.get_mut(&key).or_else(|| self.others.get_mut(&key)) {
            kinds.for_each(|kind| queue.push(kind, element));
        }
    }

    pub fn tell(&mut self, kinds: impl Iterator<Item = EventKind> + Clone, element: u64) {
        let count = kinds.clone().count();
        if count == 0 {
            return;
        }
        let tell = |queue: &mut Queue| kinds.clone().for_each(|kind| queue.push(kind, element));
        // The kernel wakes a reader on this CPU, in the belief that the writer is done.
        for (told, queue) in (1usize..).zip(self.attentive.values_mut()) {
            tell(queue);
            if told.is_power_of_two() {
                std::thread::yield_now();
            }
        }
        self.others.values_mut().for_each(tell);
        if self.len() > 1 {
            let keeps_up = |queue: &Queue| {
                process::unread_bytes(queue.pipe().as_fd()) <= count * size_of::<EventRecord>()
            };
            let all = std::mem::take(&mut self.attentive)
                .into_iter()
                .chain(std::mem::take(&mut self.others));
            (self.attentive, self.others) = all.partition(|(_, queue)| keeps_up(queue));
        }
    }
}
