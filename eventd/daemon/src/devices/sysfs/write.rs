//! Writes single files of a tree.

use std::io::Write;
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::path::Path;
use std::{fs, io};

pub fn add_node(dir: &Path, name: &str) -> io::Result<()> {
    let node = dir.join(name);
    unless_missing(fs::remove_file(&node))?;
    symlink(stand_in_node(), node)
}

/// A command written to /dev/full fails, where /dev/null would let it seem to succeed.
pub fn stand_in_node() -> &'static Path {
    Path::new(if Path::new("/dev/full").exists() { "/dev/full" } else { "/dev/null" })
}

/// Removes a directory as if at once, by moving it into `scratch` first.
pub fn discard(dir: &Path, scratch: &Path) -> io::Result<()> {
    let aside = scratch.join("old-dir");
    fs::rename(dir, &aside)?;
    fs::remove_dir_all(aside)
}

pub fn unless_missing(result: io::Result<()>) -> io::Result<()> {
    result
        .or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

pub fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

pub fn write(path: &Path, line: &str) -> io::Result<()> {
    create_parent(path)?;
    let mut file = fs::File::options().write(true).create_new(true).mode(0o444).open(path)?;
    file.write_all(format!("{line}\n").as_bytes())
}
