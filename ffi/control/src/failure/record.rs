//! What each process of a sweep's run leaves in the run's directory.
//!
//! A process's file starts with a [`Record`], which the process keeps mapped so that it outlasts a
//! crash, and goes on with its command line. The mapping holds a `flock`, which shows that the
//! process lives.

use std::sync::atomic::AtomicU64;

use zerocopy::{FromBytes, KnownLayout};

use super::calls::Call;

/// The file that holds the failure of this run, if it has one.
pub const POINT: &str = "point";
/// The directory of records, by the name of each process: `PROGRAM+TAG`, and `+N` after the first.
pub const PROCESSES: &str = "processes";
/// The directory in which a process that exits lists its objects, as lines of `COUNT KIND`.
pub const EXITS: &str = "exits";

#[derive(FromBytes, KnownLayout)]
#[repr(C)]
pub struct Record {
    /// How often each call has been made.
    pub calls: [AtomicU64; Call::ALL.len()],
    pub send_requests: AtomicU64,
    /// The process has met the run's failure.
    pub has_failed: AtomicU64,
    /// It has got a completion in error, or an event that ends a connection.
    pub was_told: AtomicU64,
    /// The signal of its crash.
    pub signal: AtomicU64,
    /// It has a handler of its own for SIGSEGV, so a crash leaves no signal here.
    pub handles_crashes: AtomicU64,
    /// The strict mode has ended it.
    pub has_misused: AtomicU64,
}

/// The signals by which a process crashes.
pub const CRASHES: [i32; 6] =
    [libc::SIGSEGV, libc::SIGBUS, libc::SIGABRT, libc::SIGFPE, libc::SIGILL, libc::SIGTRAP];
