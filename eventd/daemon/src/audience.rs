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

struct Member {
    queue: Queue,
    /// Whether it had read all earlier events when last looked at.
    attentive: bool,
}

/// Most programs never read their events. Those that do are told first, so that a thousand others
/// do not delay them.
#[derive(Default)]
pub struct Audience {
    members: BTreeMap<Key, Member>,
    /// Events dropped for contexts that have closed since.
    dropped: u64,
}

impl Audience {
    pub fn len(&self) -> usize {
        self.members.len()
    }

    pub fn keys(&self) -> impl Iterator<Item = Key> {
        self.members.keys().copied()
    }

    pub fn dropped(&self) -> u64 {
        self.dropped + self.members.values().map(|member| member.queue.dropped()).sum::<u64>()
    }

    pub fn join(&mut self, key: Key, queue: Queue) {
        self.members.insert(key, Member { queue, attentive: true });
    }

    pub fn leave(&mut self, key: Key) {
        let dropped = self.members.remove(&key).map_or(0, |member| member.queue.dropped());
        if dropped > 0 {
            tracing::warn!("a context that did not read its events missed {dropped} of them");
        }
        self.dropped += dropped;
    }

    pub fn absorb(&mut self, mut other: Self) {
        self.members.append(&mut other.members);
    }

    /// A context's pipe has room again.
    pub fn flush(&mut self, key: Key) {
        if let Some(member) = self.members.get_mut(&key) {
            member.queue.flush();
        }
    }

    pub fn tell(&mut self, kinds: impl Iterator<Item = EventKind> + Clone, element: u64) {
        let count = kinds.clone().count();
        if count == 0 {
            return;
        }
        for attentive in [true, false] {
            for member in self.members.values_mut().filter(|member| member.attentive == attentive) {
                kinds.clone().for_each(|kind| member.queue.push(kind, element));
            }
            // The kernel wakes a reader on this CPU, in the belief that the writer is done.
            std::thread::yield_now();
        }
        if self.members.len() > 1 {
            for member in self.members.values_mut() {
                let unread = process::unread_bytes(member.queue.pipe().as_fd());
                member.attentive = unread <= count * size_of::<EventRecord>();
            }
        }
    }
}
