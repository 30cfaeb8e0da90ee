//! The contexts that hear of one device's events.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::rc::Rc;

use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, send};
use uhca_control::event::EventKind;
use uhca_control::message::ContextId;
use uhca_link::queue::EventQueue;

use crate::client_fd::ClientFd;
use crate::connection::ConnectionId;
use crate::process;
use crate::watch::{Wake, Watched, Watcher};

pub type Key = (ConnectionId, ContextId);
pub type Queue = EventQueue<EventSocket>;

/// More than the kernel charges a socket for one record.
const RECORD_CHARGE: usize = 1500;

/// The daemon's end of a context's `async_fd`. It is no pipe, because the reader of a pipe can hold
/// its lock for as long as it likes.
pub struct EventSocket {
    socket: Rc<ClientFd>,
    watcher: Watcher,
    wake: Wake,
    /// Only while the socket is full, or each read of the program would wake the daemon.
    room: Option<Watched<Rc<ClientFd>>>,
}

impl EventSocket {
    pub fn new(socket: ClientFd, watcher: &Watcher, wake: Wake) -> Self {
        Self { socket: Rc::new(socket), watcher: watcher.clone(), wake, room: None }
    }
}

impl Write for EventSocket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
        let sent = send(self.socket.as_fd().as_raw_fd(), bytes, flags);
        if sent != Err(Errno::EAGAIN) {
            self.room = None;
        } else if self.room.is_none() {
            self.room = Some(self.watcher.watch(self.socket.clone(), self.wake)?);
        }
        Ok(sent?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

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

    /// A context's socket has room again.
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
                process::unread_bytes(queue.socket().socket.as_fd()) <= count * RECORD_CHARGE
            };
            let all = std::mem::take(&mut self.attentive)
                .into_iter()
                .chain(std::mem::take(&mut self.others));
            (self.attentive, self.others) = all.partition(|(_, queue)| keeps_up(queue));
        }
    }
}
