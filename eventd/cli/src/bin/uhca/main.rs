//! The `uhca` command.

#![deny(unsafe_code)]

mod args;
mod daemon;
mod doctor;
mod driver;
mod embedded;
mod environment;
mod fabric;
mod filter;
mod generate;
mod inject;
mod install;
mod ipoib;
mod ivshmem;
mod kernel;
mod link;
mod monitor;
mod output;
mod owner;
mod resource;
mod run;
mod sandbox;
mod selection;
mod statistic;
mod stop;
mod wait;
mod words;

use std::process::ExitCode;

use clap::Parser;

use crate::args::{Args, Command};

fn main() -> ExitCode {
    execute(Args::parse().command).unwrap_or_else(|error| {
        output::note(one_line(&error));
        error.downcast_ref().map_or(ExitCode::FAILURE, run::CannotExecute::exit_code)
    })
}

fn execute(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Run(args) => return run::execute(args),
        Command::Env { selection, json, plain } => environment::print(&selection, json, plain)?,
        Command::Link { command, json } => link::execute(command, json)?,
        Command::Resource { command, json } => resource::execute(command, json)?,
        Command::Statistic { command, json } => statistic::execute(command, json)?,
        Command::Monitor { mads: true, json, .. } => monitor::mads::run(json)?,
        Command::Monitor { only, json, .. } => monitor::run(only.as_deref(), json)?,
        Command::Inject { command } => return inject::execute(command),
        Command::Wait(args) => wait::execute(args)?,
        Command::Fabric { command } => fabric::execute(command)?,
        Command::Driver { command } => return driver::execute(command),
        Command::DriverChild { command } => driver::execute_child(command)?,
        Command::Doctor { program, json } => return doctor::run(program.as_deref(), json),
        Command::Probe { probe } => doctor::probe::execute(probe)?,
        Command::Ipoib(args) => ipoib::execute(args)?,
        Command::Ivshmem { command } => ivshmem::execute(command)?,
        Command::Stop { force } => stop::execute(force)?,
        Command::Generate { dir } => generate::write_all(&dir)?,
    }
    Ok(ExitCode::SUCCESS)
}

/// The error and its causes, but for those that it has quoted already.
fn one_line(error: &anyhow::Error) -> String {
    let causes = error.chain().skip(1).map(ToString::to_string);
    causes.fold(error.to_string(), |line, cause| {
        if line.ends_with(&cause) { line } else { format!("{line}: {cause}") }
    })
}
