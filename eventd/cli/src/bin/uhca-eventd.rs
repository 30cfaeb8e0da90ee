//! The daemon's program.

#![forbid(unsafe_code)]

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::RawFd;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;
use nix::sys::stat;
use nix::unistd;
use tracing_subscriber::filter::LevelFilter;
use uhca_cli::DaemonArgs;
use uhca_daemon::{AlreadyRunning, Daemon, Mode, check_config};
use uhca_ipc::location::{Location, Origin, SYSTEM_DIR};

fn main() -> ExitCode {
    let args = DaemonArgs::parse();
    let result = match args.config.as_deref() {
        _ if args.on_demand => on_demand(),
        Some(file) if args.check => check_config(file),
        config => foreground(args.system, config),
    };
    let Err(error) = result else { return ExitCode::SUCCESS };
    // On demand, `uhca` passes the line on under its own name.
    let prefix = if args.on_demand { "" } else { "uhca-eventd: " };
    let _ = writeln!(io::stderr(), "{prefix}{error:#}");
    ExitCode::FAILURE
}

fn foreground(system: bool, config: Option<&Path>) -> Result<()> {
    let level = std::env::var("UHCA_LOG").ok().filter(|level| !level.is_empty());
    let level = level.and_then(|level| level.parse().ok()).unwrap_or(LevelFilter::INFO);
    let log = tracing_subscriber::fmt().with_writer(io::stderr).log_internal_errors(false);
    log.with_max_level(level).with_target(false).init();
    if system {
        let default = Location { dir: SYSTEM_DIR.into(), origin: Origin::System };
        start(&Location::named()?.unwrap_or(default), Mode::System, config)?.run()
    } else {
        start(&Location::find()?, Mode::User, config)?.run()
    }
}

fn on_demand() -> Result<()> {
    let location = Location::find()?;
    // A second fork, so that the command of `uhca run` is not left with a child it never made.
    unistd::daemon(false, true).context("cannot detach the daemon")?;
    close_inherited_files();
    let daemon = match start(&location, Mode::OnDemand, None) {
        Err(error) if error.is::<AlreadyRunning>() => return Ok(()),
        result => result?,
    };
    unistd::dup2_stderr(File::options().write(true).open("/dev/null")?)?;
    daemon.run()
}

fn start(location: &Location, mode: Mode, config: Option<&Path>) -> Result<Daemon> {
    // Who may come in is for the directory and the socket to say, not for the caller's umask.
    stat::umask(stat::Mode::from_bits_truncate(0o022));
    Daemon::start(location, mode, config)
}

/// Whoever waits for the end of a pipe that the caller had must not wait for the daemon.
fn close_inherited_files() {
    let entries = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let fds: Vec<RawFd> = entries.filter_map(|it| it.file_name().to_str()?.parse().ok()).collect();
    for fd in fds.into_iter().filter(|&fd| fd > 2) {
        let _ = unistd::close(fd);
    }
}
