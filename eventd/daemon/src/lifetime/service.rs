//! Who keeps an on-demand daemon, and for whom any daemon is restarted.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::dependants;
use crate::caller::Caller;
use crate::os::process;
use crate::os::watch::{Wake, Watched, Watcher};
use crate::os::worker::Worker;
use crate::peer::ConnectionId;
use crate::quota::{Claim, Resource};
use crate::state::{Changes, LogFile, Persistent, Row, Table};

/// An idle daemon looks for dependants this often, and ends when it has twice found none. So the
/// commands of a script share one daemon, and a process that was just executing is not missed.
const SEARCH_INTERVAL: Duration = Duration::from_secs(1);
const SEARCHES: u8 = 2;
/// Beyond these, the oldest hold is dropped: its job has ended without `uhca stop`.
const MAX_HOLDS: usize = 1024;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// The daemon serves one user, and ends by itself when it is not needed.
    OnDemand,
    /// The daemon serves one user, and stays until it is stopped.
    User,
    /// The daemon serves all users, and stays until it is stopped.
    System,
}

/// What `uhca env` takes to keep the daemon, until `uhca stop` gives it up.
#[derive(PartialEq, Serialize, Deserialize)]
struct Hold {
    order: u64,
    hold: u64,
}

impl Row for Hold {
    type Key = u64;

    fn key(&self) -> u64 {
        self.order
    }
}

struct Lease {
    pid: u32,
    _process: Watched<OwnedFd>,
    _claim: Claim,
}

struct Idle {
    /// This is `None` while a search is under way.
    next_search: Option<Instant>,
    empty_searches: u8,
    has_dependant: bool,
}

pub struct Lifetime {
    pub mode: Mode,
    /// The processes of `uhca run`, by the connection that they once had.
    leases: HashMap<ConnectionId, Lease>,
    holds: Table<Hold>,
    /// The last hold has been given up, so what was set by hand no longer keeps the daemon.
    pub is_released: bool,
    idle: Option<Idle>,
    /// What the last search has found.
    dependant: Option<u32>,
    searcher: Worker<Option<u32>>,
}

impl Lifetime {
    pub fn new(mode: Mode, watcher: &Watcher) -> io::Result<Self> {
        Ok(Self {
            mode,
            leases: HashMap::new(),
            holds: Table::default(),
            is_released: false,
            idle: None,
            dependant: None,
            searcher: Worker::start("dependants", watcher)?,
        })
    }

    /// Keeps the daemon while the process behind `socket` lives. Returns `None` if that process
    /// cannot be watched.
    pub fn lease(&mut self, caller: &Caller, socket: &impl AsFd, watcher: &Watcher) -> Option<()> {
        let _claim = caller.account.claim(Resource::Files, 1).ok()?;
        let pidfd = process::peer_pidfd(socket)?;
        let _process = watcher.watch(pidfd, Wake::LeaseEnded(caller.id)).ok()?;
        self.leases.insert(caller.id, Lease { pid: caller.pid, _process, _claim });
        Some(())
    }

    pub fn end_lease(&mut self, id: ConnectionId) {
        self.leases.remove(&id);
    }

    pub fn has_lease(&self, id: ConnectionId) -> bool {
        self.leases.contains_key(&id)
    }

    pub fn leased_pids(&self) -> impl Iterator<Item = u32> {
        self.leases.values().map(|lease| lease.pid)
    }

    pub fn hold(&mut self, hold: u64) {
        self.is_released = false;
        // A system daemon stays anyway, and any user could push the others' holds out.
        if self.mode == Mode::System || self.holds.rows().any(|it| it.hold == hold) {
            return;
        }
        let order = self.holds.rows().next_back().map_or(0, |last| last.order + 1);
        self.holds.put(Hold { order, hold });
        let oldest = self.holds.rows().next().map_or(order, Row::key);
        if self.hold_count() > MAX_HOLDS {
            self.holds.delete(&oldest);
        }
    }

    pub fn give_up(&mut self, hold: u64) {
        self.holds.retain(|other| other.hold != hold);
        self.is_released = self.hold_count() == 0;
    }

    pub fn hold_count(&self) -> usize {
        self.holds.rows().len()
    }

    /// Whether anybody without a connection may count on the daemon.
    pub fn is_counted_on(&self) -> bool {
        // The last leased process may have left a child behind, which counts until it has been looked for.
        self.is_held() || self.idle.as_ref().is_some_and(|idle| idle.empty_searches == 0)
    }

    /// Whether a lease, a hold or a process that the last search has found needs the daemon.
    pub fn is_needed(&self) -> bool {
        self.is_held() || self.idle.as_ref().is_some_and(|idle| idle.has_dependant)
    }

    fn is_held(&self) -> bool {
        !self.leases.is_empty() || self.hold_count() > 0
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.idle.as_ref()?.next_search
    }

    /// Whether it is time to end. `is_in_use` says whether anything else keeps the daemon in `dir`.
    pub fn is_over(&mut self, is_in_use: bool, dir: &Path, now: Instant) -> bool {
        let found = self.searcher.take();
        if self.mode != Mode::OnDemand || is_in_use || self.is_held() {
            self.idle = None;
            return false;
        }
        let next_search = Some(now + SEARCH_INTERVAL);
        let idle =
            self.idle.get_or_insert(Idle { next_search, empty_searches: 0, has_dependant: false });
        if let Some(found) = found.filter(|_| idle.next_search.is_none()) {
            self.dependant = found;
            idle.next_search = next_search;
            idle.has_dependant = found.is_some();
            idle.empty_searches = if found.is_some() { 0 } else { idle.empty_searches + 1 };
        }
        if idle.next_search.take_if(|time| *time <= now).is_some() {
            let dir = dir.to_owned();
            let likely = self.dependant;
            self.searcher.run(move || dependants::find(&dir, likely));
        }
        idle.empty_searches >= SEARCHES
    }
}

impl Persistent for Lifetime {
    fn log_file(&self) -> LogFile {
        LogFile::new("holds.jsonl")
    }

    fn restore(&mut self, log: &[u8], _: Instant) -> anyhow::Result<()> {
        for Hold { hold, .. } in Table::parse(log)? {
            self.hold(hold);
        }
        Ok(())
    }

    fn take_changes(&mut self) -> Changes {
        self.holds.take_changes()
    }

    fn snapshot(&mut self) -> Option<Vec<u8>> {
        Some(self.holds.snapshot())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hold_needs_the_daemon_and_its_successor_until_it_is_given_up() {
        let start = || Lifetime::new(Mode::OnDemand, &Watcher::unpolled()).unwrap();
        let mut first = start();
        assert!(!first.is_needed());
        first.hold(7);
        let mut next = start();
        next.restore(&first.snapshot().unwrap(), Instant::now()).unwrap();
        assert!(first.is_needed() && next.is_needed());
        next.give_up(7);
        assert!(!next.is_needed());
    }
}
