//! The devices, the state of their ports, and the events that their contexts get.
//!
//! `service` has what all kinds share. `ethernet`, `hcas`, `driven` and `adopted` add and change
//! the devices of one kind each, and `restore` takes them over from the last daemon.

mod adopted;
mod adoption;
mod device;
mod driven;
mod ethernet;
mod event_socket;
mod hcas;
pub mod identity;
mod restore;
mod saved;
mod scan;
mod service;
mod subscribers;
mod sysfs;
#[cfg(test)]
mod tests;

pub use device::{Device, Hca, Origin};
pub use driven::DrivenPorts;
pub use event_socket::EventSocket;
pub use identity::check_name;
pub use saved::{SavedPort, apply_settings, saved_ports};
pub use scan::{ScanRequest, ScanResult};
pub use service::{Devices, MAX_DEVICES, MAX_PORTS, Output};
pub use sysfs::{counted_by_device, remove_tree as remove_sysfs_tree};
