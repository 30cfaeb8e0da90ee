//! `uhca run`.

use std::ffi::OsString;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use uhca_control::admin::Lease;

use crate::args::Selection;
use crate::environment;

#[derive(Debug, thiserror::Error)]
pub enum CannotExecute {
    #[error("cannot run {0:?}: command not found; check its name and PATH")]
    NotFound(OsString),
    #[error("cannot run {0:?}: {1}; check that it is an executable file")]
    Other(OsString, io::Error),
}

impl CannotExecute {
    /// As a shell's.
    pub fn exit_code(&self) -> ExitCode {
        ExitCode::from(match self {
            Self::NotFound(_) => 127,
            Self::Other(..) => 126,
        })
    }
}

/// Becomes the command, so its signals and exit status need no passing on. Returns only an error.
pub fn run(selection: &Selection, words: &[OsString]) -> Result<()> {
    let (program, arguments) = words.split_first().context("no command was given")?;
    let (variables, _daemon) = environment::prepare(selection, Lease::Process)?;
    let mut command = Command::new(program);
    for (name, value) in variables {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
    let error = command.args(arguments).exec();
    Err(match error.kind() {
        io::ErrorKind::NotFound => CannotExecute::NotFound(program.clone()).into(),
        _ => CannotExecute::Other(program.clone(), error).into(),
    })
}
