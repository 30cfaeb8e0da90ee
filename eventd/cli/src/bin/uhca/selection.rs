//! The options that choose a program's devices.

/// Which of uhca's devices a program sees, and how they reach local peers.
#[derive(clap::Args)]
pub struct Selection {
    /// Show only the device on this interface, made if there is none; may be repeated
    #[arg(long = "netdev", value_name = "IF")]
    pub netdevs: Vec<String>,
    /// Show this HCA of the loaded fabric, named by description, id or GUID
    #[arg(long, value_name = "NAME")]
    pub node: Option<String>,
    /// Reach peers on this host by RoCE v2 too, not through shared memory
    #[arg(long)]
    pub wire: bool,
}
