//! InfiniBand mode, with stock opensm and infiniband-diags.
//!
//! In two-spine, node0001 and node0002 are on ports 1 and 2 of leaf01, and node0003 and node0004 on
//! those of leaf02. Port 3 of each leaf leads to spine01, and port 4 to spine02.

mod commands;
mod cost;
mod devices;
mod diags;
mod events;
mod inspect;
mod managers;
mod multicast;
mod packets;
mod partitions;
mod rails;
pub mod traffic;
mod umad;
pub mod values;
