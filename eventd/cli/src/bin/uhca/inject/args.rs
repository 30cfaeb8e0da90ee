//! The arguments of `uhca inject`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgGroup, Subcommand};

use super::fault::Fault;
use super::sweep::args::SweepArgs;
use crate::owner::ON_ADOPTED;
use crate::selection::Selection;
use crate::words;

const SCRIPT_FORMAT: &str = "\
A script starts with the line `uhca-script 1`, and has one step a line. `#` starts a comment.

  sleep DURATION
  down NAME/PORT
  up NAME/PORT
  flap NAME/PORT [count N] down DURATION up DURATION
  packets NAME/PORT [loss P%] [corrupt P%] [duplicate P%] [reorder P%] [delay DURATION]
          [rate RATE] [seed N]
  packets NAME/PORT clear
  event NAME[/PORT] EVENT [spurious]

`uhca wait` and the other faults of `uhca inject` are steps too, and need no dashes there:

  wait qps uhca0 count 2 timeout 10s

The status is the command's, or 1 if it succeeds before the script's first fault.";

#[derive(Subcommand)]
pub enum InjectCommand {
    /// Cause one event; port-err holds the port down, and port-active releases it
    #[command(after_help = ON_ADOPTED)]
    Event {
        #[arg(value_name = "NAME[/PORT]")]
        target: String,
        /// port-err, port-active, gid-change, lid-change, pkey-change, sm-change, client-reregister or device-fatal
        event: String,
        /// Send port-err or port-active without changing the port's state
        #[arg(long)]
        spurious: bool,
    },
    /// Take a port down and up
    #[command(after_help = ON_ADOPTED)]
    Flap {
        #[arg(value_name = "NAME/PORT")]
        port: String,
        /// How many times
        #[arg(long, value_name = "N", default_value = "1", value_parser = words::count)]
        count: u32,
        /// How long it stays down each time
        #[arg(long, value_name = "DURATION", default_value = "1s", value_parser = words::duration)]
        down: Duration,
        /// How long it stays up in between
        #[arg(long, value_name = "DURATION", default_value = "1s", value_parser = words::duration)]
        up: Duration,
    },
    /// Lose, corrupt, duplicate, reorder, delay or slow the packets that a port sends, until cleared
    #[command(group(ArgGroup::new("fault").required(true).multiple(true)))]
    Packets {
        #[arg(value_name = "NAME/PORT")]
        port: String,
        /// The chance that a packet is lost
        #[arg(long, group = "fault", value_name = "P%", value_parser = words::chance)]
        loss: Option<u32>,
        /// The chance that it arrives with a bad ICRC
        #[arg(long, group = "fault", value_name = "P%", value_parser = words::chance)]
        corrupt: Option<u32>,
        /// The chance that it is sent twice
        #[arg(long, group = "fault", value_name = "P%", value_parser = words::chance)]
        duplicate: Option<u32>,
        /// The chance that later ones overtake it
        #[arg(long, group = "fault", value_name = "P%", value_parser = words::chance)]
        reorder: Option<u32>,
        /// How long every packet is held
        #[arg(long, group = "fault", value_name = "DURATION", value_parser = words::delay)]
        delay: Option<u32>,
        /// The most that the port sends, such as 100mbit
        #[arg(long, group = "fault", value_parser = words::rate)]
        rate: Option<u32>,
        /// Chooses the pattern
        #[arg(long, value_name = "N", default_value = "0", value_parser = words::seed)]
        seed: u64,
        /// End the port's packet faults
        #[arg(long, group = "fault")]
        #[arg(conflicts_with_all = ["loss", "corrupt", "duplicate", "reorder", "delay", "rate", "seed"])]
        clear: bool,
    },
    #[command(flatten)]
    Fault(Fault),
    /// Run a command once for each call that can fail, and report crashes, hangs and leaks
    Sweep(SweepArgs),
    /// Play a file of timed steps, alone or beside a command
    #[command(mut_arg("netdevs", |arg| arg.requires("command")))]
    #[command(mut_arg("failures", |arg| arg.requires("command")))]
    #[command(mut_arg("wire", |arg| arg.requires("command")))]
    #[command(mut_arg("map_memory", |arg| arg.requires("command")))]
    #[command(mut_arg("strict", |arg| arg.requires("command")))]
    #[command(after_help = format!("{SCRIPT_FORMAT}\n\n{ON_ADOPTED}"))]
    Script {
        /// The script, or - for standard input
        file: PathBuf,
        #[command(flatten)]
        selection: Selection,
        /// A program and its arguments, to run as `uhca run` does
        #[arg(last = true)]
        command: Vec<OsString>,
    },
}
