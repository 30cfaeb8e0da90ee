//! The protocols of shared memory, under the schedules and reorderings that loom explores.
//!
//! `bell` and `reach` are the product's own files. They get loom's atomics because this crate
//! stands in for `std` and `uhca_control`, so no build flag is needed. The ring is a model, since
//! the real one copies through raw pointers. Each check is also run with a fence or an ordering
//! taken away, and must then fail.

#![no_std]

extern crate self as std;
extern crate self as uhca_control;
#[macro_use]
extern crate std as real;

#[path = "../../src/shm/bell.rs"]
mod bell;
#[allow(dead_code)]
#[path = "../../src/shm/reach.rs"]
mod reach;

mod retraction;
mod ring;
mod stand_ins;
mod waking;

pub use real::*;
pub use stand_ins::{link, memory, sync, thread, time};
