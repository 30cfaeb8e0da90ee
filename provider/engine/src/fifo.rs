//! The ring behind work queues and completion queues.
//!
//! Unlike a `VecDeque`, it builds an entry in its place and leaves it there. To move a WQE in and out
//! takes about as long as to send it.

use std::collections::TryReserveError;
use std::ops::{Index, IndexMut};

#[derive(Debug)]
pub(crate) struct Fifo<T> {
    /// The ring has the capacity of this, which fills up during the first lap.
    slots: Vec<T>,
    head: usize,
    len: usize,
}

impl<T> Default for Fifo<T> {
    fn default() -> Self {
        Self { slots: Vec::new(), head: 0, len: 0 }
    }
}

impl<T> Fifo<T> {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// How many more entries fit without an allocation.
    #[inline(always)]
    pub fn room(&self) -> usize {
        self.slots.capacity() - self.len
    }

    #[inline(always)]
    fn place(&self, index: usize) -> usize {
        let place = self.head + index;
        place.checked_sub(self.slots.capacity()).unwrap_or(place)
    }

    /// Leaves in `slots` only the entries, in their order.
    fn straighten(&mut self) {
        self.slots.rotate_left(std::mem::take(&mut self.head));
        self.slots.truncate(self.len);
    }

    #[cold]
    pub fn try_reserve(&mut self, room: usize) -> Result<(), TryReserveError> {
        self.straighten();
        self.slots.try_reserve(room)
    }

    /// There must be [room](Self::room).
    #[inline(always)]
    pub fn push_back(&mut self, entry: impl FnOnce() -> T) {
        assert!(self.room() > 0);
        let place = self.place(self.len);
        match self.slots.get_mut(place) {
            Some(slot) => *slot = entry(),
            None => self.slots.push(entry()),
        }
        self.len += 1;
    }

    #[inline(always)]
    pub fn front(&self) -> Option<&T> {
        self.slots.get(self.head).filter(|_| self.len > 0)
    }

    /// The entry is dropped when its slot is next used.
    #[inline(always)]
    pub fn pop_front(&mut self) -> Option<&mut T> {
        let head = self.head;
        self.len = self.len.checked_sub(1)?;
        // An empty ring starts again, so that it touches only the memory that it needs.
        self.head = if self.len == 0 { 0 } else { self.place(1) };
        self.slots.get_mut(head)
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        let (wrapped, front) = self.slots.split_at(self.head);
        front.iter().chain(wrapped).take(self.len)
    }

    pub fn retain(&mut self, keeps: impl FnMut(&T) -> bool) {
        self.straighten();
        self.slots.retain(keeps);
        self.len = self.slots.len();
    }
}

impl<T> Index<usize> for Fifo<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, index: usize) -> &T {
        assert!(index < self.len);
        &self.slots[self.place(index)]
    }
}

impl<T> IndexMut<usize> for Fifo<T> {
    #[inline(always)]
    fn index_mut(&mut self, index: usize) -> &mut T {
        assert!(index < self.len);
        let place = self.place(index);
        &mut self.slots[place]
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    #[test]
    fn it_holds_what_a_deque_would() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut fifo = Fifo::default();
            let mut model = VecDeque::new();
            for entry in 0..500 {
                match random.u8(..100) {
                    0 => {
                        fifo.retain(|entry| entry % 3 != 0);
                        model.retain(|entry| entry % 3 != 0);
                    }
                    1..48 => assert_eq!(fifo.pop_front().copied(), model.pop_front()),
                    _ => {
                        if fifo.room() == 0 {
                            fifo.try_reserve(random.usize(1..8)).unwrap();
                        }
                        fifo.push_back(|| entry);
                        model.push_back(entry);
                    }
                }
                assert!(fifo.iter().eq(&model) && fifo.front() == model.front());
                assert!((0..fifo.len()).map(|index| &fifo[index]).eq(&model));
            }
        }
    }
}
