//! A daemon that is killed or upgraded, the one that takes over, and how long each stays.

mod cm;
mod devices;
mod fabric;
mod jobs;
mod unaided;
mod wire;
