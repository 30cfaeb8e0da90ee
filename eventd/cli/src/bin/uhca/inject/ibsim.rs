//! ibsim's `Error` and `PerformanceSet`, as commands and as steps.

use anyhow::{Error, Result};
use clap::Args;
use uhca_control::fabric::NodeFault;
use uhca_subnet::topology::console::Command;

use super::node_fault;
use crate::daemon::Daemon;

#[derive(Debug, Clone, PartialEq, Eq, Args)]
pub struct IbsimArgs {
    /// The rest of the line, as ibsim's console takes it
    #[arg(required = true, value_name = "WORD")]
    words: Vec<String>,
}

impl IbsimArgs {
    fn line(&self, name: &str) -> String {
        format!("{name} {}", self.words.join(" "))
    }

    /// Gives the node and its fault. `name` is that of the command.
    pub fn parse(&self, name: &str) -> Result<(String, NodeFault)> {
        let command = Command::parse(&self.line(name)).map_err(Error::msg)?;
        let fault = command.fault().map_err(Error::msg)?;
        Ok((command.node, fault))
    }

    pub fn apply(&self, name: &str, daemon: &mut Daemon, while_connected: bool) -> Result<()> {
        let (node, fault) = self.parse(name)?;
        node_fault::set(daemon, &node, fault, self.line(name), while_connected)
    }
}
