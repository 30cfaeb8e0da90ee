//! Allocation, cancellation, locks and random numbers for a library that runs in someone else's process.

#![deny(unsafe_code)]

pub mod bias;
pub mod cancel;
pub mod heap;
pub mod membarrier;
mod mutex;
mod random;

pub use mutex::{BiasedGuard, BiasedMutex};
pub use random::random;
