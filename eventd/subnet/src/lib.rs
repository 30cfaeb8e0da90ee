//! An InfiniBand subnet. It has no sockets and no clock: datagrams and the time go in, and
//! datagrams, events and a deadline come out.

#![forbid(unsafe_code)]

pub mod counters;
pub mod fabric;
pub mod node;
pub mod pma;
pub mod port;
pub mod sma;
pub mod topology;
pub mod umad;
