//! How a file that the next daemon reads is written and read.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

/// A file that cannot be read is set aside, so that it neither stops the daemon nor is lost.
pub fn load<T>(dir: &Path, name: &str, parse: impl FnOnce(&[u8]) -> Result<T>) -> Option<T> {
    let path = dir.join(name);
    let read = match fs::symlink_metadata(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return None,
        _ => check_origin(dir, &path).and_then(|()| parse(&fs::read(&path)?)),
    };
    read.inspect_err(|error| set_aside(dir, name, error)).ok()
}

pub fn set_aside(dir: &Path, name: &str, error: &anyhow::Error) {
    let path = dir.join(name);
    let aside = dir.join(format!("{name}.unread"));
    tracing::warn!("cannot take over from {path:?}: {error:#}; it is kept as {aside:?}");
    let _ = fs::rename(path, aside);
}

/// The files name the networks to listen on, and who gets which QP numbers.
fn check_origin(dir: &Path, path: &Path) -> Result<()> {
    let dir = fs::metadata(dir)?;
    let file = fs::symlink_metadata(path)?;
    ensure!((dir.mode() | file.mode()) & 0o022 == 0, "others can write to it or to its directory");
    let is_own = file.is_file() && file.uid() == nix::unistd::geteuid().as_raw();
    ensure!(is_own, "it is not a file of the daemon's user");
    Ok(())
}

pub fn check_version(json: &[u8], known: u32) -> Result<()> {
    #[derive(Deserialize)]
    struct Head {
        version: u32,
    }
    let Head { version } = serde_json::from_slice(json).context("it has no version")?;
    ensure!(version == known, "it has version {version}, and this release reads {known}");
    Ok(())
}

pub fn json_line(value: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(value).expect("every map of a format has strings as keys");
    line.push(b'\n');
    line
}

/// Returns the new file, open at its end. It has to outlast the daemon and not the machine, so
/// nothing is synced.
pub fn replace(dir: &Path, name: &str, bytes: &[u8]) -> io::Result<File> {
    let new = dir.join(format!("{name}.new"));
    let mut options = File::options();
    options.write(true).create(true).truncate(true).mode(0o600).custom_flags(libc::O_NOFOLLOW);
    let written = options.open(&new).and_then(|mut file| {
        file.write_all(bytes)?;
        fs::rename(&new, dir.join(name))?;
        Ok(file)
    });
    written.inspect_err(|_| _ = fs::remove_file(&new))
}
