//! The connection manager, as a state machine without I/O.
//!
//! A [`Manager`] takes the calls of programs, management datagrams, the state of the ports and the
//! time. It yields [`Output`]s and its next deadline. Its behaviour is that of Linux's `rdma_cm`
//! and `ib_cm`, down to the error numbers. A manager serves one host: a daemon's Ethernet devices,
//! or one HCA of a fabric. Ethernet peers on one daemon speak the same protocol, but their
//! datagrams never leave the manager.

#![forbid(unsafe_code)]

mod addresses;
mod bindings;
mod calls;
mod faults;
mod groups;
mod ib_cm;
mod id;
mod incoming;
mod manager;
mod network;
mod question;
mod records;
mod reports;
mod request;
mod routes;

pub use faults::End;
pub use id::{Group, Owner};
pub use incoming::Interest;
pub use manager::{Manager, Output};
pub use network::{Lookup, Membership, PortView};
pub use question::Question;
pub use records::{RECORD_VERSION, Record};
pub use reports::report_ids;

/// Why a call is refused: an error number, and the reason for the log.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Error(pub i32, pub &'static str);

fn require(condition: bool, otherwise: &'static str) -> Result<(), Error> {
    if condition { Ok(()) } else { Err(Error(libc::EINVAL, otherwise)) }
}
