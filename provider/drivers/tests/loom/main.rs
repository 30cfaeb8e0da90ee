//! The protocols of shared memory, under the schedules and reorderings that loom explores.
//!
//! `wakeup` and `cma` are the product's own files. They get loom's atomics because this crate
//! stands in for `std`, `uhca_hal` and `uhca_pages`, so no build flag is needed. The ring is a model, since
//! the real one copies through raw pointers. Each check is also run with a fence or an ordering
//! taken away, and must then fail.

#![no_std]

extern crate self as std;
extern crate self as uhca_hal;
extern crate self as uhca_pages;
extern crate uhca_hal as real_hal;
#[macro_use]
extern crate std as real;

#[allow(dead_code)]
#[path = "../../src/shm/cma.rs"]
mod cma;
#[path = "../../src/shm/wakeup.rs"]
mod wakeup;

mod revocation;
mod ring;
mod stand_ins;
mod waking;

pub use real::*;
pub use stand_ins::{link, memory, sync, thread, time};
