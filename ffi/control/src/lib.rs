//! The messages between the provider, the command line and the daemon.

#![forbid(unsafe_code)]

pub mod admin;
pub mod cm;
pub mod driver;
pub mod event;
pub mod fabric;
pub mod failure;
pub mod gid_order;
pub mod inventory;
pub mod message;
pub mod object_fault;
pub mod port_counters;
pub mod restart;
pub mod umad;
pub mod xrc;
