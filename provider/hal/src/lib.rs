//! The trait that a device implements, and its back ends.

#![deny(unsafe_code)]

mod backend;
pub mod capture;
pub mod direct;
pub mod faults;
pub mod heap;
pub mod memory;
mod poller;
mod port;
mod random;
pub mod receipt;
pub mod roce;
mod route;
pub mod shm;
pub mod sim;
pub mod switch;

pub use backend::{Arrival, Backend, Profile, Refusal, earlier};
pub use memory::{Fault, Memory, Pieces};
pub use poller::Poller;
pub use port::Port;
pub use random::random;
pub use route::{Flight, Route, Seat};
