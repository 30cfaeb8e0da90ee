//! The daemon's part in RoCE v2: it binds the UDP port, and has the kernel steer each packet
//! straight to the process that owns its QP. On lo the port is open only while a process needs
//! it; on other netdevs, which the user has named, QP1 always listens.

mod group;
mod qp1;
mod relay;
mod service;
mod steering;
mod takeover;
#[cfg(test)]
mod tests;

pub use group::GroupKey;
pub use service::{EthernetPort, Output, Wire, udp_port};
