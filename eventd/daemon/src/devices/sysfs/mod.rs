//! The stand-in for the files that the kernel keeps under /sys and /dev for an RDMA device.

mod classes;
mod counter_files;
mod counters;
mod directory;
mod files;
mod format;
mod hca;
mod number_file;
mod pci;
mod tree;
mod umad;
mod write;

pub use counters::counted_by_device;
pub use tree::{Reader, Sysfs, remove_tree};
