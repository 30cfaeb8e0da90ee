//! The daemon's program.

#![forbid(unsafe_code)]

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::RawFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::Parser;
use nix::sys::signal::SigSet;
use nix::sys::{prctl, stat};
use nix::unistd;
use tracing_subscriber::filter::LevelFilter;
use uhca_cli::DaemonArgs;
use uhca_control::admin::AdminRequest;
use uhca_control::message::Request;
use uhca_daemon::{AlreadyRunning, Daemon, Mode, Settings, check_config, stand_by};
use uhca_ipc::client::{Client, Error};
use uhca_ipc::location::{Location, LocationKind, SYSTEM_DIR};

/// How long a daemon that has the directory may take to say whether it gives way, and to do so.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(2);

fn main() -> ExitCode {
    let args = DaemonArgs::parse();
    let result = match args.config.as_deref() {
        Some(file) if args.check => check_config(file),
        _ if args.standby => standby(&args),
        _ if args.on_demand => on_demand(&args),
        _ => foreground(&args),
    };
    let Err(error) = result else { return ExitCode::SUCCESS };
    // On demand, `uhca` passes the line on under its own name.
    let prefix = if args.on_demand { "" } else { "uhca-eventd: " };
    let _ = writeln!(io::stderr(), "{prefix}{error:#}");
    ExitCode::FAILURE
}

fn start_log() {
    let level = std::env::var("UHCA_LOG").ok().filter(|level| !level.is_empty());
    let level = level.and_then(|level| level.parse().ok()).unwrap_or(LevelFilter::INFO);
    let log = tracing_subscriber::fmt().with_writer(io::stderr).log_internal_errors(false);
    log.with_max_level(level).with_target(false).init();
}

fn location(args: &DaemonArgs) -> io::Result<Location> {
    let system = Location { dir: SYSTEM_DIR.into(), kind: LocationKind::System };
    if args.system { Ok(Location::named()?.unwrap_or(system)) } else { Location::find() }
}

/// This very program once more, even if its file has been replaced by another release.
fn again(args: &DaemonArgs, name: &str, restarts: u32) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0(name).arg(format!("--restarts={restarts}")).stdin(Stdio::null());
    command.args(args.system.then_some("--system")).args(args.on_demand.then_some("--on-demand"));
    if let Some(file) = &args.config {
        command.arg("--config").arg(file);
    }
    command
}

fn standby(args: &DaemonArgs) -> Result<()> {
    prctl::set_name(c"uhca-standby")?;
    SigSet::all().thread_unblock()?;
    start_log();
    let Some(restarts) = stand_by(&location(args)?.dir, args.restarts) else { return Ok(()) };
    Err(again(args, "uhca-eventd", restarts).exec()).context("cannot restart")
}

fn foreground(args: &DaemonArgs) -> Result<()> {
    start_log();
    let location = location(args)?;
    let give_up_at = Instant::now() + HANDOVER_TIMEOUT;
    let request = Request::Admin(AdminRequest::GiveWay { after_crash: args.restarts > 0 });
    loop {
        let taken = match start(&location, args) {
            Err(error) if error.is::<AlreadyRunning>() => error,
            result => return result?.run(),
        };
        // A supervisor that starts a new daemon after a crash must not find the standby in its way.
        let asked = Client::connect_within(&location.dir, HANDOVER_TIMEOUT)
            .and_then(|mut it| it.call(&request, &[]));
        if !matches!(asked, Ok(_) | Err(Error::NoDaemon | Error::Io(_)))
            || Instant::now() > give_up_at
        {
            return if args.restarts > 0 { Ok(()) } else { Err(taken) };
        }
        std::thread::sleep(HANDOVER_TIMEOUT / 200);
    }
}

fn on_demand(args: &DaemonArgs) -> Result<()> {
    let location = Location::find()?;
    // A second fork, so that the command of `uhca run` is not left with a child it never made.
    unistd::daemon(false, true).context("cannot detach the daemon")?;
    close_inherited_files();
    let daemon = match start(&location, args) {
        Err(error) if error.is::<AlreadyRunning>() => return Ok(()),
        result => result?,
    };
    unistd::dup2_stderr(File::options().write(true).open("/dev/null")?)?;
    daemon.run()
}

fn start(location: &Location, args: &DaemonArgs) -> Result<Daemon> {
    // Who may come in is for the directory and the socket to say, not for the caller's umask.
    stat::umask(stat::Mode::from_bits_truncate(0o022));
    // After a restart it would be called "exe".
    prctl::set_name(c"uhca-eventd")?;
    let mode = match (args.on_demand, args.system) {
        (true, _) => Mode::OnDemand,
        (_, true) => Mode::System,
        _ => Mode::User,
    };
    let mut standby = again(args, "uhca-standby", args.restarts);
    standby.arg("--standby");
    if args.on_demand {
        // `uhca` waits for the end of standard error.
        standby.stderr(Stdio::null());
    }
    let is_supervised = args.no_restart || std::env::var_os("NOTIFY_SOCKET").is_some();
    let standby = (!is_supervised).then_some(standby);
    let config = args.config.as_deref();
    Daemon::start(location, Settings { mode, config, standby, is_restart: args.restarts > 0 })
}

/// Whoever waits for the end of a pipe that the caller had must not wait for the daemon.
fn close_inherited_files() {
    let entries = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let fds: Vec<RawFd> = entries.filter_map(|it| it.file_name().to_str()?.parse().ok()).collect();
    for fd in fds.into_iter().filter(|&fd| fd > 2) {
        let _ = unistd::close(fd);
    }
}
