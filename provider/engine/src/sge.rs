//! Scatter-gather lists.

use smallvec::SmallVec;

/// A scatter-gather entry.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Sge {
    pub address: u64,
    pub len: u32,
    pub lkey: u32,
}

pub type SgeList = SmallVec<[Sge; 2]>;
