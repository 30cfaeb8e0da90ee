//! Queue pairs: their life cycle, and all that involves both the requester and the responder.
//!
//! Each half owns its state, and knows only the [`QpContext`]. A half that fails marks the context,
//! and the [`Qp`] stops and flushes both before its entry point returns.

mod admission;
mod attributes;
mod common;
mod context;
mod migration;
mod outlet;
mod packed;
mod replica;
mod requester;
mod responder;
pub mod xrc;

use std::sync::Arc;
use std::time::Duration;

pub use attributes::{AltPath, Attributes, Change, Mask, MigState, RateLimit, State};
use uhca_hal::{Arrival, Port, QpFaults, Queue, memory};
use uhca_pages::counters::Counter;
use uhca_pages::device::PKEY_TABLE_LEN;
use uhca_wire::{Operation, Path, QpType, Qpn};

pub(crate) use self::common::Common;
use self::context::{Alternate, Pending, QpContext};
use self::replica::{Replica, Snapshot};
use self::requester::{AtOnce, Requester};
use self::responder::Responder;
use self::xrc::{Member, XrcSrq};

use crate::keys::ProtectionDomain;
use crate::rq::RecvQueue;
use crate::timers::Timer;

use crate::{Cq, Error, Event, Listener, RecvRequest, SendRequest, Srq, limits};

const NO_SEND_QUEUE: Error = Error::Invalid("the QP has no send queue");
const NO_ALT_PATH: Error = Error::Invalid("the change lacks its alternate path");
const NO_RECEIVE_QUEUE: Error = Error::Invalid("the QP has no receive queue");

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Capacity {
    pub send_wr: u32,
    pub recv_wr: u32,
    pub send_sge: u32,
    pub recv_sge: u32,
    pub inline: u32,
}

/// The init attributes of a queue pair, which never change.
pub struct InitAttributes {
    pub qp_type: QpType,
    pub pd: ProtectionDomain,
    pub capacity: Capacity,
    pub signal_all: bool,
    /// Without a send CQ the QP has no requester.
    pub send_cq: Option<Arc<Cq>>,
    /// Without a receive CQ the QP has no responder.
    pub recv_cq: Option<Arc<Cq>>,
    pub srq: Option<Arc<Srq>>,
    pub listener: Listener,
}

/// The outcome of one turn at the queue. Of the two halves' outcomes, the greater counts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Turn {
    Idle,
    Blocked,
    /// Something was done, and there is more.
    Again,
}

fn check_path(port: &Port, pkey_index: u16, path: Option<&Path>) -> Result<(), Error> {
    Error::check(
        usize::from(pkey_index) < if port.is_infiniband() { PKEY_TABLE_LEN } else { 1 },
        "pkey_index lies beyond the port's P_Key table",
    )?;
    Error::check(
        path.is_none_or(|path| path.lrh.is_some() == port.is_infiniband()),
        "the address vector is for another link layer",
    )
}

pub struct Qp {
    context: QpContext,
    requester: Option<Requester>,
    responder: Option<Responder>,
}

impl Qp {
    /// `port` serves until the first transition names one.
    pub(crate) fn new(number: Qpn, mut init: InitAttributes, port: Port) -> Result<Self, Error> {
        Error::check(
            init.srq.is_none() || init.recv_cq.is_some(),
            "a QP with an SRQ needs a receive CQ",
        )?;
        let capacity = &mut init.capacity;
        if init.srq.is_some() || init.recv_cq.is_none() {
            capacity.recv_wr = 0;
            capacity.recv_sge = 0;
        }
        if init.send_cq.is_none() {
            capacity.send_wr = 0;
            capacity.send_sge = 0;
            capacity.inline = 0;
        }
        Error::check(capacity.send_wr <= limits::MAX_QP_WR, "more send requests than max_qp_wr")?;
        Error::check(capacity.send_sge <= limits::MAX_SGE, "more send entries than max_sge")?;
        Error::check(
            capacity.inline <= limits::MAX_INLINE,
            "more inline data than the device takes",
        )?;
        let rq = RecvQueue::new(capacity.recv_wr, capacity.recv_sge)?;
        let requester = init.send_cq.clone().map(Requester::new);
        let responder =
            init.recv_cq.clone().map(|cq| Responder::new(Some(cq), rq, init.srq.clone()));
        Ok(Self { context: QpContext::new(number, init, port), requester, responder })
    }

