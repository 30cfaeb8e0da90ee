//! `uhca inject speed`.

use anyhow::Result;
use clap::Args;
use uhca_control::admin::AdminRequest;
use uhca_pages::speed::LinkSpeed;

use crate::daemon::Daemon;
use crate::words::{self, PortName};

#[derive(Debug, Clone, PartialEq, Eq, Args)]
pub struct SpeedArgs {
    #[arg(value_name = "NAME/PORT", value_parser = PortName::parse)]
    pub port: PortName,
    /// A rate such as 25gbit, or lanes such as 4xQDR
    #[arg(value_parser = words::speed, required_unless_present = "clear")]
    speed: Option<LinkSpeed>,
    /// Give the port its own speed again
    #[arg(long, conflicts_with = "speed")]
    clear: bool,
}

impl SpeedArgs {
    pub fn apply(&self, daemon: &mut Daemon, while_connected: bool) -> Result<()> {
        let (name, port, speed) = (self.port.device.clone(), self.port.number, self.speed);
        daemon.ask(AdminRequest::SetSpeed { name, port, speed, while_connected })?;
        let text = speed.map_or("clear".into(), |speed| words::rate_name(speed.mbit * 1000));
        Ok(daemon.report_fault(&self.port.device, port, format!("speed {text}"))?)
    }
}
