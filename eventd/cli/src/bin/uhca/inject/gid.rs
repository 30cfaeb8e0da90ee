//! `uhca inject gid`.

use anyhow::Result;
use clap::Args;
use uhca_control::admin::AdminRequest;

use crate::daemon::Daemon;
use crate::words::PortName;

#[derive(Debug, Clone, PartialEq, Eq, Args)]
pub struct GidArgs {
    #[arg(value_name = "NAME/PORT", value_parser = PortName::parse)]
    pub port: PortName,
    /// The index that the GID has
    #[arg(required_unless_present = "clear")]
    index: Option<u8>,
    /// The index that it gets, if not the lowest free one
    #[arg(long, value_name = "INDEX")]
    to: Option<u8>,
    /// Move the port's GIDs back
    #[arg(long, conflicts_with_all = ["index", "to"])]
    clear: bool,
}

impl GidArgs {
    pub fn apply(&self, daemon: &mut Daemon, while_connected: bool) -> Result<()> {
        let (name, port, to) = (self.port.device.clone(), self.port.number, self.to);
        let text = match self.index {
            Some(from) => {
                daemon.ask(AdminRequest::MoveGid { name, port, from, to, while_connected })?;
                format!("gid {from}{}", to.map(|to| format!(" to {to}")).unwrap_or_default())
            }
            None => {
                daemon.ask(AdminRequest::RestoreGids { name, port, while_connected })?;
                "gid clear".into()
            }
        };
        Ok(daemon.report_fault(&self.port.device, port, text)?)
    }
}
