//! Asks the kernel, off the loop, all that it does not announce by itself.
//!
//! Such a query waits for the RTNL lock or for a driver. A request that must see the answers is
//! deferred until a query has ended that began after it. If the query is stuck, the request goes on
//! with what has been announced.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::time::{Duration, Instant};

use uhca_control::admin::AdminRequest;
use uhca_control::message::Request;
use uhca_link::source::{Dump, LinkQuerier};

use super::interfaces::Reading;
use crate::devices::{ScanRequest, ScanResult};
use crate::os::client_fd::ClientFd;
use crate::os::watch::Watcher;
use crate::os::worker::Worker;
use crate::peer::ConnectionId;

/// A request is deferred for at most so long while links keep changing, or an adoption waits.
const LONGEST_WAIT: Duration = Duration::from_secs(5);
/// A dump that has failed is taken again this much later.
const RETRY_DELAY: Duration = Duration::from_millis(100);

pub enum QueryResult {
    Dump(io::Result<Dump>),
    /// The answers about links are not here, since they arrive as announcements do.
    Answers(Option<ScanResult>, Vec<Reading>),
}

struct Deferred {
    request: Request,
    fds: Vec<ClientFd>,
    /// The request waits for the query with this number.
    query: u64,
    until: Instant,
}

pub struct Queries {
    worker: Worker<QueryResult>,
    /// The next query asks about these links.
    links: BTreeSet<u32>,
    begun: u64,
    ended: u64,
    paused_until: Option<Instant>,
    deferred: BTreeMap<ConnectionId, Deferred>,
}

impl Queries {
    pub fn new(watcher: &Watcher) -> io::Result<Self> {
        Ok(Self {
            worker: Worker::start("queries", watcher)?,
            links: BTreeSet::new(),
            begun: 0,
            ended: 0,
            paused_until: None,
            deferred: BTreeMap::new(),
        })
    }

    pub fn defer(
        &mut self,
        id: ConnectionId,
        request: Request,
        fds: Vec<ClientFd>,
        links: Vec<u32>,
    ) {
        let until = Instant::now() + LONGEST_WAIT;
        self.deferred.insert(id, Deferred { request, fds, query: self.begun + 1, until });
        self.links.extend(links);
    }

    pub fn is_deferred(&self, id: ConnectionId) -> bool {
        self.deferred.contains_key(&id)
    }

    pub fn take_deferred(&mut self, id: ConnectionId) -> Option<(Request, Vec<ClientFd>)> {
        self.deferred.remove(&id).map(|deferred| (deferred.request, deferred.fds))
    }

    pub fn is_stuck(&self) -> bool {
        self.worker.is_stuck(Instant::now())
    }

    /// `is_settled` says whether all that the kernel has announced has taken its full effect.
    fn ready_at(&self, deferred: &Deferred, is_settled: bool, now: Instant) -> Instant {
        if is_settled && deferred.query <= self.ended {
            return now;
        }
        // An adoption has nothing else to go by.
        let is_adoption = matches!(deferred.request, Request::Admin(AdminRequest::Adopt { .. }));
        let stuck_at = self.worker.stuck_at().filter(|_| !is_adoption);
        stuck_at.map_or(deferred.until, |time| time.min(deferred.until))
    }

    /// Returns the connections whose deferred request is to be answered now.
    pub fn ready(&self, is_settled: bool, now: Instant) -> Vec<ConnectionId> {
        let ready =
            self.deferred.iter().filter(|(_, it)| self.ready_at(it, is_settled, now) <= now);
        ready.map(|(id, _)| *id).collect()
    }

    pub fn deadline(&self, is_settled: bool, now: Instant) -> Option<Instant> {
        let ready = self.deferred.values().map(|it| self.ready_at(it, is_settled, now));
        ready.chain(self.paused_until).min()
    }

    pub fn take_result(&mut self) -> Option<QueryResult> {
        let result = self.worker.take()?;
        if let QueryResult::Answers(..) = result {
            self.ended += 1;
        }
        Some(result)
    }

    pub fn pause(&mut self, now: Instant) {
        self.paused_until = Some(now + RETRY_DELAY);
    }

    pub fn can_begin(&mut self, now: Instant) -> bool {
        self.paused_until.take_if(|time| *time <= now);
        !self.worker.is_busy() && self.paused_until.is_none()
    }

    pub fn begin_dump(&mut self) {
        self.worker.run(|| QueryResult::Dump(Dump::take()));
    }

    /// Begins a query, if there is anything to ask.
    pub fn begin(
        &mut self,
        scan: Option<ScanRequest>,
        interfaces: Vec<Reading>,
        querier: LinkQuerier,
    ) {
        let is_awaited = self.deferred.values().any(|it| it.query > self.begun);
        if scan.is_none() && interfaces.is_empty() && !is_awaited {
            return;
        }
        let links = std::mem::take(&mut self.links);
        self.begun += 1;
        self.worker.run(move || {
            if let Err(error) = links.into_iter().try_for_each(|link| querier.ask(link)) {
                tracing::warn!("cannot ask for the state of a link: {error}");
            }
            let readings = interfaces.into_iter().map(Reading::take).collect();
            QueryResult::Answers(scan.map(|request| request.run(&querier)), readings)
        });
    }
}
