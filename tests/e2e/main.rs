//! The end-to-end tests, in a module for each topic.

mod cli;
mod cm;
mod events;
mod fabric;
mod faults;
mod ipoib;
mod loading;
mod memory;
mod packaging;
mod programs;
mod restart;
mod trust;
mod verbs;
mod wire;
