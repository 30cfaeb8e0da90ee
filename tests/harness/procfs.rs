//! What /proc says about the processes that a test started.

use std::fs;
use std::path::{Path, PathBuf};

use nix::unistd::Pid;

pub(crate) struct Stat {
    pub state: char,
    pub parent: Pid,
    pub session: Pid,
    threads: usize,
}

pub(crate) fn stat(pid: Pid) -> Option<Stat> {
    let text = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let fields: Vec<_> = text.rsplit_once(')')?.1.split_whitespace().collect();
    let id = |index: usize| fields.get(index)?.parse().ok().map(Pid::from_raw);
    let (state, threads) = (fields.first()?.chars().next()?, fields.get(17)?.parse().ok()?);
    Some(Stat { state, parent: id(1)?, session: id(3)?, threads })
}

/// The first thread may be a zombie while another still holds the sockets and locks.
pub(crate) fn is_running(pid: Pid) -> bool {
    stat(pid).is_some_and(|stat| !matches!(stat.state, 'Z' | 'X') || stat.threads > 1)
}

fn all() -> impl Iterator<Item = Pid> {
    let entries = fs::read_dir("/proc").expect("/proc").flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok().map(Pid::from_raw))
}

/// `root` and its descendants, but for daemons, which have left its session.
pub(crate) fn family(root: Pid) -> Vec<Pid> {
    let session = stat(root).map(|stat| stat.session);
    let stats: Vec<_> = all().filter_map(|pid| Some((pid, stat(pid)?))).collect();
    let mut family = vec![root];
    let mut next = 0;
    while let Some(&parent) = family.get(next) {
        let children =
            stats.iter().filter(|(_, s)| s.parent == parent && Some(s.session) == session);
        family.extend(children.map(|(pid, _)| *pid));
        next += 1;
    }
    family
}

/// The processes whose executable lies in `dir`, each with that executable.
pub(crate) fn running_from(dir: &Path) -> Vec<(Pid, PathBuf)> {
    all()
        .filter_map(|pid| Some((pid, fs::read_link(format!("/proc/{pid}/exe")).ok()?)))
        .filter(|(_, exe)| exe.starts_with(dir))
        .collect()
}

/// Whether something listens on a TCP port in the network namespace of `pid`.
pub(crate) fn is_listening(pid: Pid, port: u16) -> bool {
    const LISTEN: &str = "0A";
    let suffix = format!(":{port:04X}");
    ["tcp", "tcp6"].iter().any(|table| {
        let text = fs::read_to_string(format!("/proc/{pid}/net/{table}")).unwrap_or_default();
        text.lines().any(|line| {
            let fields: Vec<_> = line.split_whitespace().collect();
            matches!(fields[..], [_, local, _, LISTEN, ..] if local.ends_with(&suffix))
        })
    })
}
