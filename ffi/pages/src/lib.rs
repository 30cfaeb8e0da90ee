//! The layouts of the memory that the provider shares with the daemon and with its peers.
//!
//! A page is described as words of [`AtomicU64`](std::sync::atomic::AtomicU64), so only mapping it
//! needs unsafe code, and nothing that another process writes can break a Rust invariant.

#![deny(unsafe_code)]

pub mod counters;
pub mod device;
pub mod directory;
pub mod doorbell;
pub mod faults;
pub mod flows;
mod futex;
pub mod link;
pub mod pending_acks;
pub mod port_clocks;
pub mod shared;
pub mod speed;
pub mod version;
pub mod xrc;
