//! The set of one driver's shards.

use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;

use uhca_pages::directory::EndpointId;

use super::shard::Shard;

/// The shards are made in order, so none follows one that is missing.
#[derive(Default)]
pub struct Shards {
    all: [OnceLock<Shard>; Self::MAX],
    /// When a thread next checks whether the program still polls, in nanoseconds.
    pub(super) next_poll_check: AtomicU64,
}

impl Shards {
    /// More shards mean more rings, and fewer threads that share a lock.
    pub(super) const MAX: usize = EndpointId::PER_PROCESS;

    pub(super) fn get(&self, index: usize) -> Option<&Shard> {
        self.all.get(index)?.get()
    }

    pub(super) fn add(&self, shard: Shard) -> &Shard {
        self.all[shard.index()].get_or_init(|| shard)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Shard> {
        self.all.iter().map_while(OnceLock::get)
    }

    /// Gives the shards whose [`Shard::bit`] is in `set`.
    #[inline]
    pub fn select(&self, mut set: u32) -> impl Iterator<Item = &Shard> {
        std::iter::from_fn(move || {
            let shard = self.all.get(set.trailing_zeros() as usize)?.get();
            set &= set - 1;
            shard
        })
    }
}
