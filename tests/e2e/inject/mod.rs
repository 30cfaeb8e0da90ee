//! The faults of `uhca inject` that are also steps of a script.

mod calls;
mod connections;
mod counters;
mod fabric;
mod objects;
mod port;
mod sweep;
