//! The interface between the provider and a device. It knows no daemon and no socket.
//!
//! A device has two halves. Its [`Driver`] sets things up: it may block, and is called outside the
//! locks of the data path. Its [`Queue`]s move packets, and never block.

#![forbid(unsafe_code)]

pub mod direct;
mod driver;
mod handle;
mod local;
mod poller;
mod port;
mod qp_faults;
mod queue;
pub mod receipt;
mod route;

pub use driver::{Capabilities, Destination, Driver, QueueFactory, Registration};
pub use handle::{QueueHandle, QueueOwner, Worker};
pub use local::LocalPeers;
pub use poller::Poller;
pub use port::Port;
pub use qp_faults::QpFaults;
pub use queue::{Arrival, Queue, RouteLimits, TxCounts, TxError, earlier};
pub use route::{Flight, PortCache, Route};
pub use uhca_memory::{self as memory, Fault, Memory, Pieces, Registered};
