//! Standard output and standard error.

use std::fmt::Display;
use std::io::{self, Write};

use anyhow::{Context, Result};
use serde::Serialize;

/// A reader that has seen enough, as `head` does, is no error.
pub fn bytes(text: &[u8]) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(text).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot write the output"),
    }
}

/// A line on standard error, in one write, since a command may be writing there too.
pub fn note(text: impl Display) {
    let _ = io::stderr().write_all(format!("uhca: {text}\n").as_bytes());
}

pub fn json(value: &impl Serialize) -> Result<()> {
    bytes((serde_json::to_string_pretty(value)? + "\n").as_bytes())
}
