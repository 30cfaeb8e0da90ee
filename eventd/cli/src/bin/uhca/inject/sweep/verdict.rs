//! What a run has shown.

use std::os::unix::process::ExitStatusExt;

use nix::sys::signal::Signal;
use serde::Serialize;
use uhca_control::failure::record::CRASHES;
use uhca_control::failure::{Effect, Failure};

use super::records::Process;
use super::run::{Run, stuck};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Crashed,
    Hung,
    Leaked,
    /// The process that failed has gone, and the others were killed while they waited for it.
    PeerWaited,
    /// This time the process did not make the call.
    NotReached,
    Handled,
}

impl Verdict {
    pub fn is_finding(self) -> bool {
        matches!(self, Self::Crashed | Self::Hung | Self::Leaked)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Crashed => "crashed",
            Self::Hung => "hung",
            Self::Leaked => "leaked",
            Self::PeerWaited => "left a peer waiting",
            Self::NotReached => "not reached",
            Self::Handled => "handled",
        }
    }
}

/// Gives the verdict, and a sentence on each process that has led to it.
pub fn judge(
    point: &Failure,
    run: &Run,
    first: &Run,
    allows_leaks: bool,
) -> (Verdict, Vec<String>) {
    let crashes = crashes(run, first);
    if !crashes.is_empty() {
        return (Verdict::Crashed, crashes);
    }
    if run.has_timed_out {
        return (Verdict::Hung, hangs(run, first));
    }
    if !run.processes.values().any(|process| process.has_failed) {
        return (Verdict::NotReached, Vec::new());
    }
    let has_to_leak = matches!(point.effect, Effect::Call(call, _) if call.releases());
    let leaks = leaks(run, first);
    if !leaks.is_empty() && !allows_leaks && !has_to_leak {
        return (Verdict::Leaked, leaks);
    }
    let is_waiting = |(name, it): (&String, &Process)| it.is_alive && first.saw_exit(name);
    let has_waited = run.status.is_none() || run.processes.iter().any(is_waiting);
    (if has_waited { Verdict::PeerWaited } else { Verdict::Handled }, Vec::new())
}

pub fn crashes(run: &Run, first: &Run) -> Vec<String> {
    let crash = |(name, process): (&String, &Process)| {
        let line = &process.command_line;
        if let Some(signal) = process.crash {
            return Some(format!("`{line}` died of {signal}"));
        }
        if process.has_misused {
            return Some(format!("`{line}` misused verbs, and --strict ended it"));
        }
        let has_vanished = !process.is_alive && process.left.is_none() && first.saw_exit(name);
        (has_vanished && process.has_failed && process.handles_crashes)
            .then(|| format!("`{line}` has a handler for crashes, and ended without calling exit"))
    };
    let mut crashes: Vec<_> = run.processes.iter().filter_map(crash).collect();
    // A shell passes a signal on as 128 more than its number.
    let signal = run.status.and_then(|it| it.signal().or(it.code().map(|code| code - 128)));
    let signal = signal.filter(|number| crashes.is_empty() && CRASHES.contains(number));
    let signal = signal.and_then(|number| Signal::try_from(number).ok());
    crashes.extend(signal.map(|signal| format!("the command died of {signal}")));
    crashes
}

fn hangs(run: &Run, first: &Run) -> Vec<String> {
    let hang = |name| {
        let process: &Process = &run.processes[name];
        let cause = if process.has_failed { "its failure" } else { "it was told of an error" };
        format!("`{}` did not end after {cause}", process.command_line)
    };
    let mut hangs: Vec<_> = stuck(run, first).map(hang).collect();
    if hangs.is_empty() {
        hangs.push("the time ran out before the failure; raise --timeout".into());
    }
    hangs
}

fn leaks(run: &Run, first: &Run) -> Vec<String> {
    let leak = |(name, process): (&String, &Process)| {
        // A server that never exits in the first run is not expected to clean up.
        let usual = first.processes.get(name)?.left.as_ref()?;
        let more = process.left.as_ref()?.iter().filter_map(|(kind, &count)| {
            let count = count.saturating_sub(usual.get(kind).copied().unwrap_or(0));
            (count > 0).then(|| format!("{count} {kind}{}", if count == 1 { "" } else { "s" }))
        });
        let more = more.collect::<Vec<_>>().join(", ");
        (!more.is_empty()).then(|| format!("`{}` left {more}", process.command_line))
    };
    run.processes.iter().filter_map(leak).collect()
}
