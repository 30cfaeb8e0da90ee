//! The end-to-end tests, in a module for each topic.

#[macro_use]
extern crate uhca_tests;

mod cli;
mod cm;
mod drivers;
mod events;
mod fabric;
mod faults;
mod inject;
mod ipoib;
mod layers;
mod loading;
mod memory;
mod packaging;
mod programs;
mod restart;
mod strict;
mod trust;
mod verbs;
mod wire;

use std::process::ExitCode;

fn main() -> ExitCode {
    uhca_tests::run_tests()
}
