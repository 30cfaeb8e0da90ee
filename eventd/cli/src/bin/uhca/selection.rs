//! The options that choose a program's devices.

use uhca_control::fabric::Placement;
use uhca_control::failure::Failure;

/// Which of uhca's devices a program sees, and how they reach local peers.
#[derive(clap::Args, Clone, Default)]
pub struct Selection {
    /// Show only the device on this interface, made if there is none; may be repeated
    #[arg(long = "netdev", value_name = "IF")]
    pub netdevs: Vec<String>,
    /// Show this HCA of the loaded fabric, named by description, id or GUID; may be repeated
    #[arg(long = "node", value_name = "NAME")]
    pub nodes: Vec<String>,
    /// Show all HCAs of this host of the loaded fabric, under their names in the topology
    #[arg(long, value_name = "NAME", conflicts_with = "nodes")]
    pub host: Option<String>,
    /// Reach peers on this host by RoCE v2 too, not through shared memory
    #[arg(long)]
    pub wire: bool,
    /// Move registered pages to where peers of the same user can map them, for faster reads, writes and atomics
    #[arg(long)]
    pub map_memory: bool,
    /// Fail each process's Nth such call, or with completion:N[:STATUS] its Nth send request; @PROGRAM at the end spares other programs; may be repeated
    #[arg(long = "fail", value_name = "VERB:N[:ERRNO]")]
    pub failures: Vec<Failure>,
    /// Let `uhca inject call` fail calls while the program runs, as --fail does too
    #[arg(long)]
    pub fail_later: bool,
    /// End the program at its first misuse of verbs, with a report and status 66
    #[arg(long)]
    pub strict: bool,
}

impl Selection {
    pub fn placement(&self) -> Option<Placement> {
        let nodes = (!self.nodes.is_empty()).then(|| Placement::Nodes(self.nodes.clone()));
        nodes.or_else(|| self.host.clone().map(Placement::Host))
    }
}
