//! Asks the kernel, off the loop, all that it does not announce by itself.
//!
//! Such questions wait for the RTNL lock or for a driver. A request that must see the answers is put
//! aside until a survey has ended that began after it. If the survey is stuck, the request goes on
//! with what has been announced.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::time::{Duration, Instant};

use uhca_control::admin::AdminRequest;
use uhca_control::cm::{Action, CmRequest};
use uhca_control::message::Request;
use uhca_control::restart::RestartRequest;
use uhca_link::source::Dump;

use crate::client_fd::ClientFd;
use crate::cm::interfaces::Reading;
use crate::connection::ConnectionId;
use crate::devices::Scan;
use crate::helper::Helper;
use crate::server::Daemon;
use crate::watch::Watcher;

/// The longest that a request is put aside while links change all the time, or an adoption waits.
const LONGEST_WAIT: Duration = Duration::from_secs(5);
/// How soon a dump that has failed is taken again.
const PAUSE: Duration = Duration::from_millis(100);

enum Findings {
    Dump(io::Result<Dump>),
    /// The answers about links arrive as announcements do.
    Answers(Option<Scan>, Vec<Reading>),
}

struct Parked {
    request: Request,
    fds: Vec<ClientFd>,
    /// The number of the survey that it waits for.
    survey: u64,
    until: Instant,
}

pub struct Surveys {
    helper: Helper<Findings>,
    /// Those that the next survey asks about.
    links: BTreeSet<u32>,
    begun: u64,
    ended: u64,
    paused_until: Option<Instant>,
    parked: BTreeMap<ConnectionId, Parked>,
}

impl Surveys {
    pub fn new(watcher: &Watcher) -> io::Result<Self> {
        let (helper, (links, parked)) = (Helper::start("survey", watcher)?, Default::default());
        Ok(Self { helper, links, begun: 0, ended: 0, paused_until: None, parked })
    }

    pub fn holds(&self, id: ConnectionId) -> bool {
        self.parked.contains_key(&id)
    }

    pub fn is_stuck(&self) -> bool {
        self.helper.is_stuck(Instant::now())
    }

    pub fn forget(&mut self, id: ConnectionId) {
        self.parked.remove(&id);
    }

    fn gives_up_at(&self, parked: &Parked) -> Instant {
        // An adoption has nothing else to go by.
        let is_adoption = matches!(parked.request, Request::Admin(AdminRequest::Adopt { .. }));
        let stuck_at = self.helper.stuck_at().filter(|_| !is_adoption);
        stuck_at.map_or(parked.until, |time| time.min(parked.until))
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.parked.values().map(|it| self.gives_up_at(it)).chain(self.paused_until).min()
    }
}

impl Daemon {
    /// Puts the request aside, or gives it back if it can be answered at once.
    pub(crate) fn park(
        &mut self,
        id: ConnectionId,
        request: Request,
        fds: Vec<ClientFd>,
    ) -> Option<(Request, Vec<ClientFd>)> {
        if !self.ask_ahead_of(id, &request) {
            return Some((request, fds));
        }
        let (survey, until) = (self.surveys.begun + 1, Instant::now() + LONGEST_WAIT);
        self.surveys.parked.insert(id, Parked { request, fds, survey, until });
        None
    }

