//! Two managers on a simulated network, in virtual time.

mod addresses;
mod connections;
mod random;
mod world;
