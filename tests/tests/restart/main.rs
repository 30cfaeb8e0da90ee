//! A daemon that is killed or upgraded, and the one that takes over.

mod cm;
mod devices;
mod fabric;
mod wire;
