//! The page that two endpoints share: a ring in each direction.
//!
//! A ring is an array of slots and a data area. A slot holds one burst's headers, and its payload
//! too if that fits; a larger payload lies in the data area, at a place that both sides work out
//! from the lengths so far. The first word of a slot is written last and carries the slot's
//! sequence number, so a small message reaches its reader in one cache line.

use std::sync::atomic::AtomicU64;

pub const SLOTS: usize = 512;
pub const SLOT_WORDS: usize = 16;
pub const DATA_BYTES: usize = 512 * 1024;
/// The most payload behind one slot.
pub const MAX_BURST: usize = 64 * 1024;

/// The receipts of a ring. The QPs of one block of numbers have one each.
const RECEIPTS: usize = 4096;
const RECEIPT_WORDS: usize = 4;

/// The regions that one side can have granted at a time.
pub const GRANTS: usize = 32;

/// The most ranges of the peer's memory in one system call.
pub const RANGES: usize = 32;

/// Words that different sides write lie this far apart: two cache lines, which CPUs fetch in pairs.
const APART: usize = 16;
const CONTROL_BLOCK_WORDS: usize = (7 + GRANTS) * APART;
const CONTROL_BLOCKS: usize = 16 * APART;
const HEAD_WORDS: usize = (CONTROL_BLOCKS + 2 * CONTROL_BLOCK_WORDS).next_multiple_of(512);
/// The data area starts well inside a page, since programs' buffers mostly start near a page's start.
/// On AMD's Zen 3, `rep movsb` is ten times slower if its target is 1 to 31 bytes further into a page.
const DATA: usize = SLOTS * SLOT_WORDS + 17 * 8;
const RING_WORDS: usize = (DATA + DATA_BYTES / 8 + RECEIPTS * RECEIPT_WORDS).next_multiple_of(512);

/// The size of a link's page.
pub const WORDS: usize = HEAD_WORDS + 2 * RING_WORDS;

/// With all sizes in the types, the compiler drops the checks of every index after the first.
#[inline(always)]
fn part<const N: usize>(words: &[AtomicU64], at: usize) -> &[AtomicU64; N] {
    words[at..].first_chunk().expect("a place inside the page")
}

/// One end of a link.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Creator,
    Acceptor,
}

impl Side {
    pub fn other(self) -> Self {
        match self {
            Self::Creator => Self::Acceptor,
            Self::Acceptor => Self::Creator,
        }
    }
}

/// Not zero once that side has closed the link.
pub fn hung_up(page: &[AtomicU64], side: Side) -> &AtomicU64 {
    &page[1 + side as usize]
}

/// A view of the ring that one side writes.
#[derive(Clone, Copy)]
pub struct Ring<'a> {
    /// The slots (low half) and data bytes (high half) that the reader is done with. Both wrap.
    pub consumed: &'a AtomicU64,
    /// Not zero while the reader wants its doorbell rung for the next slot.
    pub reader_asleep: &'a AtomicU64,
    /// Not zero while the writer wants its doorbell rung when there is more room.
    pub writer_asleep: &'a AtomicU64,
    /// One more than the CPU on which the writer last waited.
    pub writer_cpu: &'a AtomicU64,
    slots: &'a [AtomicU64; SLOTS * SLOT_WORDS],
    pub data: &'a [AtomicU64; DATA_BYTES / 8],
    receipts: &'a [AtomicU64; RECEIPTS * RECEIPT_WORDS],
}

impl<'a> Ring<'a> {
    #[inline(always)]
    pub fn new(page: &'a [AtomicU64], writer: Side) -> Self {
        let page = part::<WORDS>(page, 0);
        let control = &page[APART + writer as usize * 4 * APART..];
        let start = HEAD_WORDS + writer as usize * RING_WORDS;
        let slots = part(page, start);
        let data = part(page, start + DATA);
        let consumed = &control[0];
        let reader_asleep = &control[APART];
        let writer_asleep = &control[2 * APART];
        let writer_cpu = &control[3 * APART];
        let receipts = part(page, start + DATA + DATA_BYTES / 8);
        Self { consumed, reader_asleep, writer_asleep, writer_cpu, slots, data, receipts }
    }

    /// Where the reader's QP `qpn` says how far it has come: both QP numbers, the receipt, and the
    /// number of the slot that it was left for.
    #[inline(always)]
    pub fn receipt(&self, qpn: u32) -> &'a [AtomicU64; 3] {
        part(self.receipts, qpn as usize % RECEIPTS * RECEIPT_WORDS)
    }

    /// The slot that the writer fills after `count` others.
    #[inline(always)]
    pub fn slot(&self, count: u32) -> &'a [AtomicU64; SLOT_WORDS] {
        part(self.slots, count as usize % SLOTS * SLOT_WORDS)
    }
}

/// A view of what one side says about direct access to memory. Both sides are of one user.
#[derive(Clone, Copy)]
pub struct ControlBlock<'a>(&'a [AtomicU64; CONTROL_BLOCK_WORDS]);

impl<'a> ControlBlock<'a> {
    #[inline]
    pub fn new(page: &'a [AtomicU64], side: Side) -> Self {
        Self(part(part::<WORDS>(page, 0), CONTROL_BLOCKS + side as usize * CONTROL_BLOCK_WORDS))
    }

    #[inline]
    fn words<const N: usize>(self, at: usize) -> &'a [AtomicU64; N] {
        part(self.0, at)
    }

    /// Zero unless this side lets the other reach its memory.
    pub fn pid(self) -> &'a AtomicU64 {
        &self.0[0]
    }

    /// The address of a page that only this process has.
    pub fn cookie(self) -> &'a AtomicU64 {
        &self.0[1]
    }

    /// Not zero if this side can fetch a payload from the other's memory.
    #[inline]
    pub fn borrows(self) -> &'a AtomicU64 {
        &self.0[2]
    }

    /// The namespace in which `pid` names this process, or zero.
    pub fn pid_namespace(self) -> &'a AtomicU64 {
        &self.0[3]
    }

    /// The thread of this side that is accessing the other's memory, or zero.
    #[inline]
    pub fn busy(self) -> &'a AtomicU64 {
        &self.0[APART]
    }

    /// The `iovec`s that the busy thread hands to the kernel. The first is for the peer's cookie.
    #[inline]
    pub fn ranges(self) -> &'a [AtomicU64; 2 + 2 * RANGES] {
        self.words(APART + 1)
    }

    /// A part of a fetch that the other side may do: its state, source, target and length.
    #[inline]
    pub fn shared_copy(self) -> &'a [AtomicU64; 4] {
        self.words(6 * APART)
    }

    /// A grant: its validity word, and then the words that say which region the other side may
    /// access, and how.
    #[inline]
    pub fn grant(self, index: usize) -> &'a [AtomicU64; 12] {
        self.words((7 + index) * APART)
    }
}
