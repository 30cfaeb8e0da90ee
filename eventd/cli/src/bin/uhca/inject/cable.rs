//! `uhca inject cable`.

use anyhow::Result;
use clap::{ArgGroup, Args, ValueEnum};
use uhca_control::fabric::{NodeFault, PortLoss};

use super::node_fault;
use crate::daemon::Daemon;
use crate::fabric::args::CableState;
use crate::fabric::node_and_port;
use crate::words;

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Packets {
    Data,
    Mads,
}

#[derive(Debug, Clone, PartialEq, Eq, Args)]
#[command(group(ArgGroup::new("fault").required(true)))]
#[command(override_usage = "uhca inject cable [OPTIONS] <NODE/PORT> <STATE|--loss <P%>|--clear>")]
pub struct CableArgs {
    /// Either end; a node is named by its description, id or GUID
    #[arg(value_name = "NODE/PORT", value_parser = node_and_port)]
    port: (String, u8),
    /// Pull the cable out, or put it back
    #[arg(group = "fault", ignore_case = true)]
    state: Option<CableState>,
    /// The chance that a packet is lost, in either direction
    #[arg(long, group = "fault", value_name = "P%", value_parser = words::chance)]
    loss: Option<u32>,
    /// Lose only verbs traffic, or only management datagrams
    #[arg(long, ignore_case = true, conflicts_with_all = ["state", "clear"])]
    only: Option<Packets>,
    /// Chooses the pattern
    #[arg(long, value_name = "N", default_value = "0", value_parser = words::seed)]
    #[arg(conflicts_with_all = ["state", "clear"])]
    seed: u64,
    /// End the cable's loss
    #[arg(long, group = "fault")]
    clear: bool,
}

impl CableArgs {
    pub fn apply(&self, daemon: &mut Daemon, while_connected: bool) -> Result<()> {
        let (fault, text) = self.fault();
        node_fault::set(daemon, &self.port.0, fault, format!("cable {text}"), while_connected)
    }

    fn fault(&self) -> (NodeFault, String) {
        let port = self.port.1;
        if let Some(state) = self.state {
            let is_pulled = state == CableState::Down;
            return (
                NodeFault::Cable { port, is_pulled },
                if is_pulled { "down" } else { "up" }.into(),
            );
        }
        let Some(chance) = self.loss.filter(|chance| *chance != 0) else {
            return (NodeFault::CableLoss { port, loss: None }, "clear".into());
        };
        let (data, mads, only) = match self.only {
            None => (chance, chance, ""),
            Some(Packets::Data) => (chance, 0, " only data"),
            Some(Packets::Mads) => (0, chance, " only mads"),
        };
        let seed = self.seed;
        let loss = Some(PortLoss { data, mads, attribute: None, seed });
        let text = format!("loss {}%{only} seed {seed}", words::percent(chance));
        (NodeFault::CableLoss { port, loss }, text)
    }
}
