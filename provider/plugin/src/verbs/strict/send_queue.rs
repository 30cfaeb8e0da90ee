//! A send queue as hardware's providers keep it: only a polled completion frees slots.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;

use uhca_engine::{Error, Opcode};

use super::report::{Misuse, Subject, Verdict};
use super::site::Site;

/// A send request that has been posted.
pub struct Posted {
    pub qp: Arc<Subject>,
    pub id: u64,
    pub opcode: Opcode,
    pub is_signalled: bool,
    pub site: Site,
}

impl fmt::Display for Posted {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let opcode = match self.opcode {
            Opcode::Send(_) | Opcode::Datagram { .. } => "send",
            Opcode::Write { .. } => "RDMA write",
            Opcode::Read(_) => "RDMA read",
            Opcode::Atomic(..) => "atomic",
            Opcode::AtomicWrite(_) => "atomic write",
            Opcode::Flush { .. } => "flush",
            Opcode::Bind(_) => "bind",
            Opcode::Invalidate(_) => "invalidate",
        };
        write!(out, "request {:#x} ({opcode})", self.id)
    }
}

/// Names a watched buffer by its address and a serial number.
pub type BufferId = (usize, u64);

pub struct Slot {
    pub request: Arc<Posted>,
    pub buffers: Vec<BufferId>,
}

pub struct SendQueue {
    pub qp: Arc<Subject>,
    /// The address of the QP's shard.
    pub shard: usize,
    capacity: usize,
    slots: VecDeque<Slot>,
    /// The buffers that the device has yet to read, in order, each with the id of its request.
    unread: VecDeque<(u64, BufferId)>,
}

impl SendQueue {
    pub fn new(qp: Arc<Subject>, shard: usize, capacity: usize) -> Self {
        Self { qp, shard, capacity, slots: VecDeque::new(), unread: VecDeque::new() }
    }

    /// Whether `count` requests fit, of which `first` comes first. A full queue is how some programs
    /// pace themselves, so it is a misuse only if no completion is going to free a slot.
    pub fn check_room(&self, first: &Posted, count: usize) -> Verdict<Result<(), Error>> {
        let used = self.slots.len();
        if used + count <= self.capacity {
            return Ok(Ok(()));
        }
        if count > self.capacity || self.slots.iter().any(|slot| slot.request.is_signalled) {
            return Ok(Err(Error::Full("the send queue is full until a completion is polled")));
        }
        let detail = format!(
            ", {first}: {used} of {} slots are taken, and only the polled completion of a \
             signalled request frees any",
            self.capacity
        );
        let misuse = Misuse::new("a send queue is full of unsignalled requests", &self.qp, detail);
        Err(misuse.at("posted", first.site).at("QP created", self.qp.made_at))
    }

    pub fn push(&mut self, slot: Slot) {
        self.unread.extend(slot.buffers.iter().map(|&buffer| (slot.request.id, buffer)));
        self.slots.push_back(slot);
    }

    /// The oldest request with this id.
    pub fn find(&self, id: u64) -> Option<&Posted> {
        self.slots.iter().map(|slot| &*slot.request).find(|request| request.id == id)
    }

    /// Gives the buffers that have their turn when the device reads `address` for request `id`.
    pub fn read(&mut self, id: u64, address: usize) -> Vec<BufferId> {
        let found = self.unread.iter().position(|&(it, (start, _))| it == id && start == address);
        self.unread.drain(..found.map_or(0, |index| index + 1)).map(|(_, it)| it).collect()
    }

    /// Frees the slots up to that of the signalled request `id`.
    pub fn retire(&mut self, id: u64) -> Vec<Slot> {
        let is_it = |slot: &Slot| slot.request.is_signalled && slot.request.id == id;
        let count = self.slots.iter().position(is_it).map_or(0, |index| index + 1);
        let retired: Vec<_> = self.slots.drain(..count).collect();
        for buffer in retired.iter().flat_map(|slot| &slot.buffers) {
            if self.unread.front().is_some_and(|(_, first)| first == buffer) {
                self.unread.pop_front();
            }
        }
        retired
    }

    /// Frees all slots, and gives their buffers.
    pub fn clear(&mut self) -> impl Iterator<Item = BufferId> {
        self.unread.clear();
        self.slots.drain(..).flat_map(|slot| slot.buffers)
    }
}