    /// Makes a copy of one of a domain's receive QPs.
    pub(crate) fn replica_of(number: Qpn, member: Arc<Member>) -> Self {
        let init = InitAttributes {
            qp_type: QpType::XrcRecv,
            pd: ProtectionDomain::unique(),
            capacity: Capacity::default(),
            signal_all: false,
            send_cq: None,
            recv_cq: None,
            srq: None,
            listener: Box::new(|_| {}),
        };
        let mut context = QpContext::new(number, init, member.ports[0].clone());
        context.replica = Some(Box::new(Replica::new(member, number)));
        Self {
            context,
            requester: None,
            responder: Some(Responder::new(None, RecvQueue::default(), None)),
        }
    }

    /// Brings a replica up to date with what others have done to the QP.
    #[inline]
    pub(crate) fn follow_domain(&mut self, common: &mut Common) {
        if self.context.replica.as_ref().is_some_and(|replica| replica.is_stale()) {
            self.copy_from_domain(common);
        }
    }

    #[cold]
    fn copy_from_domain(&mut self, common: &mut Common) {
        let Some(replica) = &mut self.context.replica else { return };
        let (Snapshot { attributes, port, alt_port, .. }, was_reset) = replica.catch_up();
        let mut port = replica.member.ports[port].clone();
        let alt_port = alt_port.map(|index| replica.member.ports[index].clone());
        if was_reset {
            self.reset(common);
        }
        let qp = &mut self.context;
        if attributes.state == State::Error && qp.attributes.state != State::Error {
            qp.abort();
        }
        qp.revoke(common);
        qp.attributes = attributes;
        qp.alternate = alt_port.map(|port| Box::new(Alternate { port, has_refused: false }));
        port.set_qp_faults(qp.route.port.qp_faults().cloned());
        qp.route.port = port;
        qp.route.mtu = attributes.mtu;
        qp.route.forget();
        qp.refresh_seat();
        self.handle_pending(common);
    }

    pub(crate) fn forget_srq(&mut self, srq: &XrcSrq, common: &mut Common) {
        if let Some(responder) = &mut self.responder {
            responder.forget_srq(&mut self.context, srq);
        }
        self.handle_pending(common);
    }

    pub fn number(&self) -> Qpn {
        self.context.number
    }

    /// Whether the QP is in the engine's run queue.
    #[inline(always)]
    pub(crate) fn is_queued(&self) -> bool {
        self.context.is_queued
    }

    #[inline(always)]
    pub(crate) fn set_queued(&mut self, is_queued: bool) {
        self.context.is_queued = is_queued;
    }

    pub fn init(&self) -> &InitAttributes {
        &self.context.init
    }

    pub fn port(&self) -> &Port {
        let own = &self.context.route.port;
        let shared = self.context.replica.as_ref().map(|it| &it.member.ports[it.snapshot().port]);
        shared.filter(|port| *port != own).unwrap_or(own)
    }

    /// The port of the alternate path.
    pub fn alt_port(&self) -> Option<&Port> {
        if let Some(replica) = &self.context.replica {
            return replica.snapshot().alt_port.map(|index| &replica.member.ports[index]);
        }
        self.context.alternate.as_ref().map(|alternate| &alternate.port)
    }

    /// The attributes, with the PSNs that come next.
    pub fn attributes(&self) -> Attributes {
        if let Some(replica) = &self.context.replica {
            return replica.snapshot().attributes;
        }
        let mut attributes = self.context.attributes;
        if let Some(requester) = &self.requester {
            attributes.sq_psn = requester.next_psn(&self.context);
        }
        if let Some(responder) = &self.responder {
            attributes.rq_psn = responder.expected_psn();
        }
        attributes
    }

    /// Whether the QP is in SQD with requests still under way.
    pub fn is_draining(&self) -> bool {
        self.context.attributes.state == State::Sqd
            && self.requester.as_ref().is_some_and(Requester::has_started_work)
    }

    /// Whether the send queue takes `request` once `ahead` others have been added to it.
    #[inline(always)]
    pub fn check_send(&self, request: &SendRequest, ahead: usize) -> Result<(), Error> {
        self.requester.as_ref().ok_or(NO_SEND_QUEUE)?.check_send(&self.context, request, ahead)
    }

