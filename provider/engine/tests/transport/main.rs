//! The transports on the simulated wire, in virtual time.

mod infiniband;
mod loans;
mod model;
mod pair;
mod protection;
mod reliable;
mod states;
mod unreliable;
mod window;
