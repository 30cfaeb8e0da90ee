//! Stands in for the kernel's RDMA netlink, with uhca's devices beside the kernel's.
//!
//! [`exports`] stands before libc's socket calls in every process under `uhca run`, this library's
//! own calls included. For a descriptor that is no such socket they cost one load from memory.

mod devices;
mod exports;
mod kernel;
mod message;
mod monitor;
mod nldev;
mod resources;
mod socket;
