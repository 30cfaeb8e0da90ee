//! The sweep's output.

use std::collections::BTreeMap;
use std::ffi::OsString;

use serde::Serialize;
use uhca_control::failure::Failure;

use super::args::SweepArgs;
use super::verdict::Verdict;
use crate::inject::child;

#[derive(Serialize)]
pub struct Trial {
    pub point: String,
    pub verdict: Verdict,
    pub details: Vec<String>,
    /// The command's exit code, if it had one.
    pub status: Option<i32>,
    /// The last lines of its output.
    pub output: Vec<String>,
    pub repeat: String,
}

#[derive(Serialize)]
pub struct Report {
    /// The command line of each process, by the name that it has in a point.
    pub processes: BTreeMap<String, String>,
    /// How many points were to be tried. A time limit leaves fewer runs.
    pub points: usize,
    pub runs: Vec<Trial>,
}

impl Trial {
    pub fn text(&self) -> String {
        let mut lines = vec![format!("{}: {}", self.verdict.name(), self.point)];
        lines.extend(self.details.iter().map(|detail| format!("  {detail}")));
        lines.push(format!("  repeat: {}\n", self.repeat));
        lines.join("\n")
    }
}

impl Report {
    pub fn summary(&self) -> String {
        let mut counts = BTreeMap::<_, usize>::new();
        for run in &self.runs {
            *counts.entry(run.verdict).or_default() += 1;
        }
        let counts = counts.iter().map(|(verdict, count)| format!(", {count} {}", verdict.name()));
        let counts: String = counts.collect();
        format!("{} of {} points tried{counts}\n", self.runs.len(), self.points)
    }
}

/// The command line, for a POSIX shell, that tries only `point`.
pub fn repeat(args: &SweepArgs, point: &Failure) -> String {
    let mut words: Vec<OsString> = ["uhca", "inject", "sweep"].map(Into::into).into();
    words.extend(child::options(&args.selection));
    words.extend(args.timeout.map(|it| format!("--timeout={}ms", it.as_millis()).into()));
    words.extend(["--only".into(), point.to_string().into(), "--".into()]);
    words.extend_from_slice(&args.command);
    words.iter().map(|word| quote(&word.to_string_lossy())).collect::<Vec<_>>().join(" ")
}

fn quote(word: &str) -> String {
    let is_plain = |it: char| it.is_ascii_alphanumeric() || "_-+=:@./,".contains(it);
    if !word.is_empty() && word.chars().all(is_plain) {
        return word.into();
    }
    format!("'{}'", word.replace('\'', r"'\''"))
}
