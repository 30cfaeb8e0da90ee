//! What keeps one engine's copy of an XRC receive QP in step with the domain's page.

use std::sync::Arc;

use uhca_hal::Port;
use uhca_pages::xrc::{Landing, Progress, Slot, Status};
use uhca_wire::{Psn, Qpn};

use super::packed::Stored;
use super::xrc::Member;
use super::{Attributes, MigState, State};

use crate::{Cq, Event};

const ERROR: Option<u8> = Some(State::Error as u8);
const REARM: u8 = MigState::Rearm as u8;
const ARMED: u8 = MigState::Armed as u8;

pub(super) struct Replica {
    pub member: Arc<Member>,
    number: Qpn,
    /// The status that the copy was last brought up to.
    status: Status,
    /// The progress that the responder last took from the page, or put there.
    progress: Progress,
    /// The write that this replica has announced in the page.
    landing: Option<Landing>,
    /// Whether the request at hand can use the SRQ that it names.
    pub has_srq: bool,
    /// These CQs of SRQs hold back a notification, and have no timer yet.
    pub moderated: Vec<Arc<Cq>>,
}

/// The QP as the page has it.
pub(super) struct Snapshot {
    pub attributes: Attributes,
    /// These are places among the member's ports.
    pub port: usize,
    pub alt_port: Option<usize>,
    status: Status,
}

impl Replica {
    pub fn new(member: Arc<Member>, number: Qpn) -> Self {
        Self {
            member,
            number,
            status: Status::default(),
            progress: Progress::default(),
            landing: None,
            has_srq: false,
            moderated: Vec::new(),
        }
    }

