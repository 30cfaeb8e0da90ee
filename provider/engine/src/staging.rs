//! A buffer through which many short accesses of a peer share one guarded copy.
//!
//! The memory that a peer names is reached only through the kernel, and the system call takes far
//! longer than copying a short payload twice.

use uhca_hal::memory::{self, MOST_PIECES, OnStack};
use uhca_hal::{Fault, Memory, Registered};
use uhca_wire::{Psn, Qpn, Reth};

/// The longest payload that is staged.
pub const MAX_STAGED: usize = 8 * 1024;
const CAPACITY: usize = 128 * 1024;
const PAGE: usize = 4096;
/// Where in a page the buffer starts: far from where a [ring's data](uhca_pages::link) does.
const SKEW: usize = 34 * 64;

/// A write that has passed its checks, and whose payload is in the buffer.
#[derive(Clone, Copy)]
pub struct StagedWrite {
    pub psn: Psn,
    pub reth: Reth,
    pub target: Registered,
}

#[derive(Default)]
pub struct Staging {
    bytes: Vec<u8>,
    /// The buffer is `bytes[start..]`.
    start: usize,
    used: usize,
    /// All are of one QP, in the order of their PSNs.
    writes: Vec<StagedWrite>,
    writer: Option<Qpn>,
    /// The pieces that `writes` land in.
    pieces: usize,
}

impl Staging {
    /// The QP whose writes have yet to land.
    #[inline(always)]
    pub fn writer(&self) -> Option<Qpn> {
        self.writer
    }

    /// Allocates the buffer when it is first needed, and says whether there is one.
    #[inline]
    fn is_allocated(&mut self) -> bool {
        if self.bytes.is_empty()
            && !uhca_sys::heap::is_short()
            && self.writes.try_reserve(MOST_PIECES).is_ok()
            && self.bytes.try_reserve_exact(PAGE + CAPACITY).is_ok()
        {
            self.bytes.resize(PAGE + CAPACITY, 0);
            self.start = SKEW.wrapping_sub(self.bytes.as_ptr().addr()) % PAGE;
        }
        !self.bytes.is_empty()
    }

    /// Whether the writes must land before another is staged.
    #[inline(always)]
    pub fn is_full(&self) -> bool {
        self.used + MAX_STAGED > CAPACITY || self.pieces + 2 > MOST_PIECES
    }

    /// There must be no write of another QP. With `None`, nothing has happened.
    #[inline(always)]
    pub fn stage(&mut self, qpn: Qpn, write: StagedWrite, payload: Memory) -> Option<()> {
        if self.is_full() || !self.is_allocated() {
            return None;
        }
        let len = write.target.memory().len();
        memory::copy(
            &[Memory::of_mut(&mut self.bytes[self.start + self.used..][..len])],
            &[payload],
        )
        .ok()?;
        self.used += len;
        self.pieces += 1 + usize::from(len > 8);
        self.writes.push(write);
        self.writer = Some(qpn);
        Some(())
    }

    /// Copies the writes to their targets. After one that fails, the rest are dropped.
    pub fn land(&mut self) -> Result<(), (StagedWrite, Fault)> {
        let mut targets = OnStack::new();
        for write in &self.writes {
            let [body, tail] = write.target.memory().in_landing_order();
            if !body.is_empty() {
                targets.push(body);
            }
            targets.push(tail);
        }
        let mut rest = Memory::of(&self.bytes[self.start..][..self.used]);
        // The copy does not tell where it has failed, so then each write is made by itself.
        let outcome = memory::copy(&targets, &[rest]).or_else(|_| {
            self.writes.iter().try_for_each(|write| {
                let target = write.target.memory();
                let payload;
                (payload, rest) = rest.split(target.len());
                memory::copy(&target.in_landing_order(), &[payload])
                    .map_err(|fault| (*write, fault))
            })
        });
        self.writes.clear();
        self.writer = None;
        self.used = 0;
        self.pieces = 0;
        outcome
    }

    /// Reads as many of `sources` as fit, back to back, and gives their bytes and their number. It
    /// gives nothing if any cannot be read.
    pub fn gather(&mut self, sources: &[Memory]) -> Option<(&[u8], usize)> {
        let mut len = 0;
        let fits = |source: &&Memory| {
            len += source.len();
            len <= CAPACITY
        };
        let count = sources.iter().take_while(fits).count();
        if self.writer.is_some() || !self.is_allocated() {
            return None;
        }
        let bytes = &mut self.bytes[self.start..][..memory::total(&sources[..count])];
        memory::copy(&[Memory::of_mut(bytes)], &sources[..count]).ok()?;
        Some((bytes, count))
    }
}
