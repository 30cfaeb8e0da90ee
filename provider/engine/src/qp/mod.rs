//! Queue pairs: their life cycle, and what the two halves share.

mod admission;
mod attributes;
mod datagram;
mod outlet;
mod requester;
mod responder;

use std::sync::Arc;
use std::time::Duration;

pub use attributes::{Attributes, Change, Mask, State};
use uhca_control::counters::Counter;
use uhca_control::device::PKEY_TABLE_LEN;
use uhca_hal::{Arrival, Backend, Port, Route, Seat, memory};
use uhca_wire::{Header, Operation, Psn, Qpn, Service};

use self::outlet::{lend, send};
use self::requester::Requester;
use self::responder::Responder;
use crate::congestion::Windows;
use crate::keys::{Checker, Domain};
use crate::rq::RecvQueue;
use crate::timers::Timers;
use crate::{Completion, Cq, Error, Event, Listener, Origin, Srq, limits};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Capacity {
    pub send_wr: u32,
    pub recv_wr: u32,
    pub send_sge: u32,
    pub recv_sge: u32,
    pub inline: u32,
}

/// What never changes about a queue pair.
pub struct Setup {
    pub service: Service,
    pub domain: Domain,
    pub capacity: Capacity,
    pub signal_all: bool,
    pub send_cq: Arc<Cq>,
    pub recv_cq: Arc<Cq>,
    pub srq: Option<Arc<Srq>>,
    pub listener: Listener,
}

/// What the queue pairs of one engine have in common.
pub(crate) struct Common {
    pub checker: Checker,
    pub timers: Timers,
    pub windows: Windows,
    /// Queue pairs whose loans and grants are to be retracted.
    pub retractions: Vec<Qpn>,
    /// Queue pairs that have failed, and whose flush needs the back end.
    pub failed: Vec<Qpn>,
    /// Queue pairs with completions that wait for their ACK to leave.
    pub withholding: Vec<Qpn>,
    /// Queue pairs that keep an ACK for the next round of turns, and whether they may now.
    pub delayed: Vec<Qpn>,
    pub may_delay: bool,
}

/// The outcome of one turn at the back end, from least to most.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Turn {
    Idle,
    Blocked,
    /// Something was done, and there is more.
    Again,
}

pub struct Qp {
    number: Qpn,
    setup: Setup,
    attributes: Attributes,
    route: Route,
    requester: Requester,
    responder: Responder,
    rq: RecvQueue,
    /// That of the latest burst.
    origin: Option<Origin>,
    deadline: Option<Duration>,
    /// A completion was lost to an overrun, and the queue pair has yet to fail for it.
    overran: bool,
    /// Whether the peer may be able to reach memory through a loan or a grant.
    is_exposed: bool,
    /// It has failed, and completes nothing until the engine has had a turn at the back end.
    is_unflushed: bool,
    /// Whether it is in the engine's line for a turn.
    pub(crate) queued: bool,
    /// Whether its last turn found no room at the back end.
    is_blocked: bool,
}

impl Qp {
    /// `port` serves until the first transition names one.
    pub(crate) fn new(number: Qpn, mut setup: Setup, port: Port) -> Result<Self, Error> {
        let capacity = &mut setup.capacity;
        if setup.srq.is_some() {
            (capacity.recv_wr, capacity.recv_sge) = (0, 0);
        }
        Error::check(capacity.send_wr <= limits::MAX_QP_WR, "more send requests than max_qp_wr")?;
        Error::check(capacity.send_sge <= limits::MAX_SGE, "more send entries than max_sge")?;
        Error::check(
            capacity.inline <= limits::MAX_INLINE,
            "more inline data than the device takes",
        )?;
        Ok(Self {
            number,
            rq: RecvQueue::new(capacity.recv_wr, capacity.recv_sge)?,
            setup,
            attributes: Attributes::default(),
            route: Route::new(port, number),
            requester: Requester::default(),
            responder: Responder::default(),
            origin: None,
            deadline: None,
            overran: false,
            is_exposed: false,
            is_unflushed: false,
            queued: false,
            is_blocked: false,
        })
    }

