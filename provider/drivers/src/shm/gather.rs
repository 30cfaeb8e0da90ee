//! The peer's ranges in one system call that does many transfers.
//!
//! The kernel pins each range by itself, which takes far longer than a short copy. So transfers that
//! follow each other share a range, and so may reads with a short gap between them.

use smallvec::SmallVec;
use uhca_hal::direct::MAX_BATCH;
use uhca_pages::link::RANGES;

pub struct Gather {
    /// Each is an address in the peer, and a length.
    pub ranges: SmallVec<[[u64; 2]; RANGES]>,
    /// For each transfer, the bytes that must have moved for it to be whole.
    pub ends: SmallVec<[usize; MAX_BATCH]>,
    longest_gap: u64,
    most_bytes: usize,
}

impl Gather {
    pub fn new(longest_gap: u64, most_bytes: usize) -> Self {
        Self { ranges: SmallVec::new(), ends: SmallVec::new(), longest_gap, most_bytes }
    }

    /// The bytes in all ranges.
    #[inline]
    pub fn len(&self) -> usize {
        self.ends.last().copied().unwrap_or(0)
    }

    /// Adds a transfer, and returns whether there was room for it.
    #[inline]
    pub fn add(&mut self, address: u64, len: usize) -> bool {
        let gap_after = |&[start, len]: &[u64; 2]| address.checked_sub(start.checked_add(len)?);
        let gap = self.ranges.last().and_then(gap_after).filter(|gap| *gap <= self.longest_gap);
        let added = gap.unwrap_or(0) + len as u64;
        let end = self.len() + added as usize;
        if end > self.most_bytes || gap.is_none() && self.ranges.len() == RANGES {
            return false;
        }
        match self.ranges.last_mut().filter(|_| gap.is_some()) {
            Some(last) => last[1] += added,
            None => self.ranges.push([address, added]),
        }
        self.ends.push(end);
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

    fn gathered(longest_gap: u64) -> Gather {
        let mut gather = Gather::new(longest_gap, 100);
        for address in [100, 108, 164, 164, 1000] {
            assert!(gather.add(address, 8));
        }
        gather
    }

    #[test]
    fn a_range_spans_only_a_short_gap_and_never_joins_what_overlaps() {
        assert_eq!(*gathered(0).ranges, [[100, 16], [164, 8], [164, 8], [1000, 8]]);
        let mut reads = gathered(512);
        assert_eq!(*reads.ranges, [[100, 72], [164, 8], [1000, 8]]);
        assert!(!reads.add(1016, 8) && reads.len() == 88);
        assert_eq!([0, 71, 72, 88].map(|bytes| reads.transfers_within(bytes)), [0, 2, 3, 5]);
    }
}
