//! The transports on the simulated wire, in virtual time.

mod flush;
mod halves;
mod infiniband;
mod late_reads;
mod loans;
mod migration;
mod model;
mod moderation;
mod multicast;
mod pacing;
mod pair;
mod protection;
mod reliable;
mod states;
mod unreliable;
mod unresolved;
mod window;
mod xrc;
