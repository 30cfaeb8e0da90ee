//! Who receives packets for which QP numbers and multicast groups.

mod blocks;
mod groups;
mod retired;
mod service;
#[cfg(test)]
mod tests;

pub use service::{Endpoints, Output};