    #[inline(always)]
    pub(crate) fn reserve_sends(&mut self, count: usize) -> Result<(), Error> {
        self.requester.as_mut().ok_or(NO_SEND_QUEUE)?.reserve_sends(count)
    }

    #[inline(always)]
    pub(crate) fn post_send(&mut self, request: SendRequest) -> Result<(), Error> {
        self.requester.as_mut().ok_or(NO_SEND_QUEUE)?.post_send(&mut self.context, request)?;
        if let Some(responder) = &mut self.responder {
            responder.on_send_posted();
        }
        Ok(())
    }

    /// As [`Self::post_send`], but sends the request at once if that is simple. Returns false if it
    /// has only joined a batch, which needs no turn.
    #[inline(always)]
    pub(crate) fn post_and_send(
        &mut self,
        request: &mut SendRequest,
        queue: &mut impl Queue,
        common: &mut Common,
    ) -> Result<bool, Error> {
        let qp = &mut self.context;
        let requester = self.requester.as_mut().ok_or(NO_SEND_QUEUE)?;
        requester.check_send(qp, request, 0)?;
        requester.reserve_sends(1)?;
        qp.follow_port();
        let is_alone = !qp.is_queued && common.staging.writer().is_none();
        match if is_alone { requester.try_at_once(qp, request, queue, common) } else { None } {
            Some(AtOnce::Done) => {}
            Some(AtOnce::Sent(len)) => {
                if let Some(responder) = &mut self.responder
                    && responder.has_delayed_ack()
                {
                    common.delayed.pop_if(|last| *last == qp.number);
                    common.may_delay = false;
                    responder.transmit(qp, queue, common);
                }
                queue.flush();
                requester.note_sent(qp, request, len, common);
            }
            None => {
                requester.enqueue(qp, request);
                if requester.is_gathering(qp) {
                    return Ok(false);
                }
                common.is_posting = true;
            }
        }
        if let Some(responder) = &mut self.responder {
            responder.on_send_posted();
        }
        self.handle_pending(common);
        Ok(true)
    }

    #[inline(always)]
    pub(crate) fn post_recv(&mut self, request: RecvRequest) -> Result<(), Error> {
        if self.context.replica.is_some() {
            return Err(NO_RECEIVE_QUEUE);
        }
        self.responder.as_mut().ok_or(NO_RECEIVE_QUEUE)?.post_recv(&mut self.context, request)
    }

    pub(crate) fn modify(&mut self, change: Change, common: &mut Common) -> Result<(), Error> {
        self.follow_domain(common);
        let is_draining = self.is_draining();
        let qp = &mut self.context;
        let new = qp.attributes.changed(qp.init.qp_type, &change)?;
        Error::check(
            !is_draining || matches!(new.state, State::Rts | State::Reset | State::Error),
            "the send queue is still draining",
        )?;
        let port = change.port.as_ref().unwrap_or(&qp.route.port);
        check_path(port, new.pkey_index, change.mask.contains(Mask::AV).then_some(&new.path))?;
        if change.mask.contains(Mask::ALT_PATH) {
            let (alt, port) = new.alt_path.zip(change.alt_port).ok_or(NO_ALT_PATH)?;
            check_path(&port, alt.pkey_index, Some(&alt.path))?;
            qp.alternate = Some(Box::new(Alternate { port, has_refused: false }));
        }
        if let Some(mut port) = change.port {
            port.set_qp_faults(qp.route.port.qp_faults().cloned());
            qp.route.port = port;
        }
        if change.mask.intersects(Mask::AV | Mask::PORT) {
            qp.route.forget();
            if let Some(requester) = &mut self.requester {
                requester.leave_window(common);
            }
        }
        if change.mask.contains(Mask::PATH_MTU) {
            qp.route.mtu = new.mtu;
        }
        if change.mask.contains(Mask::RQ_PSN)
            && let Some(responder) = &mut self.responder
        {
            responder.set_expected_psn(new.rq_psn);
        }
        if change.mask.intersects(
            Mask::ACCESS
                | Mask::AV
                | Mask::PORT
                | Mask::PKEY_INDEX
                | Mask::ALT_PATH
                | Mask::MAX_DEST_RD_ATOMIC,
        ) {
            qp.revoke(common);
        }
        if change.mask.contains(Mask::RATE_LIMIT)
            && let Some(requester) = &mut self.requester
        {
            requester.set_rate_limit(qp, new.rate_limit, common);
        }
        match new.state {
            State::Reset => self.reset(common),
            State::Error => qp.abort(),
            _ => {
                qp.attributes = new;
                qp.refresh_seat();
                if change.mask.contains(Mask::PATH_MIG_STATE) && !qp.migrate() {
                    qp.attributes.mig_state = change.to.mig_state;
                }
            }
        }
        let qp = &mut self.context;
        if let Some(replica) = &mut qp.replica {
            let alt_port = qp.alternate.as_ref().map(|alternate| &alternate.port);
            let sets_psn = change.mask.contains(Mask::RQ_PSN);
            replica.publish(&qp.attributes, &qp.route.port, alt_port, sets_psn);
        }
        self.report_drained();
        self.handle_pending(common);
        Ok(())
    }

