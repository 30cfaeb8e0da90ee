//! The `uhca` command.

#![forbid(unsafe_code)]

mod args;
mod daemon;
mod environment;
mod install;
mod link;
mod output;
mod run;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;

use crate::args::{Args, Command};

fn main() -> ExitCode {
    let result = match Args::parse().command {
        Command::Run { selection, command } => run::run(&selection, &command),
        Command::Env { selection, json, plain } => environment::print(&selection, json, plain),
        Command::Link { command, json } => link::execute(command, json),
        Command::Stop => daemon::stop(),
    };
    let Err(error) = result else { return ExitCode::SUCCESS };
    let _ = writeln!(io::stderr(), "uhca: {}", one_line(&error));
    error.downcast_ref().map_or(ExitCode::FAILURE, run::CannotExecute::exit_code)
}

/// The error and its causes, but for those that it has quoted already.
fn one_line(error: &anyhow::Error) -> String {
    let causes = error.chain().skip(1).map(ToString::to_string);
    causes.fold(error.to_string(), |line, cause| {
        if line.ends_with(&cause) { line } else { format!("{line}: {cause}") }
    })
}
