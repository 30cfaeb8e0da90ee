//! `uhca run`.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use uhca_control::admin::Lease;
use uhca_ipc::location::{CAPTURE_VAR, DEVICES_VAR, HOST_VAR, NODE_VAR};
use uhca_pages::device::LinkLayer;
use uhca_wire::pcap::Format;

use crate::daemon::Daemon;
use crate::environment;
use crate::sandbox::{self, SandboxArgs};
use crate::selection::Selection;

#[derive(clap::Args)]
pub struct RunArgs {
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    sandbox: SandboxArgs,
    /// Write the packets that the command sends and receives to this pcap file
    #[arg(long, value_name = "FILE")]
    capture: Option<PathBuf>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn execute(args: RunArgs) -> Result<ExitCode> {
    let become_command = || run(&args.selection, args.capture.as_deref(), &args.command, &[]);
    if !args.sandbox.is_wanted {
        return become_command().map(|()| ExitCode::SUCCESS);
    }
    ensure!(
        args.selection.placement().is_none(),
        "a new sandbox has no fabric; run `uhca fabric load` and this `uhca run` inside it"
    );
    sandbox::run(&args.sandbox, become_command)
}

#[derive(Debug, thiserror::Error)]
pub enum CannotExecute {
    #[error("cannot run {0:?}: command not found; check its name and PATH")]
    NotFound(OsString),
    #[error("cannot run {0:?}: {1}; check that it is an executable file")]
    Other(OsString, io::Error),
}

impl CannotExecute {
    /// Returns the code that a shell would give.
    pub fn exit_code(&self) -> ExitCode {
        ExitCode::from(match self {
            Self::NotFound(_) => 127,
            Self::Other(..) => 126,
        })
    }
}

/// Makes an empty capture, and returns a path that holds in any process and directory.
fn start_capture(file: &Path, format: Format) -> Result<PathBuf> {
    ensure!(fs::metadata(file).ok().is_none_or(|it| it.is_file()), "it is not a regular file");
    fs::write(file, format.file_header())?;
    Ok(fs::canonicalize(file)?)
}

/// A file holds the packets of one link layer, which is that of the program's first device.
fn capture_format(variables: &environment::Variables, daemon: &mut Daemon) -> Result<Format> {
    if [NODE_VAR, HOST_VAR].iter().any(|name| variables.get(name).is_some_and(Option::is_some)) {
        return Ok(Format::Erf);
    }
    let chosen =
        variables.get(DEVICES_VAR).cloned().unwrap_or_else(|| std::env::var_os(DEVICES_VAR));
    let chosen = chosen.as_deref().and_then(|names| names.to_str()?.split(',').next());
    let mut devices = daemon.devices()?.into_iter().filter(|device| !device.is_of_fabric());
    let first = devices.find(|device| chosen.is_none_or(|name| name.trim() == device.name));
    let is_infiniband = first.is_some_and(|device| device.link_layer == LinkLayer::InfiniBand);
    Ok(if is_infiniband { Format::Erf } else { Format::Cooked })
}

/// Becomes the command, so its signals and exit status need no passing on. Returns only an error.
pub fn run(
    selection: &Selection,
    capture: Option<&Path>,
    words: &[OsString],
    more_variables: &[(&str, &str)],
) -> Result<()> {
    let (program, arguments) = words.split_first().context("no command was given")?;
    let (variables, mut daemon) = environment::prepare(selection, Lease::Process)?;
    let format = capture.map(|_| capture_format(&variables, &mut daemon)).transpose()?;
    let mut command = Command::new(program);
    for (name, value) in variables {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
    if let Some((file, format)) = capture.zip(format) {
        let path =
            start_capture(file, format).with_context(|| format!("cannot capture to {file:?}"))?;
        command.env(CAPTURE_VAR, path);
    }
    let error = command.envs(more_variables.iter().copied()).args(arguments).exec();
    Err(match error.kind() {
        io::ErrorKind::NotFound => CannotExecute::NotFound(program.clone()).into(),
        _ => CannotExecute::Other(program.clone(), error).into(),
    })
}
