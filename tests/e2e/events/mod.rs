//! The guarantees of docs/reference/events.md, with real links.
//!
//! Events are read one by one, and the device is deleted last: an event too many would be read in
//! the place of a later one.

mod delivery;
mod failover;
mod flaps;
mod netdevs;
mod overload;
mod rig;
