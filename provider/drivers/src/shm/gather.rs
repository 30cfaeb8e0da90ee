//! The two lists of one system call that does many transfers.
//!
//! The kernel pins each of the peer's ranges by itself, which takes far longer than a short copy. So
//! transfers that follow each other share a range, and so do reads with a short gap between them.

use smallvec::SmallVec;
use uhca_hal::Memory;
use uhca_hal::memory::{self, MOST_PIECES, OnStack};
use uhca_pages::link::RANGES;

pub struct Gather<'a> {
    /// Each is an address in the peer, and a length.
    pub ranges: SmallVec<[[u64; 2]; RANGES]>,
    pub local: OnStack<Memory<'a>>,
    /// For each transfer, the bytes that must have moved for it to be whole.
    ends: SmallVec<[usize; RANGES]>,
    /// Reads put the gaps here. Writes have none, since they must leave a gap alone.
    scratch: Option<Memory<'a>>,
}

impl<'a> Gather<'a> {
    pub const LONGEST_GAP: usize = 512;

    pub fn new(scratch: Option<Memory<'a>>) -> Self {
        Self { ranges: SmallVec::new(), local: SmallVec::new(), ends: SmallVec::new(), scratch }
    }

    /// Adds a transfer, and returns whether there was room for it.
    #[inline]
    pub fn add(&mut self, address: u64, local: &[Memory<'a>]) -> bool {
        // One piece may be a gap, and one is for the peer's cookie.
        if self.ends.len() == RANGES || self.local.len() + local.len() + 2 > MOST_PIECES {
            return false;
        }
        let mut len = memory::total(local);
        let scratch = self.scratch.unwrap_or(Memory::of(&[]));
        let gap_after = |[start, len]: [u64; 2]| {
            scratch.get(0, usize::try_from(address.checked_sub(start.checked_add(len)?)?).ok()?)
        };
        if let Some(last) = self.ranges.last_mut()
            && let Some(gap) = gap_after(*last)
        {
            len += gap.len();
            last[1] += len as u64;
            self.local.extend(Some(gap).filter(|gap| !gap.is_empty()));
        } else {
            self.ranges.push([address, len as u64]);
        }
        self.local.extend_from_slice(local);
        self.ends.push(self.ends.last().unwrap_or(&0) + len);
        true
    }

    /// How many transfers are whole once so many bytes have moved.
    pub fn transfers_within(&self, bytes: usize) -> usize {
        self.ends.partition_point(|&end| end <= bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gathered<'a>(scratch: Option<Memory<'a>>) -> Gather<'a> {
        let mut gather = Gather::new(scratch);
        for address in [100, 108, 164, 164, 1000] {
            assert!(gather.add(address, &[Memory::of(&[0; 8])]));
        }
        gather
    }

    #[test]
    fn only_reads_span_a_gap_and_neither_joins_what_overlaps() {
        let writes = gathered(None);
        assert_eq!(*writes.ranges, [[100, 16], [164, 8], [164, 8], [1000, 8]]);
        let reads = gathered(Some(Memory::leak(Gather::LONGEST_GAP)));
        assert_eq!(*reads.ranges, [[100, 72], [164, 8], [1000, 8]]);
        assert_eq!(memory::total(&reads.local), 88);
        assert_eq!([0, 71, 72, 88].map(|bytes| reads.transfers_within(bytes)), [0, 2, 3, 5]);
    }
}
