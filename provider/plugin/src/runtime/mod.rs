//! Joins engines to a driver's queues, and keeps them moving.
//!
//! A process's QPs on one driver are spread over a few [`Shard`]s, each an engine with its own queue
//! under its own lock. QPs that share a CQ share a shard, so threads with separate CQs do not meet.
//! Neither the driver nor the daemon is ever called under that lock.

mod adapter;
mod endpoint;
mod pipeline;
mod progress;
mod qp;
mod qpns;
mod rounds;
mod shard;
mod shards;
pub mod xrc;

use std::time::Duration;

use nix::time::{ClockId, clock_gettime};

pub use self::adapter::{Adapter, Runtime};
pub use self::endpoint::Endpoint;
pub use self::qp::{QpError, QpHandle};
pub use self::shard::Shard;

/// The time that engines and completion timestamps go by.
pub fn now() -> Duration {
    clock_gettime(ClockId::CLOCK_MONOTONIC).map_or(Duration::ZERO, Duration::from)
}
