//! Numbers that another process cannot guess.

use std::hash::{BuildHasher, RandomState};
use std::time::Instant;

/// An unpredictable number, also in a forked child, which inherits the hasher's keys.
pub fn random() -> u64 {
    RandomState::new().hash_one((std::process::id(), Instant::now()))
}
