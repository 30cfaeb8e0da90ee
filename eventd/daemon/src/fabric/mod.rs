//! The InfiniBand fabric that is loaded, the HCAs that are devices, and the MAD layer on them.

mod changes;
mod flows;
mod format;
mod hcas;
mod names;
mod output;
mod ports;
mod reach;
mod service;
mod subnet;
#[cfg(test)]
mod tests;
mod umad;

pub use output::Output;
pub use service::FabricService;
pub use subnet::Subnet;
