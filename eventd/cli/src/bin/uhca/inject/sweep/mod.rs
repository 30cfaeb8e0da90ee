//! `uhca inject sweep`.

pub mod args;
mod family;
mod points;
mod records;
mod report;
mod run;
mod verdict;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use uhca_control::admin::Lease;

use self::args::SweepArgs;
use self::family::Family;
use self::report::{Report, Trial};
use self::run::{Interrupted, Run, Runner};
use self::verdict::Verdict;
use super::child::{self, Ending};
use crate::{environment, output};

/// How long the first run may take unless `--timeout` says otherwise.
const FIRST_TIMEOUT: Duration = Duration::from_secs(600);

pub fn execute(args: &SweepArgs) -> Result<ExitCode> {
    match sweep(args) {
        Err(error) => error.downcast().map(|Interrupted(signal)| Ending::Killed(signal).pass_on()),
        done => done,
    }
}

fn sweep(args: &SweepArgs) -> Result<ExitCode> {
    let start = Instant::now();
    // One daemon serves all runs. It starts first, so that it is no part of one.
    let _lease = environment::take_lease(&args.selection, Lease::Process)?;
    let mut runner = Runner {
        family: Family::new()?,
        words: child::run_words(&args.selection, &args.command)?,
        timeout: args.timeout.or(args.time_limit).unwrap_or(FIRST_TIMEOUT),
        shows_output: false,
    };
    let first = runner.run(None)?;
    check_first(&first)?;
    runner.timeout = args.timeout.unwrap_or(Duration::from_secs(3) + 10 * first.took);
    let points = match &args.only {
        Some(point) => vec![point.clone()],
        None => points::choose(&first.processes, args)?,
    };
    ensure!(!points.is_empty(), "the command makes none of those calls, so nothing can be tested");
    runner.shows_output = args.only.is_some();
    if args.only.is_none() {
        setrlimit(Resource::RLIMIT_CORE, 0, getrlimit(Resource::RLIMIT_CORE)?.1)?;
    }

    let processes =
        first.processes.iter().map(|(name, it)| (name.clone(), it.command_line.clone()));
    let mut report =
        Report { processes: processes.collect(), points: points.len(), runs: Vec::new() };
    let progress =
        if runner.shows_output { ProgressBar::hidden() } else { progress(points.len())? };
    let mut interruption = None;
    for point in &points {
        if args.time_limit.is_some_and(|limit| start.elapsed() >= limit) {
            break;
        }
        progress.set_message(point.to_string());
        let run = match runner.run(Some((point, &first))) {
            Ok(run) => run,
            Err(error) => {
                interruption = Some(error.downcast::<Interrupted>()?);
                break;
            }
        };
        let (verdict, details) = verdict::judge(point, &run, &first, args.allow_leaks);
        let trial = Trial {
            point: point.to_string(),
            verdict,
            details,
            status: run.status.and_then(|status| status.code()),
            output: run.tail,
            repeat: report::repeat(args, point),
        };
        if verdict.is_finding() && !args.json {
            progress.suspend(|| output::bytes(trial.text().as_bytes()))?;
        }
        report.runs.push(trial);
        progress.inc(1);
    }
    progress.finish_and_clear();
    if args.json {
        output::json(&report)?;
    } else {
        output::bytes(report.summary().as_bytes())?;
    }
    if let Some(interruption) = interruption {
        return Err(interruption.into());
    }
    if report.runs.iter().any(|run| run.verdict.is_finding()) {
        return Ok(ExitCode::FAILURE);
    }
    ensure!(
        report.runs.iter().any(|run| run.verdict != Verdict::NotReached),
        "no failure was met, so nothing was tested; check --only and --time-limit, and that each run is alike"
    );
    Ok(ExitCode::SUCCESS)
}

/// Later runs are compared with the first, so it has to be sound.
fn check_first(first: &Run) -> Result<()> {
    let problem = match (first.status, verdict::crashes(first, first).into_iter().next()) {
        (_, Some(crash)) => crash,
        (None, _) => "it did not end in time; raise --timeout if it needs longer".into(),
        (Some(status), _) if !status.success() => format!("it ended with {status}"),
        _ if first.processes.is_empty() => "none of its processes used uhca's devices".into(),
        _ => return Ok(()),
    };
    first.tail.iter().for_each(|line| output::note(format_args!("its output: {line}")));
    bail!("the command has to work without a failure, but {problem}")
}

/// It is drawn only if standard error is a terminal.
fn progress(points: usize) -> Result<ProgressBar> {
    let style = ProgressStyle::with_template("{bar:20} {pos}/{len} {elapsed} {wide_msg}")?;
    Ok(ProgressBar::new(points as u64).with_style(style))
}
