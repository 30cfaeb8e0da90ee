//! Reads a topology file and those that it includes.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result};
use uhca_subnet::topology::{self, MAX_BYTES, Parsed, Source};

pub fn parse(path: &Path) -> Result<Parsed> {
    let source = if path == Path::new("-") {
        read("standard input".into(), io::stdin().lock()).context("cannot read standard input")?
    } else {
        open(path).with_context(|| format!("cannot read {path:?}"))?
    };
    let mut include = |from: &str, name: &str| included(from, name).map_err(|it| it.to_string());
    Ok(topology::parse(source, &mut include)?)
}

/// Looks beside the including file, and then where ibsim does, in the working directory.
fn included(from: &str, name: &str) -> io::Result<Source> {
    let beside = Path::new(from).with_file_name(name);
    let path = if beside.exists() { &beside } else { Path::new(name) };
    // A pipe or a terminal could keep the command waiting.
    if !fs::metadata(path)?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    open(path)
}

fn open(path: &Path) -> io::Result<Source> {
    read(path.to_string_lossy().into_owned(), File::open(path)?)
}

/// One byte over the limit is enough for the parser to refuse it.
fn read(name: String, input: impl Read) -> io::Result<Source> {
    let mut bytes = Vec::new();
    input.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    Ok(Source { name, bytes })
}
