//! What a thread of the library does with the shards between two waits.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use uhca_hal::Worker;

use super::shard::Shard;
use super::shards::Shards;

/// How often a thread looks whether a program still polls.
const POLL_CHECK: Duration = Duration::from_millis(1);

/// One thread's progress through the shards. Each `u32` is a bit set of shards.
pub struct Rounds {
    shards: &'static Shards,
    /// These have work left over.
    unfinished: u32,
    /// This thread has left these to the program, and so must arm them again.
    disarmed: u32,
    /// These have had their turn since the last wait.
    served: u32,
}

impl Rounds {
    pub fn new(shards: &'static Shards) -> Self {
        Self { shards, unfinished: 0, disarmed: 0, served: 0 }
    }

    pub fn serve_one(&mut self, shard: &Shard, token: Option<u32>) {
        self.served |= shard.bit();
        self.unfinished &= !shard.bit();
        if shard.serve(token) {
            self.unfinished |= shard.bit();
        }
        if !shard.is_armed() {
            self.disarmed |= shard.bit();
        }
    }
}

impl Worker for Rounds {
    fn timeout(&self) -> Option<Duration> {
        if self.unfinished != 0 {
            return Some(Duration::ZERO);
        }
        (self.disarmed != 0).then_some(POLL_CHECK)
    }

    fn armed(&self) -> u32 {
        self.shards.iter().filter(|shard| shard.is_armed()).map(Shard::bit).sum()
    }

    fn serve(&mut self, mut due: u32) {
        let shards = self.shards;
        due |= self.unfinished & !self.served;
        let now = super::now().as_nanos() as u64;
        if now >= shards.next_poll_check.load(Relaxed) {
            shards.next_poll_check.store(now + POLL_CHECK.as_nanos() as u64, Relaxed);
            let others = shards.select(!(self.served | due));
            due |=
                others.filter(|it| !it.is_armed() && !it.is_polled()).map(Shard::bit).sum::<u32>();
        }
        shards.select(due).for_each(|shard| self.serve_one(shard, None));
        let armed = shards.select(self.disarmed).filter(|shard| shard.is_armed());
        self.disarmed &= !armed.map(Shard::bit).sum::<u32>();
        self.served = 0;
    }
}
