//! The numbers in keys: unpredictable, and not repeated before all others have been used.

use std::hash::{BuildHasher, RandomState};

#[derive(Debug, Default)]
pub(super) struct Numbering {
    secret: RandomState,
    count: u64,
}

impl Numbering {
    /// The next key. Its upper 24 bits are a keyed permutation (a Feistel network) of a counter.
    pub fn next(&mut self) -> u32 {
        self.count += 1;
        let mut left = self.count as u32 >> 12 & 0xfff;
        let mut right = self.count as u32 & 0xfff;
        for round in 0..6u8 {
            let mixed = left ^ self.secret.hash_one((round, right)) as u32 & 0xfff;
            left = right;
            right = mixed;
        }
        left << 20 | right << 8 | u32::from(self.secret.hash_one(self.count) as u8)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_index_comes_twice() {
        let mut numbering = Numbering::default();
        let seen: rustc_hash::FxHashSet<_> = (0..50_000).map(|_| numbering.next() >> 8).collect();
        assert_eq!(seen.len(), 50_000);
    }
}
