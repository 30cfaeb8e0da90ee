//! A system daemon and two ordinary users. The tests need root, to be those users.

mod directories;
mod misuse;
mod privacy;
mod rig;
mod shares;
