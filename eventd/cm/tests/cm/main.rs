//! Two managers on a simulated network, in virtual time.

mod addresses;
mod connections;
mod gids;
mod groups;
mod random;
mod world;
mod xrc;