    #[inline]
    fn slot(&self) -> Slot<'_> {
        self.member.domain.slot(self.number)
    }

    #[inline]
    pub fn is_stale(&self) -> bool {
        self.slot().status() != self.status
    }

    /// A QP that has been destroyed shows as one in RESET.
    pub fn snapshot(&self) -> Snapshot {
        let (status, packed) = self.slot().read();
        let Stored { mut attributes, mut port, alt_port } = Stored::unpack(&packed);
        let state = status.state.and_then(|state| State::ALL.get(usize::from(state)));
        attributes.state = state.copied().unwrap_or(State::Reset);
        attributes.mig_state = match status.mig_state {
            REARM => MigState::Rearm,
            ARMED => MigState::Armed,
            _ => MigState::Migrated,
        };
        attributes.rq_psn = Psn::new(self.slot().progress().expected_psn);
        if let Some(alt) = attributes.alt_path.filter(|_| status.is_on_alternate) {
            attributes.path = alt.path;
            attributes.pkey_index = alt.pkey_index;
            attributes.timeout = alt.timeout;
            port = alt_port;
        }
        let find = |index: u8| usize::from(index).min(self.member.ports.len() - 1);
        let alt_port = attributes.alt_path.map(|_| find(alt_port));
        let port = find(port);
        Snapshot { attributes, port, alt_port, status }
    }

    /// Gives the QP as the copy is to be from now on, and whether it has been reset meanwhile.
    pub fn catch_up(&mut self) -> (Snapshot, bool) {
        let snapshot = self.snapshot();
        let before = std::mem::replace(&mut self.status, snapshot.status);
        (snapshot, self.status.incarnation != before.incarnation || self.status.state.is_none())
    }

    /// Shows all users what `ibv_modify_qp` has made of the copy, which was up to date before.
    pub fn publish(
        &mut self,
        attributes: &Attributes,
        port: &Port,
        alt_port: Option<&Port>,
        sets_psn: bool,
    ) {
        let slot = self.slot();
        let is_reset = attributes.state == State::Reset;
        let incarnation = self.status.incarnation.wrapping_add(is_reset.into());
        if is_reset || sets_psn {
            slot.start(incarnation, attributes.rq_psn.get());
        }
        let index =
            |port: &Port| self.member.ports.iter().position(|it| it == port).unwrap_or(0) as u8;
        let stored = Stored {
            attributes: *attributes,
            port: index(port),
            alt_port: alt_port.map_or(0, index),
        };
        let version = slot.stage(&stored.pack());
        slot.update_status(|now| {
            let state = Some(attributes.state as u8);
            let mig_state = attributes.mig_state as u8;
            let mut new = Status { state, mig_state, incarnation, version, ..Status::default() };
            // What requests have done to the QP meanwhile counts as coming after the change.
            if !is_reset {
                new.is_established = now.is_established;
                if now.state == ERROR {
                    new.state = ERROR;
                }
                if now.mig_state != self.status.mig_state {
                    new.mig_state = now.mig_state;
                    new.is_on_alternate = now.mig_state != ARMED;
                }
            }
            Some(new)
        });
        if matches!(attributes.state, State::Reset | State::Error) {
            self.member.domain.page().announce();
        }
    }

    /// Changes the status, unless the QP has been reset or destroyed since the copy was made.
    fn update_status(&self, change: impl Fn(Status) -> Status) -> bool {
        let update = |now: Status| {
            let is_same = now.incarnation == self.status.incarnation && now.state.is_some();
            Some(change(now)).filter(|new| is_same && *new != now)
        };
        self.slot().update_status(update).is_some()
    }

    /// Puts the QP into the error state for all, and returns whether this call has done that.
    pub fn fail(&self) -> bool {
        let is_first = self.update_status(|now| Status { state: ERROR, ..now });
        if is_first {
            self.member.domain.page().announce();
        }
        is_first
    }

    pub fn arm(&self) {
        self.update_status(|now| {
            if now.mig_state == REARM { Status { mig_state: ARMED, ..now } } else { now }
        });
    }

    /// Gives each user the event, once, whichever replicas come upon its cause.
    pub fn raise(&self, event: Event) {
        let is_first = match event {
            Event::CommunicationEstablished => {
                self.update_status(|now| Status { is_established: true, ..now })
            }
            Event::QpFatal | Event::QpRequestError | Event::QpAccessError => self.fail(),
            Event::PathMigrated => self.update_status(|now| match now.mig_state {
                ARMED => {
                    Status { mig_state: MigState::Migrated as u8, is_on_alternate: true, ..now }
                }
                _ => now,
            }),
            Event::PathMigrationError => {
                self.update_status(|now| Status { has_refused_migration: true, ..now })
            }
            _ => true,
        };
        if is_first {
            self.member.domain.raise(self.number, event);
        }
    }

    /// Gives the progress that a request with this PSN meets.
    #[inline]
    pub fn load_progress(&mut self, psn: Psn) -> Progress {
        self.progress = self.slot().progress();
        if psn.since(Psn::new(self.progress.expected_psn)) > 0 {
            self.finish_landing();
        }
        self.progress
    }

    /// Counts a write as done whose process has ended over it, as its receipt has promised.
    #[cold]
    fn finish_landing(&mut self) {
        let expected = Psn::new(self.progress.expected_psn);
        if let Some(landing @ Landing { srqn, next_psn }) = self.slot().landing()
            && Psn::new(next_psn).since(expected) > 0
            && !(self.member.is_elsewhere)(Qpn::new(srqn))
        {
            self.landing = Some(landing);
            let msn = self.progress.msn + 1;
            self.store_progress(Progress { expected_psn: next_psn, msn, is_nak_sent: false });
        }
    }

    /// Puts the progress into the page. That ends the landing of a write, whether or not it is done.
    #[inline]
    pub fn store_progress(&mut self, progress: Progress) {
        if progress != self.progress {
            self.slot().advance(self.status.incarnation, self.progress.expected_psn, progress);
            self.progress = progress;
        }
        if let Some(landing) = self.landing.take() {
            self.slot().end_landing(landing);
        }
    }

    #[inline]
    pub fn begin_landing(&mut self, srqn: Qpn, next_psn: Psn) {
        let landing = Landing { srqn: srqn.get(), next_psn: next_psn.get() };
        self.slot().begin_landing(landing);
        self.landing = Some(landing);
    }
}
