//! The blocks of QP numbers that nobody owns.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};

use uhca_pages::directory::Block;

/// Gives blocks out in an order that cannot be guessed, and a returned one as late as possible,
/// so that a packet for a QP that is gone is unlikely to find a new one of its number.
pub struct FreeBlocks(VecDeque<Block>);

impl FreeBlocks {
    pub fn new() -> Self {
        let mut blocks: Vec<_> = Block::ASSIGNABLE.map(Block).collect();
        let secret = RandomState::new();
        blocks.sort_by_cached_key(|block| secret.hash_one(block));
        Self(blocks.into())
    }

    /// Moves the blocks that are late to the end of the order.
    pub fn defer(&mut self, is_late: impl Fn(&Block) -> bool) {
        self.0.make_contiguous().sort_by_key(is_late);
    }

    /// Takes this block, if it is free.
    pub fn take_this(&mut self, block: Block) -> bool {
        self.0.iter().rposition(|&free| free == block).and_then(|it| self.0.remove(it)).is_some()
    }

    /// Takes the next block that is available.
    pub fn take(&mut self, is_available: impl Fn(Block) -> bool) -> Option<Block> {
        self.0.iter().position(|&free| is_available(free)).and_then(|it| self.0.remove(it))
    }

    pub fn give_back(&mut self, block: Block) {
        self.0.push_back(block);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_other_block_is_used_before_a_returned_one() {
        let mut free = FreeBlocks::new();
        let first = free.take(|_| true).unwrap();
        free.give_back(first);
        let mut order: Vec<_> = std::iter::from_fn(|| free.take(|_| true)).collect();
        assert_eq!(order.last(), Some(&first));
        assert!(!order.is_sorted());
        order.sort();
        assert!(order.into_iter().eq(Block::ASSIGNABLE.map(Block)));
    }
}