    pub fn number(&self) -> Qpn {
        self.number
    }

    pub fn setup(&self) -> &Setup {
        &self.setup
    }

    pub fn port(&self) -> &Port {
        &self.route.port
    }

    /// The attributes, with the PSNs that come next.
    pub fn attributes(&self) -> Attributes {
        let (sq_psn, rq_psn) = (self.psn(self.requester.assigned), self.responder.expected);
        Attributes { sq_psn, rq_psn, ..self.attributes }
    }

    /// Whether it is in SQD with requests still under way.
    pub fn is_draining(&self) -> bool {
        self.attributes.state == State::Sqd && self.requester.started > 0
    }

    pub(crate) fn modify(&mut self, change: Change, common: &mut Common) -> Result<(), Error> {
        let new = self.attributes.changed(self.setup.service, &change)?;
        Error::check(
            !self.is_draining() || matches!(new.state, State::Rts | State::Reset | State::Error),
            "the send queue is still draining",
        )?;
        let is_infiniband = change.port.as_ref().unwrap_or(&self.route.port).is_infiniband();
        Error::check(
            usize::from(new.pkey_index) < if is_infiniband { PKEY_TABLE_LEN } else { 1 },
            "pkey_index lies beyond the port's P_Key table",
        )?;
        Error::check(
            !change.mask.contains(Mask::AV) || new.path.lrh.is_some() == is_infiniband,
            "the address vector is for another link layer",
        )?;
        if let Some(port) = change.port {
            self.route.port = port;
        }
        if change.mask.intersects(Mask::AV | Mask::PORT) {
            self.route.forget();
            self.leave_window(common);
        }
        if change.mask.contains(Mask::PATH_MTU) {
            self.route.mtu = new.mtu;
        }
        if change.mask.contains(Mask::RQ_PSN) {
            self.responder.expected = new.rq_psn;
        }
        if change.mask.intersects(Mask::ACCESS | Mask::AV | Mask::PORT | Mask::PKEY_INDEX) {
            self.retract(common);
        }
        match new.state {
            State::Reset => self.reset(common),
            State::Error => {
                self.responder.abandon_responses();
                self.fail(common);
            }
            _ => {
                self.attributes = new;
                self.take_seat();
            }
        }
        self.report_drained();
        self.settle(common);
        Ok(())
    }

    /// As on hardware, a queue pair keeps its path bits and P_Key index when a manager changes the
    /// LID and the P_Keys behind them.
    #[inline(always)]
    fn follow_port(&mut self) {
        if self.route.is_stale() {
            self.take_seat();
        }
    }

    #[cold]
    fn take_seat(&mut self) {
        self.route.seat = Seat::on(&self.route.port, self.attributes.pkey_index as u8);
        self.route.follow(self.attributes.path);
    }

    /// Drops all work without completions.
    pub(crate) fn reset(&mut self, common: &mut Common) {
        self.set_deadline(None, common);
        self.retract(common);
        self.leave_window(common);
        (self.attributes, self.requester, self.responder) = Default::default();
        self.rq.requests.clear();
        self.setup.send_cq.forget(self.number);
        self.setup.recv_cq.forget(self.number);
    }

    /// Enters the error state, and flushes both queues.
    fn fail(&mut self, common: &mut Common) {
        if std::mem::replace(&mut self.attributes.state, State::Error) == State::Error {
            return;
        }
        self.set_deadline(None, common);
        self.retract(common);
        self.leave_window(common);
        self.is_unflushed = true;
        // A completion gives the memory back to the program, so the peer must have let go first.
        // The peer may also have left a receipt, and earlier completions may still be withheld.
        if common.retractions.contains(&self.number)
            || self.requester.awaits_ack()
            || self.responder.is_withholding
        {
            common.failed.push(self.number);
        } else {
            self.flush();
        }
    }

    /// Completes the work of a queue pair on [`Common::failed`].
    pub(crate) fn finish_failing(&mut self, backend: &mut impl Backend, common: &mut Common) {
        if self.attributes.state == State::Error {
            self.release_completions();
            self.read_receipt(backend, common);
        }
        self.flush();
    }