    /// Raises the event that ends a drain, if it was asked for and is due.
    fn report_drained(&mut self) {
        match &self.requester {
            Some(requester) => requester.report_drained(&mut self.context),
            None => self.context.report_drained(),
        }
    }

    /// Drops all work without completions.
    pub(crate) fn reset(&mut self, common: &mut Common) {
        let qp = &mut self.context;
        qp.revoke(common);
        qp.attributes = Attributes::default();
        qp.alternate = None;
        if let Some(requester) = &mut self.requester {
            requester.reset(qp, common);
        }
        if let Some(responder) = &mut self.responder {
            responder.reset(qp);
        }
    }

    /// Fails with no request to blame: the QP's device has gone, or its CQ has overrun.
    pub(crate) fn fail_fatally(&mut self, common: &mut Common) {
        self.follow_domain(common);
        if !matches!(self.context.attributes.state, State::Reset | State::Error) {
            self.context.abort();
            self.propagate_failure(common);
        }
    }

    /// Fails as for a local work queue catastrophic error.
    pub(crate) fn inject_error(&mut self, common: &mut Common) {
        self.follow_domain(common);
        if !matches!(self.context.attributes.state, State::Reset | State::Error) {
            self.context.raise(Event::QpFatal);
            self.fail_fatally(common);
        }
    }

    pub(crate) fn set_faults(&mut self, faults: Option<Arc<QpFaults>>, common: &mut Common) {
        if faults.is_some() {
            // With a grant the peer would need no answer from this QP.
            self.context.revoke(common);
        }
        self.context.route.port.set_qp_faults(faults);
    }

    /// Ends each entry point. Failures are handled here, where no work queue is half changed.
    #[inline(always)]
    fn handle_pending(&mut self, common: &mut Common) {
        if !self.context.pending.is_empty() {
            self.handle_migration(common);
            self.propagate_failure(common);
            self.handle_overrun(common);
            self.handle_moderation(common);
        }
    }

    #[cold]
    fn handle_migration(&mut self, common: &mut Common) {
        let qp = &mut self.context;
        if qp.take_pending(Pending::MIGRATED) {
            qp.revoke(common);
            if let Some(requester) = &mut self.requester {
                requester.on_migrated(qp, common);
            }
        }
    }

    fn handle_moderation(&mut self, common: &mut Common) {
        if self.context.take_pending(Pending::CQ_MODERATED) {
            let init = &self.context.init;
            for cq in init.send_cq.iter().chain(&init.recv_cq) {
                common.timers.moderate(cq);
            }
            if let Some(replica) = &mut self.context.replica {
                for cq in replica.moderated.drain(..) {
                    common.timers.moderate(&cq);
                }
            }
        }
    }

    #[cold]
    fn handle_overrun(&mut self, common: &mut Common) {
        let qp = &mut self.context;
        if qp.take_pending(Pending::CQ_OVERRUN) && qp.attributes.state != State::Error {
            qp.raise(Event::QpFatal);
            self.fail_fatally(common);
        }
    }

