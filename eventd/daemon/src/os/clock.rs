//! The wall clock.

use std::time::SystemTime;

pub fn epoch_nanos() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64
}
