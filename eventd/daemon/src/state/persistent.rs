//! The interface between a service and the store.

use std::time::{Duration, Instant};

/// For so long a service keeps what a client of the last daemon has not come back for.
pub const RECONNECT_GRACE: Duration = Duration::from_secs(60);

/// The name of a service's log, and how the store treats it.
#[derive(Debug, Clone, Copy)]
pub struct LogFile {
    pub name: &'static str,
    /// Whether the log is read even if `state.json` is missing, since no client has a part in it.
    pub is_standalone: bool,
    /// Whether the log is removed after a failed write, since old state is worse than none.
    pub must_be_current: bool,
    /// Whether the log keeps a file descriptor, so that it can be written when none is left.
    pub stays_open: bool,
}

impl LogFile {
    pub const fn new(name: &'static str) -> Self {
        Self { name, is_standalone: false, must_be_current: false, stays_open: true }
    }
}

/// What a service has to save.
#[derive(Debug, PartialEq, Eq)]
pub enum Changes {
    None,
    /// The store appends these bytes. A reader must ignore a record that a kill has cut short.
    Append(Vec<u8>),
    /// The store begins the log anew.
    Snapshot,
}

pub trait Persistent {
    fn log_file(&self) -> LogFile;

    /// Carries on from the last daemon's log. After an error the service must be as it was.
    fn restore(&mut self, log: &[u8], now: Instant) -> anyhow::Result<()>;

    /// Returns what has changed since the last call.
    fn take_changes(&mut self) -> Changes;

    /// Returns the start of a new log, or `None` if there is to be no file.
    fn snapshot(&mut self) -> Option<Vec<u8>>;
}
