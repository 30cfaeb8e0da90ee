//! The blocks of QP numbers that nobody owns.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};

use uhca_control::directory::Block;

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

    pub fn take(&mut self) -> Option<Block> {
        self.0.pop_front()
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
        let first = free.take().unwrap();
        free.give_back(first);
        let mut order: Vec<_> = std::iter::from_fn(|| free.take()).collect();
        assert_eq!(order.last(), Some(&first));
        assert!(!order.is_sorted());
        order.sort();
        assert!(order.into_iter().eq(Block::ASSIGNABLE.map(Block)));
    }
}
