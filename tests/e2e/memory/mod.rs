//! Registered memory: pinning, and a peer's direct access to it.

mod device_memory;
mod direct_access;
mod imports;
mod mapped;
mod pinning;