    /// Does to both halves what a failure that is marked in the context asks for.
    #[cold]
    fn propagate_failure(&mut self, common: &mut Common) {
        let qp = &mut self.context;
        if qp.take_pending(Pending::ABANDON_RESPONSES)
            && let Some(responder) = &mut self.responder
        {
            responder.abandon_responses();
        }
        if !qp.take_pending(Pending::FLUSH) {
            return;
        }
        if let Some(replica) = &qp.replica {
            replica.fail();
        }
        if let Some(requester) = &mut self.requester {
            requester.stop(qp, common);
        }
        qp.revoke(common);
        // A completion gives the memory back to the program, so the peer must have let go first.
        // The peer may also have left a receipt, and earlier completions may still be withheld.
        if common.revocations.contains(&qp.number)
            || self.requester.as_ref().is_some_and(Requester::awaits_ack)
            || self.responder.as_ref().is_some_and(Responder::is_withholding)
        {
            common.failed.push(qp.number);
        } else {
            self.flush();
        }
    }

    /// Completes the work of a queue pair on [`Common::failed`].
    pub(crate) fn finish_failing(&mut self, queue: &mut impl Queue, common: &mut Common) {
        if self.context.attributes.state == State::Error {
            if let Some(responder) = &mut self.responder {
                responder.release_completions(&mut self.context);
            }
            self.read_receipt(queue, common);
        }
        self.flush();
    }

    fn flush(&mut self) {
        // The send that has failed is withheld for so long, and no flushed receive may overtake it.
        if self.requester.as_ref().is_some_and(Requester::awaits_tx) {
            return;
        }
        let qp = &mut self.context;
        if !std::mem::take(&mut qp.is_unflushed) || qp.attributes.state != State::Error {
            return;
        }
        if let Some(requester) = &mut self.requester {
            requester.flush_sends(qp);
        }
        if let Some(responder) = &mut self.responder {
            responder.flush_receives(qp);
        }
        if qp.init.srq.is_some() {
            qp.raise(Event::LastWqeReached);
        }
    }

    /// Acts on a burst's MigReq bit. Returns false if the burst is dropped for it.
    #[cold]
    fn follow_migration(&mut self, arrival: &Arrival, common: &mut Common) -> bool {
        self.context.follow_port();
        if !self.context.follow_peer(arrival) {
            self.context.count(Counter::DroppedWrongAddress);
            return false;
        }
        self.handle_migration(common);
        true
    }

    /// Takes a burst that names this queue pair.
    #[inline(always)]
    pub(crate) fn receive(&mut self, arrival: &Arrival, common: &mut Common) {
        let qp = &mut self.context;
        if let Operation::Send { .. } | Operation::Write { .. } = arrival.header.operation
            && let &[payload] = arrival.payload
            && qp.init.qp_type == QpType::Rc
            && qp.attributes.mig_state == MigState::Migrated
            && !qp.route.is_stale()
            && qp.admit(arrival).is_ok()
            && let Some(responder) = &mut self.responder
            && responder.receive_predicted(qp, arrival, payload, common).is_some()
        {
            qp.count_received(payload.len());
            self.handle_pending(common);
        } else {
            self.receive_any(arrival, common);
        }
    }

    #[inline(never)]
    fn receive_any(&mut self, arrival: &Arrival, common: &mut Common) {
        if self.context.attributes.mig_state != MigState::Migrated
            && !self.follow_migration(arrival, common)
        {
            return;
        }
        let qp = &mut self.context;
        let len = memory::total(arrival.payload);
        let operation = &arrival.header.operation;
        let is_response = operation.is_response();
        qp.follow_port();
        if let Err(reason) = qp.admit(arrival) {
            return qp.count(reason);
        }
        if is_response {
            let Some(requester) = &mut self.requester else {
                return qp.count(Counter::DroppedUnknownQp);
            };
            qp.count_received(len);
            requester.receive_response(qp, arrival, len, common);
        } else {
            let Some(responder) = &mut self.responder else {
                return qp.count(Counter::DroppedUnknownQp);
            };
            qp.count_received(len);
            if let Operation::Datagram { deth, immediate } = *operation {
                responder.receive_datagram(qp, arrival, deth, immediate, common);
            } else {
                responder.receive_request(qp, arrival, len, common);
            }
        }
        self.handle_pending(common);
    }

