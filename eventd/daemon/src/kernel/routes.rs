//! Finds the next hop to an address, off the loop, for address vectors and for `rdma_resolve_addr`.

use std::collections::{HashSet, VecDeque};
use std::io;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use uhca_control::cm::{CmReply, Handle};
use uhca_control::message::Reply;
use uhca_link::route::{Lookup, NextHop};
use uhca_wire::DEFAULT_HOP_LIMIT;

use crate::os::watch::Watcher;
use crate::os::worker::Worker;
use crate::peer::ConnectionId;
use crate::refusal::Refusal;

/// The least and the most time between two looks for a neighbour.
const PAUSES: [Duration; 2] = [Duration::from_millis(1), Duration::from_millis(250)];
/// The kernel gives up on a neighbour after some seconds, unless it is asked again.
const SOLICIT_AGAIN: Duration = Duration::from_secs(1);

type Outcome = io::Result<Option<NextHop>>;

/// An id's wait for its neighbour.
struct Search {
    handle: Handle,
    started: Instant,
    end: Instant,
}

/// A lookup without a search is for an address vector.
struct PendingLookup {
    lookup: Lookup,
    /// The connection that waits for its reply.
    caller: Option<ConnectionId>,
    search: Option<Search>,
}

pub enum Output {
    /// An id's lookup has ended with a source address and a netdev, or with an error number.
    Resolved(Handle, Result<(IpAddr, u32), i32>),
    /// An id's lookup ends with no event, since its call fails.
    Cancelled(Handle),
    Reply(ConnectionId, Result<Reply, Refusal>),
}

pub struct Routes {
    worker: Worker<Outcome>,
    /// The worker has these lookups, behind `abandoned` others whose answers have been guessed.
    asked: VecDeque<PendingLookup>,
    abandoned: usize,
    /// Each of these is to be asked at its time.
    later: Vec<(Instant, PendingLookup)>,
    callers: HashSet<ConnectionId>,
}

impl Routes {
    pub fn new(watcher: &Watcher) -> io::Result<Self> {
        Ok(Self {
            worker: Worker::start("routes", watcher)?,
            asked: VecDeque::new(),
            abandoned: 0,
            later: Vec::new(),
            callers: HashSet::new(),
        })
    }

    /// Whether the connection's reply is still to come.
    pub fn is_deferred(&self, id: ConnectionId) -> bool {
        self.callers.contains(&id)
    }

    pub fn deadline(&self) -> Option<Instant> {
        let stuck_at = self.worker.stuck_at().filter(|_| !self.asked.is_empty());
        self.later.iter().map(|(time, _)| *time).chain(stuck_at).min()
    }

    /// The caller gets [`Reply::Neighbour`].
    pub fn find_neighbour(&mut self, caller: ConnectionId, lookup: Lookup) {
        self.add(PendingLookup { lookup, caller: Some(caller), search: None });
    }

    /// The id gets its event. With no route, it is the call that fails, and no event comes.
    pub fn resolve(
        &mut self,
        caller: Option<ConnectionId>,
        handle: Handle,
        wanted: uhca_cm::Lookup,
    ) {
        let uhca_cm::Lookup { source, destination, ifindex, timeout_millis } = wanted;
        let started = Instant::now();
        let end = started + Duration::from_millis(timeout_millis.into());
        let lookup = Lookup { destination, source, ifindex, solicits: true };
        self.add(PendingLookup { lookup, caller, search: Some(Search { handle, started, end }) });
    }

    fn add(&mut self, pending: PendingLookup) {
        self.callers.extend(pending.caller);
        self.later.push((Instant::now(), pending));
    }

    /// Returns the lookups that have an outcome by now.
    fn take_settled(&mut self, now: Instant) -> Vec<(PendingLookup, Outcome)> {
        let mut settled = Vec::new();
        while let Some(outcome) = self.worker.take() {
            match self.abandoned.checked_sub(1) {
                Some(rest) => self.abandoned = rest,
                None => settled.extend(self.asked.pop_front().map(|it| (it, outcome))),
            }
        }
        let due = self.later.extract_if(.., |(time, _)| *time <= now).map(|(_, it)| it);
        if self.worker.is_stuck(now) {
            self.abandoned += self.asked.len();
            for pending in self.asked.drain(..).chain(due) {
                let outcome = pending.lookup.guess();
                settled.push((pending, outcome));
            }
        } else {
            for pending in due {
                let lookup = pending.lookup;
                self.worker.run(move || lookup.ask());
                self.asked.push_back(pending);
            }
        }
        settled
    }

    /// Asks what is due, and returns what follows from the answers that have come.
    pub fn run(&mut self, is_resolving: impl Fn(Handle) -> bool, now: Instant) -> Vec<Output> {
        let mut outputs = Vec::new();
        for (PendingLookup { lookup, caller, search }, outcome) in self.take_settled(now) {
            let outcome =
                outcome.map_err(|error| error.raw_os_error().unwrap_or(libc::ENETUNREACH));
            let reply = match search {
                None => outcome.map(|hop| {
                    Reply::Neighbour(hop.map(|it| it.hop_limit.unwrap_or(DEFAULT_HOP_LIMIT)))
                }),
                Some(search) => {
                    if is_resolving(search.handle) {
                        outputs.extend(self.advance(
                            search,
                            lookup,
                            outcome,
                            caller.is_some(),
                            now,
                        ));
                    }
                    outcome.map(|_| Reply::Cm(CmReply::Done))
                }
            };
            if let Some(id) = caller.filter(|id| self.callers.remove(id)) {
                let refusal = |errno| {
                    let errno = Errno::from_raw(errno);
                    Refusal::new(
                        errno,
                        format!("no route leads to {}: {errno}", lookup.destination),
                    )
                };
                outputs.push(Output::Reply(id, reply.map_err(refusal)));
            }
        }
        outputs
    }

    fn advance(
        &mut self,
        search: Search,
        lookup: Lookup,
        outcome: Result<Option<NextHop>, i32>,
        is_first: bool,
        now: Instant,
    ) -> Option<Output> {
        match outcome {
            Err(_) if is_first => Some(Output::Cancelled(search.handle)),
            Err(errno) => Some(Output::Resolved(search.handle, Err(errno))),
            Ok(Some(hop)) => Some(Output::Resolved(search.handle, Ok((hop.source, hop.ifindex)))),
            Ok(None) if now >= search.end && !is_first => {
                Some(Output::Resolved(search.handle, Err(libc::ETIMEDOUT)))
            }
            Ok(None) => {
                let waited = now - search.started;
                let next = search.end.min(now + waited.clamp(PAUSES[0], PAUSES[1]));
                let lookup = Lookup { solicits: waited > SOLICIT_AGAIN, ..lookup };
                self.later
                    .push((next, PendingLookup { lookup, caller: None, search: Some(search) }));
                None
            }
        }
    }
}
