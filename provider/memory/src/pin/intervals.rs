//! An interval tree that never calls `malloc`: a treap whose nodes know the last end below them.

#![forbid(unsafe_code)]

use std::cmp::Ordering;
use std::ops::{ControlFlow, Range};

use super::kernel::MappedVec;

/// The index of a node.
type NodeIndex = Option<u32>;

#[derive(Clone, Copy)]
struct Node<K, T> {
    start: K,
    end: K,
    /// The greatest end in the subtree.
    last_end: K,
    value: T,
    /// In a free node, this leads to the next free one.
    left: NodeIndex,
    right: NodeIndex,
}

/// Intervals may overlap. Those with one start are told apart by their values.
pub struct Intervals<K: Copy, T: Copy> {
    nodes: MappedVec<Node<K, T>>,
    root: NodeIndex,
    free: NodeIndex,
    len: usize,
}

impl<K: Copy, T: Copy> Default for Intervals<K, T> {
    fn default() -> Self {
        Self { nodes: MappedVec::default(), root: None, free: None, len: 0 }
    }
}

/// A hash of the index keeps the tree balanced, as a random priority would.
fn priority(index: u32) -> u64 {
    fastrand::Rng::with_seed(index.into()).u64(..)
}

impl<K: Copy + Ord, T: Copy + Ord> Intervals<K, T> {
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Makes sure that so many insertions succeed.
    pub fn reserve(&mut self, count: usize) -> nix::Result<()> {
        self.nodes.reserve(count.saturating_sub(self.nodes.len() - self.len))
    }

    pub fn insert(&mut self, Range { start, end }: Range<K>, value: T) -> nix::Result<()> {
        let node = Node { start, end, last_end: end, value, left: None, right: None };
        let index = match self.free {
            Some(index) => {
                self.free = std::mem::replace(self.node_mut(index), node).left;
                index
            }
            None => {
                self.nodes.push(node)?;
                self.nodes.len() as u32 - 1
            }
        };
        let (before, after) = self.split(self.root, &(start, value));
        let before = self.merge(before, Some(index));
        self.root = self.merge(before, after);
        self.len += 1;
        Ok(())
    }

    pub fn remove(&mut self, start: K, value: T) {
        self.root = self.remove_below(self.root, &(start, value));
        if self.root.is_none() {
            self.nodes.clear();
            self.free = None;
        }
    }

    /// The value of the first interval that overlaps `range`, which is not empty.
    pub fn first(&self, range: Range<K>) -> Option<T> {
        self.visit(range, |value| ControlFlow::Break(*value)).break_value()
    }

    /// Shows `visitor` the intervals that overlap `range`, in the order of their starts.
    pub fn visit<B>(
        &self,
        range: Range<K>,
        mut visitor: impl FnMut(&T) -> ControlFlow<B>,
    ) -> ControlFlow<B> {
        self.visit_below(self.root, &range, &mut visitor)
    }

    fn visit_below<B>(
        &self,
        link: NodeIndex,
        range: &Range<K>,
        visitor: &mut impl FnMut(&T) -> ControlFlow<B>,
    ) -> ControlFlow<B> {
        let node = link.map(|index| self.node(index));
        if let Some(node) = node.filter(|node| node.last_end > range.start) {
            self.visit_below(node.left, range, visitor)?;
            if node.start < range.end {
                if node.end > range.start {
                    visitor(&node.value)?;
                }
                self.visit_below(node.right, range, visitor)?;
            }
        }
        ControlFlow::Continue(())
    }

    fn node(&self, index: u32) -> &Node<K, T> {
        &self.nodes[index as usize]
    }

    fn node_mut(&mut self, index: u32) -> &mut Node<K, T> {
        &mut self.nodes[index as usize]
    }

    fn join(&mut self, left: NodeIndex, index: u32, right: NodeIndex) -> NodeIndex {
        let below = [left, right].into_iter().flatten().map(|child| self.node(child).last_end);
        let last_end = below.fold(self.node(index).end, K::max);
        *self.node_mut(index) = Node { left, right, last_end, ..*self.node(index) };
        Some(index)
    }

    /// Returns the nodes before `key`, and the others.
    fn split(&mut self, link: NodeIndex, key: &(K, T)) -> (NodeIndex, NodeIndex) {
        let Some(index) = link else { return (None, None) };
        let Node { start, value, left, right, .. } = *self.node(index);
        if (start, value) < *key {
            let (before, after) = self.split(right, key);
            (self.join(left, index, before), after)
        } else {
            let (before, after) = self.split(left, key);
            (before, self.join(after, index, right))
        }
    }

    fn merge(&mut self, before: NodeIndex, after: NodeIndex) -> NodeIndex {
        let (Some(first), Some(second)) = (before, after) else { return before.or(after) };
        if priority(first) > priority(second) {
            let right = self.merge(self.node(first).right, after);
            self.join(self.node(first).left, first, right)
        } else {
            let left = self.merge(before, self.node(second).left);
            self.join(left, second, self.node(second).right)
        }
    }

    fn remove_below(&mut self, link: NodeIndex, key: &(K, T)) -> NodeIndex {
        let index = link?;
        let Node { start, value, mut left, mut right, .. } = *self.node(index);
        match key.cmp(&(start, value)) {
            Ordering::Less => left = self.remove_below(left, key),
            Ordering::Greater => right = self.remove_below(right, key),
            Ordering::Equal => {
                self.node_mut(index).left = self.free.replace(index);
                self.len -= 1;
                return self.merge(left, right);
            }
        }
        self.join(left, index, right)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_finds_what_a_list_would() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut tree, mut list) = (Intervals::default(), Vec::new());
        for serial in 0..20_000 {
            let start = random.u32(..1000);
            let range = start..start + random.u32(1..40);
            if random.usize(..300) < list.len() {
                let (start, value, _) = list.remove(random.usize(..list.len()));
                tree.remove(start, value);
            } else {
                tree.insert(range.clone(), serial).unwrap();
                list.push((range.start, serial, range.end));
                list.sort_unstable();
            }
            let mut found = Vec::new();
            let _ = tree.visit(range.clone(), |value| {
                found.push(*value);
                ControlFlow::<()>::Continue(())
            });
            let overlapping = list.iter().filter(|it| it.0 < range.end && it.2 > range.start);
            assert_eq!(found, overlapping.map(|it| it.1).collect::<Vec<_>>());
        }
    }
}
