//! One run of the command.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::signal::Signal;
use uhca_control::failure::Failure;
use uhca_ipc::location::SWEEP_VAR;

use super::family::Family;
use super::records::{Processes, RunDir};

const LOOK: Duration = Duration::from_millis(5);
/// How long the first run's processes may outlive the command.
const LINGER: Duration = Duration::from_secs(1);
/// The output is thrown away each time that it reaches this size.
const MAX_OUTPUT: u64 = 16 << 20;
const TAIL_BYTES: u64 = 1000;
const TAIL_LINES: usize = 5;

#[derive(Debug, thiserror::Error)]
#[error("the sweep was ended by {0}")]
pub struct Interrupted(pub Signal);

#[derive(Default)]
pub struct Run {
    /// There is none if the command had to be killed.
    pub status: Option<ExitStatus>,
    /// They are as they were before those that were left were killed.
    pub processes: Processes,
    pub has_timed_out: bool,
    pub took: Duration,
    /// The last lines of the output.
    pub tail: Vec<String>,
}

impl Run {
    /// Whether the process of this name got to its `exit`. A server that a script kills does not.
    pub fn saw_exit(&self, name: &str) -> bool {
        self.processes.get(name).is_some_and(|process| process.left.is_some())
    }
}

pub struct Runner {
    pub family: Family,
    /// `uhca run` with its arguments.
    pub words: Vec<OsString>,
    pub timeout: Duration,
    /// The output goes to standard error, and is not kept.
    pub shows_output: bool,
}

impl Runner {
    /// `trial` is the failure and the run without one, which this is if there is none.
    pub fn run(&mut self, trial: Option<(&Failure, &Run)>) -> Result<Run> {
        let dir = RunDir::new(trial.map(|(point, _)| point))?;
        let path = dir.path().join("output");
        let output = File::options().read(true).append(true).create_new(true).open(path)?;
        let mut command = Command::new(&self.words[0]);
        command.args(&self.words[1..]).env(SWEEP_VAR, dir.path()).stdin(Stdio::null());
        if self.shows_output {
            command.stdout(io::stderr());
        } else {
            command.stdout(output.try_clone()?).stderr(output.try_clone()?);
        }
        let watched = self.watch(&mut command, &dir, &output, trial.map(|(_, first)| first));
        self.family.kill_all()?;
        Ok(Run { tail: tail(&output)?, ..watched? })
    }

    fn watch(
        &mut self,
        command: &mut Command,
        dir: &RunDir,
        output: &File,
        first: Option<&Run>,
    ) -> Result<Run> {
        let start = Instant::now();
        let pid = self.family.spawn(command)?;
        // A peer may still meet a timeout of its own, and crash over that.
        let patience = if first.is_some() { self.timeout / 2 } else { LINGER };
        let mut run = Run::default();
        let mut last_awaited = start;
        loop {
            if let Some(signal) = self.family.interruption()? {
                return Err(Interrupted(signal).into());
            }
            if run.status.is_none() {
                run.took = start.elapsed();
            }
            let ended = self.family.reap().into_iter().find(|(child, _)| *child == pid);
            run.status = run.status.or(ended.map(|(_, status)| status));
            run.processes = dir.processes()?;
            let should_exit = |name| first.is_none_or(|first| first.saw_exit(name));
            let mut processes = run.processes.iter();
            if run.status.is_some() && !processes.any(|(name, it)| it.is_alive && should_exit(name))
            {
                return Ok(run);
            }
            let is_awaited = match first {
                Some(first) => !only_bystanders_are_left(&run, first),
                None => run.status.is_none(),
            };
            if is_awaited {
                last_awaited = Instant::now();
            }
            if last_awaited.elapsed() > patience || start.elapsed() > self.timeout {
                run.has_timed_out = is_awaited;
                return Ok(run);
            }
            if output.metadata()?.len() > MAX_OUTPUT {
                output.set_len(0)?;
            }
            std::thread::sleep(LOOK);
        }
    }
}

/// Whether the failure has been met, and no process is left that knows of it. The others may wait
/// for ever for their partner, through no fault of theirs.
fn only_bystanders_are_left(run: &Run, first: &Run) -> bool {
    run.processes.values().any(|process| process.has_failed) && stuck(run, first).next().is_none()
}

/// Gives the names of the processes that still run although they know of an error.
pub fn stuck<'a>(run: &'a Run, first: &'a Run) -> impl Iterator<Item = &'a String> {
    let alive = run.processes.iter().filter(|(_, process)| process.is_alive);
    let knowing = alive.filter(|(_, process)| process.has_failed || process.was_told);
    knowing.map(|(name, _)| name).filter(|name| first.saw_exit(name) || is_alone(first, name))
}

/// A program may also end by `_exit`. Without a partner it is no server that waits to be killed.
fn is_alone(first: &Run, name: &str) -> bool {
    first.processes.len() == 1 && first.processes.contains_key(name)
}

fn tail(output: &File) -> Result<Vec<String>> {
    let mut bytes = [0; TAIL_BYTES as usize];
    let len = output.read_at(&mut bytes, output.metadata()?.len().saturating_sub(TAIL_BYTES))?;
    let text = String::from_utf8_lossy(&bytes[..len]);
    let lines: Vec<_> = text.lines().map(|line| line.replace(char::is_control, " ")).collect();
    Ok(lines[lines.len().saturating_sub(TAIL_LINES)..].to_vec())
}
