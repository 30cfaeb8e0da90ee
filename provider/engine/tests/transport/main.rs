//! The transports on the simulated wire, in virtual time.

mod halves;
mod infiniband;
mod late_reads;
mod loans;
mod model;
mod multicast;
mod pair;
mod protection;
mod reliable;
mod states;
mod unreliable;
mod unresolved;
mod window;
