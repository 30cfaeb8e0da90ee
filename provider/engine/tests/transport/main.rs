//! The transports on the simulated wire, in virtual time.

mod model;
mod pair;
mod protection;
mod reliable;
mod states;
mod unreliable;
