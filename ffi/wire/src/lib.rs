//! InfiniBand packet layouts.

#![forbid(unsafe_code)]

mod address;
pub mod cm;
mod codec;
pub mod frame;
mod header;
mod identification;
pub mod ip;
pub mod mad;
pub mod native;
mod numbers;
pub mod pcap;
pub mod roce;

pub use address::{DEFAULT_HOP_LIMIT, Gid, Lrh, MULTICAST_LIDS, Path};
pub use codec::{MAX_HEADER, Malformed, Parsed, padding};
pub use header::{
    Aeth, AtomicOp, Deth, Extra, Feth, Header, Nak, Operation, Position, QpType, Reth, Syndrome,
};
pub use numbers::{Mtu, Psn, Qpn};
