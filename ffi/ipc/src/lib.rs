//! The sockets that carry uhca's control protocol.
//!
//! Both the provider and the daemon need them, and neither may depend on the other.

#![deny(unsafe_code)]

pub mod channel;
pub mod client;
pub mod descriptor;
pub mod location;
pub mod owner;
pub mod parcel;
pub mod survey;
pub mod udp;
pub mod vault;
