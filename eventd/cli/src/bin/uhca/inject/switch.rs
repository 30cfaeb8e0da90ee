//! `uhca inject switch`.

use anyhow::Result;
use clap::Args;
use uhca_control::fabric::NodeFault;

use super::node_fault;
use crate::daemon::Daemon;
use crate::fabric::args::CableState;

#[derive(Debug, Clone, PartialEq, Eq, Args)]
pub struct SwitchArgs {
    /// The switch's description, id or GUID
    node: String,
    /// Cut its power, or bring it back with no LID and empty tables
    #[arg(ignore_case = true)]
    state: CableState,
}

impl SwitchArgs {
    pub fn apply(&self, daemon: &mut Daemon, while_connected: bool) -> Result<()> {
        let is_down = self.state == CableState::Down;
        let text = if is_down { "switch down" } else { "switch up" };
        let fault = NodeFault::Switch { is_down };
        node_fault::set(daemon, &self.node, fault, text.into(), while_connected)
    }
}
