//! Netlink in, port state and events out.
//!
//! [`source::Source`] turns rtnetlink into snapshots of netdevs, [`port::Port`] turns snapshots
//! into a port's state and events, and [`queue::EventQueue`] carries events to one consumer.

#![forbid(unsafe_code)]

mod flaps;
pub mod foreign;
#[cfg(test)]
mod model;
pub mod netdev;
pub mod port;
pub mod queue;
pub mod rdma;
pub mod route;
mod rtnetlink;
pub mod source;
pub mod uevent;
pub mod watchdog;
