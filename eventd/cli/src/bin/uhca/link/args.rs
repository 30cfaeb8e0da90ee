//! The arguments of `uhca link`.

use std::time::Duration;

use clap::Subcommand;

use crate::owner::ON_ADOPTED;
use crate::words;

#[derive(Subcommand)]
pub enum LinkCommand {
    /// Add a device with one port for each interface, or a device of a driver
    #[command(
        override_usage = "uhca link add NAME netdev IF [netdev IF]... [gid-order uhca|rxe|mlx5]\n       \
                                uhca link add NAME driver DRIVER [KEY VALUE]..."
    )]
    Add {
        /// The name that programs will see
        name: String,
        /// `netdev` and an interface for each port; or `driver`, its name or path, and its options
        #[arg(value_name = "WORD", allow_negative_numbers = true)]
        words: Vec<String>,
    },
    /// Delete a device; programs that have it open get IBV_EVENT_DEVICE_FATAL
    #[command(alias = "del")]
    Delete { name: String },
    /// Give a kernel RDMA device uhca's port events in place of the kernel's
    Adopt {
        /// The kernel's name for it, such as mlx5_0 or rxe0
        #[arg(value_name = "DEVICE")]
        name: String,
    },
    /// Let an adopted device have the kernel's own port events again
    Release {
        #[arg(value_name = "DEVICE")]
        name: String,
    },
    /// List the ports of all devices, the kernel's too, or of one
    Show {
        #[arg(value_name = "NAME[/PORT]")]
        only: Option<String>,
    },
    /// Hold a port down, let it follow its link again, or set its hold-down time
    #[command(
        subcommand_value_name = "SETTING",
        subcommand_help_heading = "Settings",
        disable_help_subcommand = true,
        after_help = ON_ADOPTED
    )]
    Set {
        #[arg(value_name = "NAME/PORT")]
        port: String,
        #[command(subcommand)]
        setting: Setting,
    },
}

#[derive(Subcommand)]
pub enum Setting {
    /// Hold the port down
    Down,
    /// Let it follow its link again
    Up,
    /// Set how long its link must have been up again before the port follows
    HoldDown {
        /// Such as 500ms or 2s; 0 for no wait
        #[arg(value_parser = words::duration)]
        duration: Duration,
    },
}
