//! What a thread of the library does with the shards between two waits.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::{Adapter, Shard};

/// How often a thread looks whether a program still polls.
const GLANCE: Duration = Duration::from_millis(1);

/// Each field is a set of shards.
#[derive(Default)]
pub struct Rounds {
    /// Those with work left over.
    unfinished: u32,
    /// Those that this thread has left to the program, and so must arm again.
    disarmed: u32,
    /// Those that have had their turn since the last wait.
    served: u32,
}

impl Rounds {
    /// How long the thread may wait at most.
    pub fn patience(&self) -> Option<Duration> {
        (self.unfinished != 0).then_some(Duration::ZERO).or((self.disarmed != 0).then_some(GLANCE))
    }

    pub fn serve(&mut self, shard: &Shard, token: Option<u32>) {
        self.served |= shard.bit();
        self.unfinished &= !shard.bit();
        if shard.serve(token) {
            self.unfinished |= shard.bit();
        }
        if !shard.is_armed() {
            self.disarmed |= shard.bit();
        }
    }

    /// Serves the shards in `due`, and those that are not finished or no longer polled.
    pub fn finish(&mut self, adapter: &Adapter, mut due: u32) {
        due |= self.unfinished & !self.served;
        let now = super::now().as_nanos() as u64;
        if now >= adapter.next_glance.load(Relaxed) {
            adapter.next_glance.store(now + GLANCE.as_nanos() as u64, Relaxed);
            let others = adapter.shards_in(!(self.served | due));
            due |=
                others.filter(|it| !it.is_armed() && !it.is_polled()).map(Shard::bit).sum::<u32>();
        }
        adapter.shards_in(due).for_each(|shard| self.serve(shard, None));
        let armed = adapter.shards_in(self.disarmed).filter(|shard| shard.is_armed());
        self.disarmed &= !armed.map(Shard::bit).sum::<u32>();
        self.served = 0;
    }
}
