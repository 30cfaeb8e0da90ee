//! The buffers of send requests, which must not change while the device may read them.
//!
//! Each has a checksum from when it was posted. That is compared when the device reads the buffer,
//! and again just before the program can first know that the message has arrived. A completion
//! tells it so, but so may anything that comes from a peer, and programs rely on that.
//!
//! A buffer that the device itself writes to is no longer watched. Benchmarks send from the buffer
//! that they receive into, and do not mind what they send.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use uhca_hal::{Memory, Registered, memory};

use super::report::{Misuse, Verdict};
use super::send_queue::{BufferId, Posted};

/// A checksum is made of so many bytes at a time.
const CHUNK: usize = 64 * 1024;

struct Buffer {
    memory: Registered,
    checksum: u32,
    request: Arc<Posted>,
    entry: usize,
}

#[derive(Default)]
pub struct Buffers {
    watched: BTreeMap<BufferId, Buffer>,
    /// The watched ones that the device has read.
    sent: BTreeSet<BufferId>,
    /// No watched buffer is longer.
    longest: usize,
    serial: u64,
    scratch: Vec<u8>,
}

pub fn addresses(memory: &Memory) -> Range<usize> {
    memory.address()..memory.address() + memory.len()
}

pub fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}

/// Gives none for memory that cannot be read, as that of an on-demand region may be.
fn checksum(mut rest: Memory, scratch: &mut Vec<u8>) -> Option<u32> {
    scratch.resize(CHUNK, 0);
    let mut hasher = crc32fast::Hasher::new();
    while !rest.is_empty() {
        let (chunk, after) = rest.split(CHUNK);
        memory::copy(&[Memory::of_mut(scratch)], &[chunk.guarded()]).ok()?;
        hasher.update(&scratch[..chunk.len()]);
        rest = after;
    }
    Some(hasher.finalize())
}

impl Buffers {
    pub fn watch(&mut self, request: &Arc<Posted>, entry: usize, at: Memory) -> Option<BufferId> {
        if at.is_null() {
            return None;
        }
        let checksum = checksum(at, &mut self.scratch)?;
        let memory = at.as_registered()?;
        self.longest = if self.watched.is_empty() { at.len() } else { self.longest.max(at.len()) };
        self.serial += 1;
        let id = (at.address(), self.serial);
        self.watched.insert(id, Buffer { memory, checksum, request: request.clone(), entry });
        Some(id)
    }

    fn verify(&mut self, id: BufferId) -> Verdict {
        let Some(buffer) = self.watched.get(&id) else { return Ok(()) };
        let Buffer { request, entry, .. } = buffer;
        let memory = buffer.memory.memory();
        let headline = if memory.first_given_up().is_some() {
            "a send buffer was freed or unmapped after it was posted"
        } else if checksum(memory, &mut self.scratch).is_some_and(|now| now != buffer.checksum) {
            "a send buffer changed after it was posted"
        } else {
            return Ok(());
        };
        let Range { start, end } = addresses(&memory);
        let detail = format!(
            ", {request}, entry {entry}: {start:#x}..{end:#x} is the device's until a completion \
             is polled"
        );
        Err(Misuse::new(headline, &request.qp, detail).at("posted", request.site))
    }

    /// The device is about to read the buffer.
    pub fn on_read(&mut self, id: BufferId) -> Verdict {
        if self.watched.contains_key(&id) {
            self.sent.insert(id);
        }
        self.verify(id)
    }

    /// The program is about to get the buffer back.
    pub fn release(&mut self, id: BufferId) -> Verdict {
        self.verify(id)?;
        self.forget(id);
        Ok(())
    }

    /// The program is about to hear from a peer, which may have got all that was sent so far.
    pub fn release_sent(&mut self) -> Verdict {
        std::mem::take(&mut self.sent).into_iter().try_for_each(|id| self.release(id))
    }

    pub fn forget(&mut self, id: BufferId) {
        self.watched.remove(&id);
        self.sent.remove(&id);
    }

    /// Stops watching the buffers that overlap `range` and pass `test`.
    pub fn forget_within(&mut self, range: &Range<usize>, test: impl Fn(&Memory) -> bool) {
        let near = (range.start.saturating_sub(self.longest), 0)..(range.end, 0);
        let is_hit = |memory: Memory| overlap(&addresses(&memory), range) && test(&memory);
        let hits = self.watched.range(near).filter(|(_, buffer)| is_hit(buffer.memory.memory()));
        for id in hits.map(|(id, _)| *id).collect::<Vec<_>>() {
            self.forget(id);
        }
    }
}
