//! The event loop, which alone knows all services.

mod counter_refresh;
mod daemon;
mod event_loop;
mod fabric_faults;
mod placement;
mod prerequisites;
mod requests;

pub use daemon::{Daemon, Settings};
