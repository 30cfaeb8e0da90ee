//! The connection managers of this host and of each host of the fabric, and the owners of their ids.

mod armed;
mod attached;
mod clients;
mod format;
mod hca_ports;
mod host;
mod hosts;
mod questions;
mod service;
#[cfg(test)]
mod tests;

pub use hca_ports::InterfaceId;
pub use service::{Cm, Output, driver_port, port_views, stand_in_ifindex};
