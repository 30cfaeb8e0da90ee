//! Who keeps an on-demand daemon, and for whom any daemon is restarted.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::{Duration, Instant};

use crate::connection::{Connection, ConnectionId};
use crate::helper::Helper;
use crate::server::Mode;
use crate::shares::{Claim, Resource};
use crate::state::format::State;
use crate::watch::{Wake, Watched, Watcher};
use crate::{dependants, process};

/// An idle daemon looks for dependants this often, and ends when it has twice found none. So the
/// commands of a script share one daemon, and a process that was just executing is not missed.
const SEARCH_INTERVAL: Duration = Duration::from_secs(1);
const SEARCHES: u8 = 2;
/// Beyond these, the oldest hold is dropped: its job has ended without `uhca stop`.
const MAX_HOLDS: usize = 1024;

struct Lease {
    pid: u32,
    _process: Watched<OwnedFd>,
    _claim: Claim,
}

struct Idle {
    /// None while a search is under way.
    next_search: Option<Instant>,
    in_vain: u8,
}

pub struct Lifetime {
    pub mode: Mode,
    /// The processes of `uhca run`, by the connection that they once had.
    leases: HashMap<ConnectionId, Lease>,
    /// Those of `uhca env`, the oldest first.
    holds: VecDeque<u64>,
    /// The last hold has been given up, so what was set by hand no longer keeps the daemon.
    pub is_released: bool,
    idle: Option<Idle>,
    /// What the last search has found.
    dependant: Option<u32>,
    searcher: Helper<Option<u32>>,
}

impl Lifetime {
    pub fn new(mode: Mode, inherited: &State, watcher: &Watcher) -> io::Result<Self> {
        // The first release has one hold, without a number.
        let unnamed = (inherited.stays && inherited.holds.is_empty()).then_some(0);
        let holds = inherited.holds.iter().copied().chain(unnamed).take(MAX_HOLDS).collect();
        let (leases, idle, dependant) = Default::default();
        let searcher = Helper::start("dependants", watcher)?;
        Ok(Self { mode, leases, holds, is_released: false, idle, dependant, searcher })
    }

    /// Gives `None` if the connection's process cannot be watched.
    pub fn lease(
        &mut self,
        id: ConnectionId,
        client: &Connection,
        watcher: &Watcher,
    ) -> Option<()> {
        let _claim = client.account.claim(Resource::Files, 1).ok()?;
        let pidfd = process::peer_pidfd(&*client.channel)?;
        let _process = watcher.watch(pidfd, Wake::LeaseEnded(id)).ok()?;
        self.leases.insert(id, Lease { pid: client.pid, _process, _claim });
        Some(())
    }

    pub fn end_lease(&mut self, id: ConnectionId) {
        self.leases.remove(&id);
    }

    pub fn has_lease(&self, id: ConnectionId) -> bool {
        self.leases.contains_key(&id)
    }

    pub fn lessees(&self) -> impl Iterator<Item = u32> {
        self.leases.values().map(|lease| lease.pid)
    }

    pub fn hold(&mut self, hold: u64) {
        self.is_released = false;
        // A system daemon stays anyway, and any user could push the others' holds out.
        if self.mode != Mode::System && !self.holds.contains(&hold) {
            self.holds.push_back(hold);
            self.holds.drain(..self.holds.len().saturating_sub(MAX_HOLDS));
        }
    }

    pub fn give_up(&mut self, hold: u64) {
        self.holds.retain(|&other| other != hold);
        self.is_released = self.holds.is_empty();
    }

    pub fn holds(&self) -> Vec<u64> {
        self.holds.iter().copied().collect()
    }

    /// Whether anybody without a connection may count on the daemon.
    pub fn is_counted_on(&self) -> bool {
        // The last lessee may have left a child behind, which counts until it has been looked for.
        self.is_held() || self.idle.as_ref().is_some_and(|idle| idle.in_vain == 0)
    }

    fn is_held(&self) -> bool {
        !self.leases.is_empty() || !self.holds.is_empty()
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
        let idle = self.idle.get_or_insert(Idle { next_search, in_vain: 0 });
        if let Some(found) = found.filter(|_| idle.next_search.is_none()) {
            self.dependant = found;
            *idle =
                Idle { next_search, in_vain: if found.is_some() { 0 } else { idle.in_vain + 1 } };
        }
        if idle.next_search.take_if(|time| *time <= now).is_some() {
            let (dir, likely) = (dir.to_owned(), self.dependant);
            self.searcher.run(move || dependants::find(&dir, likely));
        }
        idle.in_vain >= SEARCHES
    }
}
