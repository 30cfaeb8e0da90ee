//! What the fuzzers run. A target takes any bytes, and panics if the product does, or if it breaks
//! a promise.

mod control;
mod daemon;
mod loans;
mod mads;
mod packets;
mod requests;
mod responder;
mod ring;
mod scripts;
mod state;
mod steps;
mod topology;
// The parser of scripts lies in a binary, so its files are compiled here too.
#[allow(dead_code)]
#[path = "../../../eventd/cli/src/bin/uhca/words.rs"]
mod words;

use std::path::{Path, PathBuf};

pub struct Target {
    pub name: &'static str,
    pub run: fn(&[u8]),
    /// Sound inputs to start from.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

macro_rules! targets {
    ($($name:ident),*) => {
        &[$(Target { name: stringify!($name), run: $name::run, seeds: $name::seeds }),*]
    };
}

pub const TARGETS: &[Target] =
    targets![packets, mads, control, ring, topology, scripts, responder, requests, state, loans];

/// The files with an extension in a folder of the repository, by name and with their contents.
pub fn files(folder: &str, extension: &str) -> Vec<(PathBuf, Vec<u8>)> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(folder);
    let paths = folder.read_dir().expect("the folder exists").map(|entry| entry.unwrap().path());
    let mut paths: Vec<_> = paths.filter(|it| it.extension() == Some(extension.as_ref())).collect();
    paths.sort();
    paths.into_iter().map(|path| (path.clone(), std::fs::read(path).unwrap())).collect()
}
