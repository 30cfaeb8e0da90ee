//! The arguments of `uhca inject sweep`.

use std::ffi::OsString;
use std::time::Duration;

use uhca_control::failure::{Effect, Failure};

use crate::selection::Selection;
use crate::words;

const VERDICTS: &str = "\
The command first runs without a failure, and has to succeed. A later run is reported as:

  crashed  A process died of SIGSEGV, SIGABRT or the like.
  hung     At the timeout, the process that failed still ran, or one that had been told of an error.
  leaked   A process exited with more objects than in the first run.

A run whose other processes only wait for the one that failed is ended early, and not reported.
The status is 1 if any run is reported.";

#[derive(clap::Args)]
#[command(after_help = VERDICTS)]
pub struct SweepArgs {
    #[command(flatten)]
    pub selection: Selection,
    /// Fail only this call, or `completion`; may be repeated
    #[arg(long = "call", value_name = "VERB", value_parser = call_name)]
    pub calls: Vec<&'static str>,
    /// How many of a process's posts, completions and the like to fail: the first, the last, and others at random
    #[arg(long, value_name = "N", default_value = "3", value_parser = words::count)]
    pub data_points: u32,
    /// Try only so many of the points, chosen at random
    #[arg(long, value_name = "N", value_parser = words::count)]
    pub sample: Option<u32>,
    /// Chooses what is random
    #[arg(long, value_name = "N", default_value = "0", value_parser = words::seed)]
    pub seed: u64,
    /// How long one run may take [default: 3s more than ten times the first run]
    #[arg(long, value_name = "DURATION", value_parser = words::duration)]
    pub timeout: Option<Duration>,
    /// Start no further run after this time
    #[arg(long, value_name = "DURATION", value_parser = words::duration)]
    pub time_limit: Option<Duration>,
    /// Do not report objects that are left
    #[arg(long)]
    pub allow_leaks: bool,
    /// Repeat one point of a report, and show the command's output
    #[arg(long, value_name = "POINT", conflicts_with_all = ["calls", "data_points", "sample", "seed"])]
    pub only: Option<Failure>,
    /// Print JSON
    #[arg(short, long)]
    pub json: bool,
    /// A program and its arguments, to run as `uhca run` does
    #[arg(last = true, required = true)]
    pub command: Vec<OsString>,
}

fn call_name(text: &str) -> Result<&'static str, String> {
    Effect::parse(text, None).map(Effect::name)
}
