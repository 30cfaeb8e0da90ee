//! Allocation, cancellation and random numbers for a library that runs in someone else's process.

#![deny(unsafe_code)]

pub mod cancel;
pub mod heap;
mod random;

pub use random::random;