    /// Takes an XRC request, with the SRQ that it names if the QP's domain has that here.
    pub(crate) fn receive_xrc(
        &mut self,
        arrival: &Arrival,
        srq: Option<&XrcSrq>,
        common: &mut Common,
    ) {
        self.follow_domain(common);
        if self.context.attributes.mig_state != MigState::Migrated
            && !self.follow_migration(arrival, common)
        {
            return;
        }
        let qp = &mut self.context;
        qp.follow_port();
        if let Err(reason) = qp.admit(arrival) {
            return qp.count(reason);
        }
        let len = memory::total(arrival.payload);
        qp.count_received(len);
        if let Some(responder) = &mut self.responder {
            responder.receive_xrc_request(qp, arrival, len, srq, common);
        }
        self.handle_pending(common);
    }

    /// Copies the writes that the responder has staged to their regions.
    #[inline(never)]
    pub(crate) fn land_writes(&mut self, common: &mut Common) {
        if let Some(responder) = &mut self.responder {
            responder.land_or_reject(&mut self.context, common);
        }
        self.handle_pending(common);
    }

    /// Takes the ACK in the peer's receipt, if requests are waiting for one.
    pub(crate) fn read_receipt(&mut self, queue: &mut impl Queue, common: &mut Common) {
        if let Some(requester) = &mut self.requester {
            requester.read_receipt(&mut self.context, queue, common);
        }
        self.handle_pending(common);
    }

    /// Acts on a deadline of the requester, which has passed.
    pub(crate) fn expire(
        &mut self,
        timer: Timer,
        now: Duration,
        queue: &mut impl Queue,
        common: &mut Common,
    ) {
        if let Some(requester) = &mut self.requester {
            match timer {
                Timer::Retry => requester.expire(&mut self.context, now, queue, common),
                Timer::Batch => requester.end_batch(&self.context, common),
                Timer::Pacing => requester.stop_pacing_timer(&self.context, common),
            }
        }
        self.handle_pending(common);
    }

    /// Releases the receive completions if their ACK has left. Returns whether they still wait.
    pub(crate) fn release_receives(&mut self, common: &mut Common) -> bool {
        let Some(responder) = &mut self.responder else { return false };
        if responder.has_output() {
            return true;
        }
        responder.release_completions(&mut self.context);
        self.handle_pending(common);
        false
    }

    /// Releases the send completions that waited for the queue's first `completed` bursts. Returns
    /// whether the queue has still to read a burst of this QP.
    pub(crate) fn release_sends(&mut self, completed: u64, common: &mut Common) -> bool {
        let Some(requester) = &mut self.requester else { return false };
        let is_pending = requester.on_tx_completed(&mut self.context, completed);
        if self.context.is_unflushed {
            common.failed.push(self.context.number);
        }
        self.handle_pending(common);
        is_pending
    }

    /// Tells the requester that it is first at a congestion window which has room.
    pub(crate) fn on_window_open(&mut self) {
        if let Some(requester) = &mut self.requester {
            requester.on_window_open();
        }
    }

    /// Whether a turn might send anything.
    #[inline]
    pub(crate) fn wants_turn(&self) -> bool {
        self.responder.as_ref().is_some_and(Responder::has_output)
            || self.requester.as_ref().is_some_and(Requester::has_output)
    }

    /// Sends at most one burst for each half.
    #[inline]
    pub(crate) fn turn(&mut self, queue: &mut impl Queue, common: &mut Common) -> Turn {
        self.context.follow_port();
        let mut turn = Turn::Idle;
        // An ACK that has waited goes behind the answer, where the queue can join the two.
        let ack_is_last = self.responder.as_ref().is_some_and(Responder::has_delayed_ack);
        if !ack_is_last
            && let Some(responder) = &mut self.responder
            && responder.has_output()
        {
            turn = responder.transmit(&mut self.context, queue, common);
        }
        // The requester sends nothing if the responder has just failed.
        if let Some(requester) = &mut self.requester {
            turn = turn.max(requester.transmit(&mut self.context, queue, common));
        }
        if ack_is_last {
            // If the requester has just failed, no response may follow.
            if !self.context.pending.is_empty() {
                self.propagate_failure(common);
            }
            if let Some(responder) = &mut self.responder {
                turn = turn.max(responder.transmit(&mut self.context, queue, common));
            }
        }
        self.handle_pending(common);
        self.context.is_blocked = turn == Turn::Blocked;
        if self.wants_turn() { turn } else { Turn::Idle }
    }
}
