//! The configuration file.

#![forbid(unsafe_code)]

mod file;
mod parse;

pub use file::{ConfigFile, check_config};
