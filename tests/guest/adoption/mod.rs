//! Adoption of the kernel's Soft-RoCE device. These tests run on an old kernel and on a new one.

mod commands;
mod consumers;
mod lifetime;
mod rig;
mod table;
