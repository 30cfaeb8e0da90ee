//! The InfiniBand fabric that is loaded, the subnets of drivers' devices, and the MAD layer on them.

mod attached;
mod changes;
mod faults;
mod flows;
mod format;
mod hcas;
mod inject;
mod names;
mod output;
mod placement;
mod ports;
mod reach;
mod service;
mod subnet;
#[cfg(test)]
mod tests;
mod umad;

pub use attached::hca_of;
pub use output::Output;
pub use service::FabricService;
pub use subnet::Subnet;
