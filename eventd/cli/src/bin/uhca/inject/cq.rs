//! `uhca inject cq`.

use anyhow::Result;
use uhca_control::object_fault::ObjectFault;

use super::selector::SelectorArgs;
use crate::daemon::Daemon;
use crate::words;

#[derive(Debug, Clone, PartialEq, Eq, clap::Args)]
pub struct CqFault {
    #[command(flatten)]
    pub selector: SelectorArgs,
    /// Only the CQ of this number, as `uhca resource` shows it
    #[arg(long, value_name = "N")]
    cqn: Option<u32>,
    /// At most so many CQs of each process
    #[arg(long, value_name = "N", value_parser = words::count)]
    count: Option<u32>,
    /// Raise IBV_EVENT_CQ_ERR, lose all later completions, and fail the CQs' QPs
    #[arg(long, required = true)]
    overrun: bool,
}

impl CqFault {
    pub fn apply(&self, daemon: &mut Daemon) -> Result<()> {
        let fault = ObjectFault::CqOverrun { handle: self.cqn };
        self.selector.inject(daemon, fault, self.count, "overrun", false)
    }
}
