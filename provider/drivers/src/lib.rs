//! The implementations of [`uhca_hal::Queue`], and the wrappers that fit any.

#![deny(unsafe_code)]

mod burst;
mod cable_loss;
pub mod capture;
mod exit_receipts;
pub mod faults;
pub mod loaded;
pub mod roce;
pub mod shm;
pub mod sim;
pub mod switch;
