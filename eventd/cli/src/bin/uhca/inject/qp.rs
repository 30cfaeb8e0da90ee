//! `uhca inject qp`.

use anyhow::Result;
use clap::ArgGroup;
use uhca_control::object_fault::ObjectFault;
use uhca_pages::faults::PacketFaults;

use super::packets;
use super::selector::SelectorArgs;
use crate::daemon::Daemon;
use crate::words;

#[derive(Debug, Clone, PartialEq, Eq, clap::Args)]
#[command(group(ArgGroup::new("fault").required(true).multiple(true)))]
pub struct QpFault {
    #[command(flatten)]
    pub selector: SelectorArgs,
    /// At most so many QPs of each process, the lowest numbers first
    #[arg(long, value_name = "N", value_parser = words::count)]
    count: Option<u32>,
    /// Move the QPs to ERR, with IBV_EVENT_QP_FATAL
    #[arg(long, group = "fault", conflicts_with_all = ["loss", "delay", "seed", "clear"])]
    error: bool,
    /// The chance that a packet which they send is lost
    #[arg(long, group = "fault", value_name = "P%", value_parser = words::chance)]
    loss: Option<u32>,
    /// How long each packet that they send is held
    #[arg(long, group = "fault", value_name = "DURATION", value_parser = words::delay)]
    delay: Option<u32>,
    /// Chooses the pattern of losses
    #[arg(long, value_name = "N", default_value = "0", value_parser = words::seed)]
    seed: u64,
    /// End their loss and delay
    #[arg(long, group = "fault", conflicts_with_all = ["loss", "delay", "seed"])]
    clear: bool,
}

impl QpFault {
    pub fn apply(&self, daemon: &mut Daemon, while_connected: bool) -> Result<()> {
        let (fault, effect) = if self.error {
            (ObjectFault::QpError, "error".to_owned())
        } else {
            let loss = self.loss.unwrap_or(0);
            let delay_micros = self.delay.unwrap_or(0);
            let seed = self.seed;
            let text =
                packets::describe(PacketFaults { loss, delay_micros, seed, ..Default::default() });
            (ObjectFault::QpPackets { loss, delay_micros, seed }, text)
        };
        self.selector.inject(daemon, fault, self.count, &effect, while_connected)
    }
}
