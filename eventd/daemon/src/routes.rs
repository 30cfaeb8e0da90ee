//! Finds the way to an address, off the loop, for address vectors and for `rdma_resolve_addr`.

use std::collections::{HashSet, VecDeque};
use std::io;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use uhca_control::cm::{CmReply, Handle};
use uhca_control::message::Reply;
use uhca_link::route::{Lookup, Way};
use uhca_wire::DEFAULT_HOP_LIMIT;

use crate::connection::ConnectionId;
use crate::helper::Helper;
use crate::refusal::Refusal;
use crate::server::Daemon;
use crate::watch::Watcher;

/// The least and the most time between two looks for a neighbour.
const PAUSES: [Duration; 2] = [Duration::from_millis(1), Duration::from_millis(250)];
/// The kernel gives up on a neighbour after some seconds, unless it is asked again.
const SOLICIT_AGAIN: Duration = Duration::from_secs(1);

type Outcome = io::Result<Option<Way>>;

/// An id's wait for its neighbour.
struct Search {
    handle: Handle,
    started: Instant,
    end: Instant,
}

/// Without a search it is for an address vector.
struct Question {
    lookup: Lookup,
    /// The connection that waits for its reply.
    caller: Option<ConnectionId>,
    search: Option<Search>,
}

pub struct Routes {
    helper: Helper<Outcome>,
    /// Those that the helper has, but for the first `abandoned`, which have been guessed.
    asked: VecDeque<Question>,
    abandoned: usize,
    /// Each with when it is to be put.
    later: Vec<(Instant, Question)>,
    callers: HashSet<ConnectionId>,
}

impl Routes {
    pub fn new(watcher: &Watcher) -> io::Result<Self> {
        let (asked, later, callers) = Default::default();
        Ok(Self { helper: Helper::start("routes", watcher)?, asked, abandoned: 0, later, callers })
    }

    /// Whether the connection's reply is still to come.
    pub fn holds(&self, id: ConnectionId) -> bool {
        self.callers.contains(&id)
    }

    pub fn deadline(&self) -> Option<Instant> {
        let stuck_at = self.helper.stuck_at().filter(|_| !self.asked.is_empty());
        self.later.iter().map(|(time, _)| *time).chain(stuck_at).min()
    }

    /// The caller gets [`Reply::Neighbour`].
    pub fn find_neighbour(&mut self, caller: ConnectionId, lookup: Lookup) {
        self.add(Question { lookup, caller: Some(caller), search: None });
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
        self.add(Question { lookup, caller, search: Some(Search { handle, started, end }) });
    }

    fn add(&mut self, question: Question) {
        self.callers.extend(question.caller);
        self.later.push((Instant::now(), question));
    }

    /// The questions that have an outcome by now.
    fn take_settled(&mut self, now: Instant) -> Vec<(Question, Outcome)> {
        let mut settled = Vec::new();
        while let Some(outcome) = self.helper.take() {
            match self.abandoned.checked_sub(1) {
                Some(rest) => self.abandoned = rest,
                None => settled.extend(self.asked.pop_front().map(|it| (it, outcome))),
            }
        }
        let due = self.later.extract_if(.., |(time, _)| *time <= now).map(|(_, it)| it);
        if self.helper.is_stuck(now) {
            self.abandoned += self.asked.len();
            for question in self.asked.drain(..).chain(due) {
                let outcome = question.lookup.guess();
                settled.push((question, outcome));
            }
        } else {
            for question in due {
                let lookup = question.lookup;
                self.helper.run(move || lookup.ask());
                self.asked.push_back(question);
            }
        }
        settled
    }
}

impl Daemon {
    pub(crate) fn run_routes(&mut self) {
        let now = Instant::now();
        for (Question { lookup, caller, search }, outcome) in self.routes.take_settled(now) {
            let outcome =
                outcome.map_err(|error| error.raw_os_error().unwrap_or(libc::ENETUNREACH));
            let reply = match search {
                None => outcome.map(|way| {
                    Reply::Neighbour(way.map(|it| it.hop_limit.unwrap_or(DEFAULT_HOP_LIMIT)))
                }),
                Some(search) => {
                    self.go_on_searching(search, lookup, outcome, caller.is_some());
                    outcome.map(|_| Reply::Cm(CmReply::Done))
                }
            };
            if let Some(id) = caller.filter(|id| self.routes.callers.remove(id)) {
                let refusal = |errno| {
                    let errno = Errno::from_raw(errno);
                    Refusal::new(
                        errno,
                        format!("no route leads to {}: {errno}", lookup.destination),
                    )
                };
                self.resume(id, reply.map(|reply| (reply, None)).map_err(refusal));
            }
        }
    }

    fn go_on_searching(
        &mut self,
        search: Search,
        lookup: Lookup,
        outcome: Result<Option<Way>, i32>,
        is_first: bool,
    ) {
        let (manager, now) = (&mut self.cm.manager, Instant::now());
        match outcome {
            _ if !manager.is_resolving(search.handle) => {}
            Err(_) if is_first => manager.give_up_lookup(search.handle),
            Err(errno) => manager.looked_up(search.handle, Err(errno)),
            Ok(Some(way)) => manager.looked_up(search.handle, Ok((way.source, way.ifindex))),
            Ok(None) if now >= search.end && !is_first => {
                manager.looked_up(search.handle, Err(libc::ETIMEDOUT))
            }
            Ok(None) => {
                let waited = now - search.started;
                let next = search.end.min(now + waited.clamp(PAUSES[0], PAUSES[1]));
                let lookup = Lookup { solicits: waited > SOLICIT_AGAIN, ..lookup };
                self.routes
                    .later
                    .push((next, Question { lookup, caller: None, search: Some(search) }));
            }
        }
    }
}
