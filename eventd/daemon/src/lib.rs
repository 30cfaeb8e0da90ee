//! The daemon that owns devices, ports and QP numbers. It is never on the data path.
//!
//! One thread runs one event loop, and never waits for a client. Others do all that may wait for
//! a lock, a driver or a client's file.

#![deny(unsafe_code)]

mod admin;
mod admin_group;
mod audience;
mod blocks;
mod client_fd;
mod cm;
mod config;
mod connection;
pub mod dependants;
mod device;
mod devices;
mod endpoints;
mod fabric;
mod groups;
mod helper;
mod identity;
mod in_flight;
mod inspect;
mod journal;
mod lifetime;
mod process;
mod refusal;
mod requests;
mod retired;
mod routes;
mod runtime_dir;
mod server;
mod service;
mod shares;
mod standby;
mod state;
mod survey;
mod sysfs;
mod totals;
mod watch;
mod wire;

pub use config::check_config;
pub use runtime_dir::{AlreadyRunning, running_pid};
pub use server::{Daemon, Mode, Settings};
pub use standby::stand_by;
pub use wire::udp_port;
