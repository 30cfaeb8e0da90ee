//! The faults of `uhca inject` that are also steps of a script.

mod connections;
mod objects;
mod port;
