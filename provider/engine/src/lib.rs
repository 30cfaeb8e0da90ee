//! Verbs objects and the InfiniBand transports, without I/O.
//!
//! An [`Engine`] holds queue pairs. It takes work requests, packets from a
//! [`Queue`](uhca_hal::Queue) and the time, and yields packets, completions and its next
//! deadline. Completion queues, shared receive queues and memory keys lie outside it, and may serve
//! several engines.

#![forbid(unsafe_code)]

mod backoff;
mod congestion;
mod cq;
mod engine;
mod error;
mod event;
mod fifo;
pub mod keys;
pub mod limits;
pub mod qp;
mod rq;
mod sge;
mod staging;
mod timers;
mod work;

pub use backoff::Backoff;
pub use congestion::Totals;
pub use cq::{Completion, CompletionOpcode, Cq, LrhSource, Notify, Status};
pub use engine::{Caller, Engine};
pub use error::Error;
pub use event::{Event, Listener};
pub use rq::Srq;
pub use sge::{Sge, SgeList};
pub use timers::Clock;
pub use work::{Data, Destination, Opcode, RecvRequest, Remote, SendRequest};

/// Takes a lock even if a thread panicked under it: the caller was told of that with an error,
/// and must still be able to destroy its objects.
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
