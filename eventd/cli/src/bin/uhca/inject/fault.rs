//! The faults that are both a subcommand of `uhca inject` and a step of a script.

use anyhow::Result;
use clap::Subcommand;

use crate::daemon::Daemon;

#[derive(Debug, Clone, PartialEq, Eq, Subcommand)]
pub enum Fault {}

impl Fault {
    /// Gives the device and the port that a script must find before anything runs.
    pub fn target(&self) -> Option<(&str, Option<u8>)> {
        match *self {}
    }

    /// Causes the fault, and shows it to `uhca monitor`. What a script sets lasts only
    /// `while_connected`.
    pub fn apply(&self, _daemon: &mut Daemon, _while_connected: bool) -> Result<()> {
        match *self {}
    }
}
