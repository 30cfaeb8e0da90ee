//! The daemon's command line, from which `uhca` also makes its manual page.

#![forbid(unsafe_code)]

use std::path::PathBuf;

use clap::Parser;

/// Keeps uhca's devices and turns link changes into port events. Runs in the foreground.
#[derive(Parser)]
#[command(name = "uhca-eventd", version)]
pub struct DaemonArgs {
    /// Serve every user, from /run/uhca unless UHCA_RUNTIME_DIR is set
    #[arg(long)]
    pub system: bool,
    /// Take devices and settings from this TOML file, and read it again on SIGHUP
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Only check the file of --config, and exit
    #[arg(long, requires = "config")]
    pub check: bool,
    /// Do not come back after a crash, since a supervisor sees to that. NOTIFY_SOCKET implies it
    #[arg(long)]
    pub no_restart: bool,
    /// Wait for the end of the parent, which is the daemon, and then take its place
    #[arg(long, hide = true)]
    pub standby: bool,
    /// How many daemons in a row have died before this one
    #[arg(long, hide = true, default_value_t = 0)]
    pub restarts: u32,
    /// How `uhca` starts it: detach, close standard error once ready, and end when idle
    #[arg(long, hide = true, conflicts_with_all = ["system", "config", "check"])]
    pub on_demand: bool,
}
