//! The command line. It follows iproute2's `rdma`.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Parser, Subcommand};
use uhca_ipoib::address::FULL_MEMBER;

use crate::driver::args::{ChildCommand, DriverCommand};
use crate::fabric::args::FabricCommand;
use crate::inject::args::InjectCommand;
use crate::ivshmem::args::IvshmemCommand;
use crate::link::args::LinkCommand;
use crate::owner::ON_ADOPTED;
use crate::run::RunArgs;
use crate::selection::Selection;
use crate::wait::WaitArgs;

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
    Run(RunArgs),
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
    /// Add, delete, adopt, show and change devices
    Link {
        #[command(subcommand)]
        command: Option<LinkCommand>,
        /// Print listings as JSON
        #[arg(long, global = true)]
        json: bool,
    },
    /// List QPs, CQs and MRs by process
    #[command(alias = "res")]
    Resource {
        #[command(subcommand)]
        command: Option<ResourceCommand>,
        /// Print a JSON object
        #[arg(long, global = true)]
        json: bool,
    },
    /// Print each port's counters of packets, bytes, retries and errors
    #[command(alias = "stat")]
    Statistic {
        #[command(subcommand)]
        command: Option<StatisticCommand>,
        /// Print a JSON array
        #[arg(long, global = true)]
        json: bool,
    },
    /// Print each port and device event as it happens, with its cause
    Monitor {
        /// Leave out the events of other devices; this one need not exist yet
        #[arg(value_name = "NAME[/PORT]")]
        only: Option<String>,
        /// Print the fabric's management datagrams instead
        #[arg(long, conflicts_with = "only")]
        mads: bool,
        /// Print one JSON object a line
        #[arg(long)]
        json: bool,
    },
    /// Cause events, flaps, packet faults and scripted faults
    #[command(after_help = ON_ADOPTED)]
    Inject {
        #[command(subcommand)]
        command: InjectCommand,
    },
    /// Wait for a port's state, an open device, a listener, connected QPs or traffic
    Wait(WaitArgs),
    /// Load, show and change an InfiniBand fabric
    Fabric {
        #[command(subcommand)]
        command: Option<FabricCommand>,
    },
    /// Test a loadable driver, with no daemon
    Driver {
        #[command(subcommand)]
        command: DriverCommand,
    },
    /// Look for what is wrong, and name the remedy
    Doctor {
        /// Also check that preloading reaches this program
        program: Option<OsString>,
        /// Print a JSON array
        #[arg(long)]
        json: bool,
    },
    /// Make an IP interface over an HCA of the fabric, until this command is ended
    Ipoib(IpoibArgs),
    /// Join guests and hosts through the shared memory of QEMU's ivshmem device
    Ivshmem {
        #[command(subcommand)]
        command: IvshmemCommand,
    },
    /// End the daemon; in an environment from `uhca env`, only if no other job needs it
    Stop {
        /// End it whoever needs it
        #[arg(long)]
        force: bool,
    },
    /// Write the manual pages and shell completions, for packages
    #[command(hide = true)]
    Generate { dir: PathBuf },
    /// Be one of the processes of `driver check`
    #[command(hide = true)]
    DriverChild {
        #[command(subcommand)]
        command: ChildCommand,
    },
    /// Run one of the doctor's trials
    #[command(hide = true)]
    Probe {
        #[command(subcommand)]
        probe: crate::doctor::probe::Probe,
    },
}

#[derive(Subcommand)]
pub enum ResourceCommand {
    /// List all objects, or those of one kind, device, port or process
    #[command(
        override_usage = "uhca resource show [qp|srq|cq|mr|cm_id] [link NAME[/PORT]] [pid PID]"
    )]
    Show {
        /// A kind of object, then `link NAME[/PORT]` or `pid PID` or both
        filter: Vec<String>,
    },
}

#[derive(Subcommand)]
pub enum StatisticCommand {
    /// Print the counters of all ports, of one device or of one port
    #[command(override_usage = "uhca statistic show [link NAME[/PORT]]")]
    Show {
        /// The word `link` and NAME[/PORT]
        filter: Vec<String>,
    },
    /// Start them from zero
    #[command(override_usage = "uhca statistic reset [link NAME[/PORT]]")]
    Reset {
        /// The word `link` and NAME[/PORT]
        filter: Vec<String>,
    },
}

#[derive(Clone, clap::Args)]
pub struct IpoibArgs {
    /// The HCA of the loaded fabric, named by description, id or GUID
    #[arg(long, value_name = "NAME")]
    pub node: String,
    /// The HCA's port
    #[arg(long, default_value_t = 1)]
    pub port: u8,
    /// The partition of a child interface, in hexadecimal
    #[arg(long, default_value = "0xffff", value_parser = pkey)]
    pub pkey: u16,
    /// Print one JSON object a line
    #[arg(long)]
    pub json: bool,
    /// Write the interface's packets on the fabric to this pcap file
    #[arg(long, value_name = "FILE")]
    pub capture: Option<std::path::PathBuf>,
    /// The interface to make
    #[arg(value_name = "IFNAME")]
    pub name: String,
}

fn pkey(text: &str) -> Result<u16, &'static str> {
    let digits = text.strip_prefix("0x").or(text.strip_prefix("0X")).unwrap_or(text);
    let pkey = u16::from_str_radix(digits, 16).ok().filter(|pkey| pkey & !FULL_MEMBER != 0);
    pkey.map(|pkey| pkey | FULL_MEMBER).ok_or("a P_Key is 0x0001 to 0x7fff, or 0x8001 to 0xffff")
}
