//! The daemon that owns devices, ports and QP numbers. It is never on the data path.
//!
//! One thread runs the event loop in `server`, which never waits for a client. Other threads do all
//! that may wait for a lock, a driver or a client's file.
//!
//! `devices`, `endpoints`, `cm`, `fabric`, `hardware` and `wire` are services. Each takes what it
//! needs as arguments and queues what must follow as outputs, which the loop hands on. `state` saves them.

#![deny(unsafe_code)]

mod caller;
mod clients;
mod cm;
mod config;
mod counter_faults;
mod counters;
mod devices;
mod endpoints;
mod fabric;
mod hardware;
mod kernel;
mod lifetime;
mod os;
mod outputs;
mod peer;
mod quota;
mod refusal;
mod scoped;
mod server;
mod state;
mod umad;
mod wire;
mod xrc;

pub use config::check_config;
pub use hardware::node_spec;
pub use lifetime::{AlreadyRunning, Mode, dependants, running_pid, stand_by};
pub use server::{Daemon, Settings};
pub use wire::udp_port;
