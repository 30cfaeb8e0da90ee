//! How long the daemon runs, and what takes its place.

pub mod dependants;
mod runtime_dir;
mod service;
mod standby;

pub use runtime_dir::{AlreadyRunning, RuntimeDir, running_pid};
pub use service::{Lifetime, Mode};
pub use standby::{Standby, stand_by};
