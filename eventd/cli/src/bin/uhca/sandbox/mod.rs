//! `uhca run --sandbox`: a private host, made of namespaces, that ends with its command.
//!
//! It takes three processes. The caller's stays outside the PID namespace and stands for the command.
//! Its child is the namespace's init, which sets the host up and starts the command. When init
//! ends, the kernel kills all else, and the mounts and links go with the last process.

mod mounts;
mod namespaces;
mod network;
mod obstacle;
mod processes;

use std::env;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::value_parser;
use uhca_control::admin::AdminRequest;
use uhca_ipc::location::{
    DAEMON_DIR_VAR, DEVICES_VAR, HOLD_VAR, HOST_VAR, NODE_VAR, RUNTIME_DIR_VAR, SYSTEM_DIR,
};

use self::processes::Side;
use crate::daemon::Daemon;

/// The ports of all devices together. Each has an address in one /24.
const MAX_LINKS: u8 = 64;

#[derive(clap::Args)]
pub struct SandboxArgs {
    /// Give the command a private host, with its own daemon, network and /sys
    #[arg(long = "sandbox", id = "sandbox")]
    pub is_wanted: bool,
    /// How many devices the sandbox has
    #[arg(long, value_name = "N", requires = "sandbox", default_value_t = 1)]
    #[arg(value_parser = value_parser!(u8).range(1..=i64::from(MAX_LINKS)))]
    devices: u8,
    /// How many ports each of them has
    #[arg(long, value_name = "N", requires = "sandbox", default_value_t = 1)]
    #[arg(value_parser = value_parser!(u8).range(1..=16))]
    ports: u8,
}

/// Calls `become_command` in a process of a new sandbox, and ends as that process does.
pub fn run(args: &SandboxArgs, become_command: impl FnOnce() -> Result<()>) -> Result<ExitCode> {
    let SandboxArgs { devices, ports, .. } = *args;
    let links = devices.saturating_mul(ports);
    ensure!(
        links <= MAX_LINKS,
        "a sandbox has at most {MAX_LINKS} ports in all; lower --devices or --ports"
    );
    namespaces::unshare()?;
    let init = match processes::fork_init()? {
        Side::Outside(outside) => return outside.wait(),
        Side::Init(init) => init,
    };
    leave_outer_daemon();
    mounts::set_up()?;
    network::set_up(links)?;
    namespaces::pass_on_network_capabilities()?;
    for device in 0..devices {
        let netdevs = (0..ports).map(|port| network::netdev(device * ports + port)).collect();
        Daemon::start_and_ask(AdminRequest::AddDevice {
            name: format!("uhca{device}"),
            netdevs,
            gid_order: Default::default(),
        })?;
    }
    init.run(become_command)
}

/// What an outer `uhca run` or `uhca env` has chosen means nothing on this host.
#[allow(unsafe_code)]
fn leave_outer_daemon() {
    // SAFETY: this process has just been forked, so it has no other thread.
    unsafe {
        for name in [DAEMON_DIR_VAR, DEVICES_VAR, HOLD_VAR, HOST_VAR, NODE_VAR] {
            env::remove_var(name);
        }
        env::set_var(RUNTIME_DIR_VAR, SYSTEM_DIR);
    }
}
