//! The QP numbers of one endpoint.

use std::collections::VecDeque;

use uhca_pages::directory::Block;
use uhca_wire::Qpn;

/// A number is used again only after so many others, lest a late packet reach its new owner.
const REUSE_DISTANCE: usize = 1024;

#[derive(Debug, Default)]
pub struct QpnPool {
    free: VecDeque<Qpn>,
}

impl QpnPool {
    /// The next number. `more` is asked for a block when those at hand run low.
    pub fn take<E>(&mut self, more: impl FnOnce() -> Result<Block, E>) -> Result<Qpn, E> {
        if self.free.len() <= REUSE_DISTANCE {
            let first = more()?.first_qpn();
            let start = uhca_sys::random() as u32;
            for index in (0..Block::LEN).rev() {
                self.free.push_front(Qpn::new(first + start.wrapping_add(index) % Block::LEN));
            }
        }
        Ok(self.free.pop_front().unwrap_or_default())
    }

    /// With no memory to note it in, the number stays out of use.
    pub fn give_back(&mut self, number: Qpn) {
        if self.free.len() < self.free.capacity() || self.free.try_reserve(1).is_ok() {
            self.free.push_back(number);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn numbers_in_use_are_distinct_and_churn_needs_no_new_block() {
        let (mut numbers, mut blocks) = (QpnPool::default(), 0);
        let mut take = |numbers: &mut QpnPool| {
            let more = || {
                blocks += 1;
                Ok::<_, ()>(Block(blocks))
            };
            numbers.take(more).unwrap()
        };
        let held: HashSet<_> = (0..10_000).map(|_| take(&mut numbers)).collect();
        assert_eq!(held.len(), 10_000);
        let mut recent = VecDeque::new();
        for _ in 0..5000 {
            let number = take(&mut numbers);
            assert!(!held.contains(&number) && !recent.contains(&number));
            numbers.give_back(number);
            recent.push_front(number);
            recent.truncate(REUSE_DISTANCE);
        }
        assert_eq!(blocks, 3);
    }
}
