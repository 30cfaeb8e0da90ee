//! IP over InfiniBand in datagram mode (RFC 4391), as an ordinary consumer of verbs and umad.
//!
//! The host sees an Ethernet tap. [`translate`] turns its frames into IPoIB packets and back, and
//! [`interface`] decides where they go; neither does I/O. [`driver`] joins them to the HCA.

#![deny(unsafe_code)]

pub mod address;
pub mod counters;
pub mod driver;
#[allow(unsafe_code)]
mod hca;
mod host;
pub mod interface;
pub mod translate;
