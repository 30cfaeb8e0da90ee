//! Messages and shared-memory layouts between the provider and the daemon.
//!
//! Shared memory is described as words of [`AtomicU64`](std::sync::atomic::AtomicU64), so nothing
//! here needs unsafe code, and nothing that another process writes can break a Rust invariant.

#![forbid(unsafe_code)]

pub mod admin;
pub mod bequests;
pub mod cm;
pub mod counters;
pub mod device;
pub mod directory;
pub mod event;
pub mod fabric;
pub mod faults;
pub mod flows;
pub mod inventory;
pub mod link;
pub mod message;
pub mod restart;
pub mod umad;
pub mod version;
