//! Finds the library and the daemon that belong to this program.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use uhca_ipc::location;

use crate::embedded;
pub use crate::embedded::LIBRARY;

pub fn program() -> Result<PathBuf> {
    std::env::current_exe().context("cannot find this program; mount /proc")
}

pub fn daemon() -> Result<PathBuf> {
    find("uhca-eventd", &[".", "../sbin", "../libexec/uhca"])
}

/// A path to the library that LD_PRELOAD can hold.
pub fn preloadable_library() -> Result<PathBuf> {
    let multiarch = format!("../lib/{}-linux-gnu/uhca", std::env::consts::ARCH);
    let installed = || find(LIBRARY, &[".", "../lib/uhca", "../lib64/uhca", &multiarch]);
    let library = embedded::library().unwrap_or_else(installed)?;
    // The loader splits the list at spaces and colons, expands `$`, and knows no quoting.
    if library.as_os_str().as_bytes().iter().any(|byte| b" :$".contains(byte)) {
        return plain_alias(&library);
    }
    Ok(library)
}

fn find(name: &str, dirs: &[&str]) -> Result<PathBuf> {
    let program = program()?;
    let home = program.parent().unwrap_or(&program);
    dirs.iter().find_map(|dir| home.join(dir).join(name).canonicalize().ok()).with_context(|| {
        format!(
            "cannot find {name} from {home:?}; build or install all of uhca \
             (`cargo build`, or `UHCA_EMBED=1 cargo install`)"
        )
    })
}

fn plain_alias(library: &Path) -> Result<PathBuf> {
    let mut hasher = DefaultHasher::new();
    library.hash(&mut hasher);
    let dir = location::user_dir(&format!("lib{:016x}", hasher.finish()));
    let alias = dir.join(LIBRARY);
    let made = location::create_private(&dir).and_then(|()| match symlink(library, &alias) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            if fs::read_link(&alias)? == library { Ok(()) } else { Err(error) }
        }
        result => result,
    });
    made.with_context(|| {
        format!("LD_PRELOAD cannot hold {library:?}, so move it or allow a link in {dir:?}")
    })?;
    Ok(alias)
}
