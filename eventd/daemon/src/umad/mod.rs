//! The sockets that stand for programs' umad and issm files.

mod files;
mod socket;

pub use files::UmadSockets;
