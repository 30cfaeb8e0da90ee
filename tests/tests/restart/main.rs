//! A daemon that is killed or upgraded, and the one that takes over.

mod devices;
mod fabric;
