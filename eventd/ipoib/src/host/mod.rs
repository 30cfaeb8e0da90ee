//! The host's side of the interface.

pub mod groups;
#[allow(unsafe_code)]
pub mod tap;
