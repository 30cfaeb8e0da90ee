//! Who receives packets for which QP numbers and multicast groups.

mod blocks;
mod groups;
mod last_acks;
mod retired;
mod service;
#[cfg(test)]
mod tests;

pub use last_acks::last_acks;
pub use service::{DomainName, Endpoints, Output};
