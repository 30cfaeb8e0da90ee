//! The daemon that owns devices, ports and QP numbers. It is never on the data path.
//!
//! One thread runs one event loop, and never waits for a client. A second polls links.

#![deny(unsafe_code)]

mod admin;
mod admin_group;
mod audience;
mod blocks;
mod cm;
mod config;
mod connection;
mod device;
mod devices;
mod endpoints;
mod fabric;
mod groups;
mod identity;
mod in_flight;
mod inspect;
mod journal;
mod process;
mod refusal;
mod requests;
mod retired;
mod runtime_dir;
mod server;
mod service;
mod shares;
mod state;
mod sysfs;
mod totals;
mod watch;
mod wire;

pub use config::check_config;
pub use runtime_dir::{AlreadyRunning, running_pid};
pub use server::{Daemon, Mode};
pub use wire::udp_port;