    fn retract(&mut self, common: &mut Common) {
        common.retractions.extend(std::mem::take(&mut self.is_exposed).then_some(self.number));
    }

    fn flush(&mut self) {
        if !std::mem::take(&mut self.is_unflushed) || self.attributes.state != State::Error {
            return;
        }
        self.flush_sends();
        self.flush_receives();
        if self.setup.srq.is_some() {
            self.raise(Event::LastWqeReached);
        }
    }

    /// Fails with no request to blame: its device has gone, or its CQ has overrun.
    pub(crate) fn fail_fatally(&mut self, common: &mut Common) {
        if !matches!(self.attributes.state, State::Reset | State::Error) {
            self.responder.abandon_responses();
            self.fail(common);
        }
    }

    /// Ends each entry point. An overrun is dealt with here, where no queue is half changed.
    #[inline(always)]
    pub(crate) fn settle(&mut self, common: &mut Common) {
        if std::mem::take(&mut self.overran) && self.attributes.state != State::Error {
            self.raise(Event::QpFatal);
            self.fail_fatally(common);
        }
    }

    /// Takes a burst that names this queue pair.
    #[inline]
    pub(crate) fn receive(&mut self, arrival: &Arrival, common: &mut Common) {
        let len = memory::total(arrival.payload);
        self.follow_port();
        if let Err(reason) = self.admit(arrival) {
            return self.count(reason);
        }
        self.route.port.count(Counter::RxPackets, self.route.mtu.packets(len).into());
        self.route.port.count(Counter::RxBytes, len as u64);
        self.origin = self.origin_of(arrival);
        match arrival.header.operation {
            Operation::Datagram { deth, immediate } => {
                self.receive_datagram(arrival, deth, immediate, common);
            }
            operation if operation.is_response() => self.receive_response(arrival, len, common),
            _ => self.receive_request(arrival, len, common),
        }
        self.settle(common);
    }

    /// Its turn has come at the congestion window.
    pub(crate) fn call(&mut self) {
        self.requester.call();
    }

    /// Whether a turn might send anything.
    #[inline]
    pub(crate) fn wants_turn(&self) -> bool {
        self.responder.has_output() || self.requester.has_output()
    }

    /// Sends at most one burst for each half.
    #[inline]
    pub(crate) fn turn(&mut self, backend: &mut impl Backend, common: &mut Common) -> Turn {
        self.follow_port();
        let mut turn = Turn::Idle;
        // An ACK that has waited goes behind the answer, where a back end can join the two.
        let ack_is_last = self.responder.is_delayed;
        if !ack_is_last && self.responder.has_output() {
            turn = self.respond(backend, common);
        }
        turn = turn.max(self.request(backend, common));
        if ack_is_last {
            turn = turn.max(self.respond(backend, common));
            self.responder.is_delayed = false;
        }
        self.settle(common);
        self.is_blocked = turn == Turn::Blocked;
        if self.wants_turn() { turn } else { Turn::Idle }
    }

    #[inline]
    fn header(&self, operation: Operation, psn: Psn) -> Header {
        Header {
            service: self.setup.service,
            operation,
            destination: self.attributes.destination,
            psn,
            pkey: self.route.seat.pkey,
            solicited: false,
            ack_request: false,
        }
    }

    #[inline]
    fn note_push(&mut self, accepted: bool) {
        if !accepted {
            self.count(Counter::CqOverruns);
            self.overran = true;
        }
    }

    #[inline]
    fn completion(&self, id: u64) -> Completion {
        Completion { id, qp: self.number, ..Completion::default() }
    }

    fn set_deadline(&mut self, time: Option<Duration>, common: &mut Common) {
        common.timers.set(self.number, &mut self.deadline, time);
    }

    #[inline]
    fn count(&self, counter: Counter) {
        self.route.port.count(counter, 1);
    }

    fn raise(&self, event: Event) {
        (self.setup.listener)(event);
    }
}
