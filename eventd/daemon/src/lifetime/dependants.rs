//! The processes that may still want a daemon, although they have no connection to it.
//!
//! They are found by their environment. An inherited file descriptor would show in them, and be
//! lost in every child that is started with the others closed.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use uhca_ipc::location::{self, DAEMON_DIR_VAR};

/// The environment that a process was started with. Reading it waits for that process's memory map.
pub struct Environment(Vec<u8>);

impl Environment {
    pub fn of(pid: u32) -> Option<Self> {
        fs::read(format!("/proc/{pid}/environ")).ok().map(Self)
    }

    pub fn get(&self, name: &str) -> Option<&OsStr> {
        let mut entries = self.0.split(|&byte| byte == 0);
        entries
            .find_map(|it| it.strip_prefix(name.as_bytes())?.strip_prefix(b"="))
            .map(OsStr::from_bytes)
    }

    /// Whether the environment is from `uhca run` or `uhca env` on the daemon in `dir`.
    pub fn names(&self, dir: &Path) -> bool {
        self.get(DAEMON_DIR_VAR).is_some_and(|named| Path::new(named) == dir)
    }
}

/// All other processes.
pub fn processes() -> impl Iterator<Item = u32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    pids.filter(|&pid| pid != std::process::id())
}

/// Finds a process that depends on the daemon in `dir`. `likely` is looked at first.
pub(crate) fn find(dir: &Path, likely: Option<u32>) -> Option<u32> {
    likely.into_iter().chain(processes()).find(|&pid| {
        let Some(environment) = Environment::of(pid) else { return false };
        // A server that sets its title, as Valkey and nginx do, writes over its environment.
        environment.names(dir) || environment.get("PATH").is_none() && has_library(pid)
    })
}

fn has_library(pid: u32) -> bool {
    let is_library = |line: &[u8]| line.ends_with(b"/libuhca.so");
    fs::read_link(format!("/proc/{pid}/ns/net")).ok() == location::network_namespace().ok()
        && fs::read(format!("/proc/{pid}/maps"))
            .is_ok_and(|it| it.split(|&byte| byte == b'\n').any(is_library))
}
