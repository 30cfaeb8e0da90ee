//! The command line. It follows iproute2's `rdma`.

use std::ffi::OsString;

use clap::{Parser, Subcommand, ValueEnum};

/// An RDMA adapter in user space.
#[derive(Parser)]
#[command(name = "uhca", version)]
pub struct Args {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run a command with uhca's devices
    Run {
        #[command(flatten)]
        selection: Selection,
        /// The program and its arguments
        #[arg(required = true, trailing_var_arg = true)]
        command: Vec<OsString>,
    },
    /// Print the environment that `run` sets; the daemon then stays until `uhca stop`
    Env {
        #[command(flatten)]
        selection: Selection,
        /// Print a JSON object
        #[arg(long)]
        json: bool,
        /// Print NAME=VALUE lines without quotes, for environment files
        #[arg(long, conflicts_with = "json")]
        plain: bool,
    },
    /// Add, delete, show and change devices
    Link {
        #[command(subcommand)]
        command: Option<LinkCommand>,
        /// Print listings as JSON
        #[arg(long, global = true)]
        json: bool,
    },
    /// End the daemon
    Stop,
}

/// Which of uhca's devices a program sees.
#[derive(clap::Args)]
pub struct Selection {
    /// Show only the device on this interface, made if there is none; may be repeated
    #[arg(long = "netdev", value_name = "IF")]
    pub netdevs: Vec<String>,
}

#[derive(Subcommand)]
pub enum LinkCommand {
    /// Add a device with one port for each interface
    #[command(override_usage = "uhca link add NAME netdev IF [netdev IF]...")]
    Add {
        /// The name that programs will see
        name: String,
        /// The word `netdev` and an interface, once for each port
        #[arg(value_name = "netdev IF")]
        ports: Vec<String>,
    },
    /// Delete a device; programs that have it open get IBV_EVENT_DEVICE_FATAL
    #[command(alias = "del")]
    Delete { name: String },
    /// List the ports of all devices, or of one
    Show {
        #[arg(value_name = "NAME[/PORT]")]
        only: Option<String>,
    },
    /// Hold a port down, or let it follow its link again
    Set {
        #[arg(value_name = "NAME/PORT")]
        port: String,
        state: AdminState,
    },
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum AdminState {
    Down,
    Up,
}
