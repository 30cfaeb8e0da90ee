//! Registered memory: pinning, and a peer's direct access to it.

mod direct_access;
mod pinning;