    /// Notes what the request must know, and says whether there is anything.
    fn ask_ahead_of(&mut self, id: ConnectionId, request: &Request) -> bool {
        use AdminRequest::*;
        let named = |name: &str| Vec::from_iter(self.devices.find(name).ok());
        // The second says whether the kernel's devices may have a part in it.
        let (devices, rescans) = match request {
            Request::OpenContext { device, .. }
            | Request::Restart(RestartRequest::ReopenContext { device, .. }) => {
                (vec![*device], false)
            }
            Request::Refresh => (self.connections[&id].contexts.values().copied().collect(), true),
            // Every program that opens any kernel device asks, so a refusal must cost nothing.
            Request::OpenAdopted { name, .. } => {
                (named(name), self.devices.find_adopted(name).is_ok())
            }
            Request::Admin(RefreshFiles { name }) => {
                (name.as_deref().map(named).unwrap_or_default(), false)
            }
            Request::Admin(Adopt { name }) if self.is_trusted(id) => {
                self.devices.consider(name);
                (Vec::new(), true)
            }
            Request::Admin(
                DescribeDevice { name }
                | HoldPort { name, .. }
                | HoldWhileConnected { name, .. }
                | SetHoldDown { name, .. }
                | Inject { name, .. }
                | SetPacketFaults { name, .. },
            ) => (named(name), true),
            Request::Admin(Prepare { .. } | AddDevice { .. } | Release { .. } | ListAdopted) => {
                (Vec::new(), true)
            }
            Request::Cm(CmRequest::On(_, Action::Bind(_) | Action::ResolveAddress { .. })) => {
                // An address that the caller has just added must be known.
                self.follow_links();
                return self.devices.is_stale() || self.cm.has_stale_interfaces();
            }
            _ => return false,
        };
        self.follow_links();
        self.devices.follow_uevents();
        if rescans {
            self.devices.rescan();
        }
        let links = self.devices.links_of(&devices);
        let is_asking = !links.is_empty() || self.devices.is_stale() || self.devices.is_scan_due();
        self.surveys.links.extend(links);
        is_asking
    }

    /// Takes in what the helper has found, answers who has waited for that, and sends it out again.
    pub(crate) fn run_surveys(&mut self, now: Instant) {
        if let Some(findings) = self.surveys.helper.take() {
            self.take_findings(findings, now);
        }
        let (surveys, is_settled) = (&self.surveys, self.devices.is_settled());
        let is_due = |it: &Parked| {
            is_settled && it.survey <= surveys.ended || surveys.gives_up_at(it) <= now
        };
        let due: Vec<_> =
            surveys.parked.iter().filter(|(_, it)| is_due(it)).map(|it| *it.0).collect();
        for id in due {
            if let Some(Parked { request, fds, .. }) = self.surveys.parked.remove(&id) {
                let answer = self.answer(id, request, fds);
                self.resume(id, answer);
            }
        }
        self.surveys.paused_until.take_if(|time| *time <= now);
        if !self.surveys.helper.is_busy() && self.surveys.paused_until.is_none() {
            self.begin_survey(now);
        }
    }

    fn begin_survey(&mut self, now: Instant) {
        if self.devices.begin_dump() {
            return self.surveys.helper.run(|| Findings::Dump(Dump::take()));
        }
        let (scan, interfaces) = (self.devices.begin_scan(now), self.cm.begin_readings());
        let surveys = &mut self.surveys;
        let is_awaited = surveys.parked.values().any(|it| it.survey > surveys.begun);
        if scan.is_none() && interfaces.is_empty() && !is_awaited {
            return;
        }
        let (links, asker) = (std::mem::take(&mut surveys.links), self.devices.asker());
        surveys.begun += 1;
        surveys.helper.run(move || {
            if let Err(error) = links.into_iter().try_for_each(|link| asker.ask(link)) {
                tracing::warn!("cannot ask for the state of a link: {error}");
            }
            let readings = interfaces.into_iter().map(Reading::take).collect();
            Findings::Answers(scan.map(|question| question.ask(&asker)), readings)
        });
    }

    fn take_findings(&mut self, findings: Findings, now: Instant) {
        match findings {
            Findings::Dump(dump) => {
                if let Err(error) = self.devices.end_dump(dump) {
                    tracing::warn!("cannot list the network interfaces: {error}");
                    self.surveys.paused_until = Some(now + PAUSE);
                }
                self.follow_links();
            }
            Findings::Answers(scan, readings) => {
                self.surveys.ended += 1;
                self.follow_links();
                scan.into_iter().for_each(|scan| self.devices.end_scan(scan));
                readings.into_iter().for_each(|reading| self.end_reading(reading));
            }
        }
        self.has_chores = true;
        self.publish_changes();
    }
}
