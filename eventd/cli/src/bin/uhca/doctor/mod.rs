//! `uhca doctor`: a list of checks, with a module for each area.

mod fabric;
mod host;
mod plugin;
pub mod probe;
mod program;
mod service;
mod verbs;

use std::ffi::OsStr;
use std::fmt;
use std::process::ExitCode;

use anyhow::Result;
use serde::Serialize;

use crate::output;

const RELEASE: &str = env!("CARGO_PKG_VERSION");

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    Warning,
    Failure,
}

/// The JSON that docs/reference/cli.md promises: add fields, but never change or remove one.
#[derive(Debug, Serialize)]
struct Check {
    area: &'static str,
    name: &'static str,
    status: Status,
    finding: String,
    remedy: Option<String>,
}

impl Check {
    fn ok(name: &'static str, finding: impl Into<String>) -> Self {
        Self { area: "", name, status: Status::Ok, finding: finding.into(), remedy: None }
    }

    fn failure(name: &'static str, finding: String, remedy: impl Into<String>) -> Self {
        Self { status: Status::Failure, remedy: Some(remedy.into()), ..Self::ok(name, finding) }
    }

    fn warning(name: &'static str, finding: String, remedy: impl Into<String>) -> Self {
        Self { status: Status::Warning, ..Self::failure(name, finding, remedy) }
    }
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let status = match self.status {
            Status::Ok => "ok",
            Status::Warning => "warning",
            Status::Failure => "FAILURE",
        };
        writeln!(f, "{status:7} {} {}: {}", self.area, self.name, self.finding)?;
        self.remedy.iter().try_for_each(|remedy| writeln!(f, "        remedy: {remedy}"))
    }
}

pub fn run(program: Option<&OsStr>, json: bool) -> Result<ExitCode> {
    let (of_daemon, daemon) = service::checks();
    let areas = [
        ("install", verbs::checks()),
        ("daemon", of_daemon),
        ("host", host::checks()),
        ("fabric", daemon.map(fabric::checks).unwrap_or_default()),
        ("program", program.map(program::checks).unwrap_or_default()),
    ];
    let checks: Vec<_> = (areas.into_iter())
        .flat_map(|(area, checks)| checks.into_iter().map(move |it| Check { area, ..it }))
        .collect();
    if json {
        output::json(&checks)?;
    } else {
        output::bytes(checks.iter().map(Check::to_string).collect::<String>().as_bytes())?;
    }
    let has_failed = checks.iter().any(|check| check.status == Status::Failure);
    Ok(if has_failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}
