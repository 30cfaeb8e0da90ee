//! The responder, which owns the receive queue. This file decides which RC and UC requests are next
//! in sequence, and what a rejection leads to.

mod access;
mod datagram;
mod delayed_ack;
mod execute;
mod predicted;
mod receives;
mod reply;
mod xrc;

use std::collections::VecDeque;
use std::sync::Arc;

use uhca_hal::receipt::{Receipt, ReceiptBook};
use uhca_hal::{Arrival, Memory, memory};
use uhca_pages::counters::Counter;
use uhca_wire::{Extra, Header, Nak, Operation, Psn, QpType, Reth, Syndrome};

use self::delayed_ack::DelayedAck;
use self::reply::Response;
use super::{Common, QpContext, State};
use crate::rq::RecvQueue;
use crate::{Completion, CompletionOpcode, Cq, Event, LrhSource, RecvRequest, Srq, Status};

/// The message whose first packets have arrived.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
enum Message {
    #[default]
    None,
    Send {
        received: u32,
    },
    Write {
        reth: Reth,
        received: u32,
    },
}

/// What is left to do for a request that has been carried out.
enum Outcome {
    Done,
    /// The request has ended a message, whose receive request is to complete.
    Received {
        opcode: CompletionOpcode,
        len: u32,
        extra: Extra,
    },
    /// The request needs a response, and not just an ACK.
    Reply(Reply),
}

/// Why a request in sequence was not carried out.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Rejection {
    /// The sender has withdrawn a payload that it had lent.
    Lost,
    NotReady,
    Invalid(&'static str),
    Access,
    /// The receive request is to blame, and completes with this.
    Receive(Status),
}

fn require(condition: bool, otherwise: &'static str) -> Result<(), Rejection> {
    if condition { Ok(()) } else { Err(Rejection::Invalid(otherwise)) }
}

/// What answers a read or an atomic.
#[derive(Debug, Clone, Copy)]
enum Reply {
    Read(Reth),
    Atomic(u64),
}

impl Reply {
    /// The answer to an atomic write or a flush.
    const EMPTY: Self = Self::Read(Reth { address: 0, rkey: 0, len: 0 });
}

pub(super) struct Responder {
    /// On XRC this and `srq` are those that the latest request has named.
    cq: Option<Arc<Cq>>,
    /// The RQ stays empty if there is an SRQ.
    rq: RecvQueue,
    srq: Option<Arc<Srq>>,
    /// How the latest burst came through the subnet.
    lrh_source: Option<LrhSource>,
    expected_psn: Psn,
    msn: u32,
    message: Message,
    /// The receive request that is being filled, or that an abandoned message left over.
    recv_wqe: Option<RecvRequest>,
    /// `expected_psn` has had a NAK. Until that packet comes, later ones get no answer.
    is_nak_sent: bool,
    established: bool,
    /// Responses to reads and atomics that have yet to be sent, in the order of their PSNs.
    responses: VecDeque<Response>,
    /// This ACK or NAK goes out after `responses`. A later one replaces it, which coalesces ACKs.
    acknowledgement: Option<(Psn, Syndrome)>,
    /// The values that the latest atomics found, which answer duplicates of their requests.
    atomics: VecDeque<(Psn, u64)>,
    /// The first of the writes that have been accepted, and lie in the engine's staging buffer.
    first_staged: Option<Psn>,
    /// A key that the peer has just used, and is likely to use again.
    to_grant: Option<u32>,
    delayed_ack: DelayedAck,
    /// The requester can read for itself what `acknowledgement` is going to say.
    has_receipt: bool,
    /// Completions, and whether each is solicited, that wait for the ACK to leave.
    withheld: Vec<(Completion, bool)>,
    /// Those of them that came before, for the CQs of other XRC SRQs.
    withheld_earlier: Vec<(Arc<Cq>, Completion, bool)>,
    is_withholding: bool,
}

impl Responder {
    pub fn new(cq: Option<Arc<Cq>>, rq: RecvQueue, srq: Option<Arc<Srq>>) -> Self {
        Self {
            cq,
            rq,
            srq,
            lrh_source: None,
            expected_psn: Psn::default(),
            msn: 0,
            message: Message::None,
            recv_wqe: None,
            is_nak_sent: false,
            established: false,
            responses: VecDeque::new(),
            acknowledgement: None,
            atomics: VecDeque::new(),
            first_staged: None,
            to_grant: None,
            delayed_ack: DelayedAck::default(),
            has_receipt: false,
            withheld: Vec::new(),
            withheld_earlier: Vec::new(),
            is_withholding: false,
        }
    }

    /// Drops all work, and the completions that the program has not polled.
    pub fn reset(&mut self, qp: &mut QpContext) {
        if qp.replica.is_some() {
            // The completions of an XRC SRQ are its owner's, whatever becomes of the QP.
            self.release_completions(qp);
            self.cq = None;
            self.srq = None;
        }
        if let Some(cq) = &self.cq {
            cq.forget(qp.number);
        }
        let mut rq = std::mem::take(&mut self.rq);
        rq.requests.retain(|_| false);
        *self = Self::new(self.cq.take(), rq, self.srq.take());
    }

    pub fn expected_psn(&self) -> Psn {
        self.expected_psn
    }

    pub fn set_expected_psn(&mut self, psn: Psn) {
        self.expected_psn = psn;
    }

    fn fresh_responses(&self) -> usize {
        self.responses.iter().filter(|response| !response.is_duplicate).count()
    }

    #[inline]
    pub fn receive_request(
        &mut self,
        qp: &mut QpContext,
        arrival: &Arrival,
        len: usize,
        common: &mut Common,
    ) {
        self.lrh_source = qp.lrh_source_of(arrival);
        let header = arrival.header;
        let mtu = qp.route.mtu;
        if qp.init.qp_type == QpType::Uc && header.ack_request {
            let last = header.psn + (mtu.packets(len) - 1);
            self.acknowledgement = Some((last, Syndrome::ACK));
        }
        let Some(seen) = self.check_sequence(qp, header, len) else {
            // A read that is asked for again is answered again.
            if !self.responses.is_empty() {
                self.leave_receipt(qp, arrival.receipts, None, true);
            }
            return;
        };
        if qp.attributes.state == State::Rtr && !std::mem::replace(&mut self.established, true) {
            qp.raise(Event::CommunicationEstablished);
        }
        let last = header.operation.position().last;
        let full = arrival.segment == mtu.bytes() && (last || len.is_multiple_of(mtu.bytes()));
        let outcome = if !(full || last && len == arrival.segment && len < mtu.bytes()) {
            Err(Rejection::Invalid("a packet's length does not fit the path MTU"))
        } else if seen == 0 {
            self.accept(qp, header, arrival.payload, len, arrival.receipts, common)
        } else {
            let skipped = seen as usize * mtu.bytes();
            let rest = memory::window(arrival.payload, skipped, len);
            self.accept(
                qp,
                &header.part(seen, true),
                &rest,
                len - skipped,
                arrival.receipts,
                common,
            )
        };
        if let Err(rejection) = outcome {
            let rejection = self.land(qp, common).err().unwrap_or(rejection);
            self.leave_receipt(qp, arrival.receipts, None, true);
            self.reject(qp, rejection);
        }
    }

    /// Notes how far the responder has come, and returns whether the requester can read that.
    /// `landing` is the last packet of a write whose bytes the program is about to see.
    #[inline(always)]
    fn leave_receipt(
        &self,
        qp: &QpContext,
        book: Option<&dyn ReceiptBook>,
        landing: Option<Psn>,
        is_answering: bool,
    ) -> bool {
        let route = &qp.route;
        let done = self.first_staged.unwrap_or(self.expected_psn).previous();
        let Some(book) = book.filter(|_| qp.init.qp_type.is_reliable()) else { return false };
        // A receipt must not get through where the ACK would not, nor sooner than a delayed one.
        if route.port.is_infiniband() && !route.reaches() {
            return false;
        }
        if route.has_faults() && !route.is_only_slowed() {
            let acknowledged_on_exit = landing
                .or(Some(done))
                .filter(|_| route.injected_loss() == 0 && !route.has_lost_gid());
            let receipt = Receipt { acknowledged_on_exit, ..Receipt::default() };
            book.leave(route, qp.attributes.destination, receipt);
            return false;
        }
        let receipt =
            Receipt { acknowledged: Some(done), acknowledged_on_exit: landing, is_answering };
        book.leave(route, qp.attributes.destination, receipt)
    }

    /// Deals with a burst that is early or old. For one that brings the expected packet, returns
    /// how many packets it has before that.
    #[inline(always)]
    fn check_sequence(&mut self, qp: &QpContext, header: &Header, len: usize) -> Option<u32> {
        let distance = header.psn.since(self.expected_psn);
        if qp.init.qp_type == QpType::Uc {
            // UC drops the message that a gap falls in, and starts afresh with the next.
            let first = header.operation.position().first;
            if distance != 0 {
                qp.count(Counter::OutOfSequence);
            }
            if first || distance != 0 {
                self.message = Message::None;
            }
            if first {
                self.expected_psn = header.psn;
            }
            return (first || self.message != Message::None).then_some(0);
        }
        if distance > 0 {
            qp.count(Counter::OutOfSequence);
            if !self.is_nak_sent {
                self.queue_nak(Syndrome::Nak(Nak::Sequence));
            }
            return None;
        }
        if distance.unsigned_abs() < qp.route.mtu.packets(len) {
            return Some(distance.unsigned_abs());
        }
        qp.count(Counter::DuplicateRequests);
        self.answer_duplicate(qp, header);
        None
    }

    /// Carries out the expected request, and moves on to the next.
    #[inline]
    fn accept(
        &mut self,
        qp: &mut QpContext,
        header: &Header,
        payload: &[Memory],
        len: usize,
        book: Option<&dyn ReceiptBook>,
        common: &mut Common,
    ) -> Result<(), Rejection> {
        if qp.replica.is_some() {
            self.check_srq(qp)?;
        }
        if self.first_staged.is_some() {
            self.land(qp, common)?;
        }
        if let Operation::Write { last: true, .. } = header.operation {
            let landing = header.psn + (qp.route.mtu.packets(len) - 1);
            if let Some(replica) = &mut qp.replica {
                replica.begin_landing(header.srqn, landing + 1);
            }
            self.leave_receipt(qp, book, Some(landing), false);
        }
        let outcome = self.execute(qp, header, payload, len, common)?;
        let spanned = if let Operation::ReadRequest(reth) = header.operation {
            reth.len as usize
        } else {
            len
        };
        self.advance(qp, header, spanned);
        if let Outcome::Reply(reply) = outcome {
            self.responses.push_back(Response::new(qp, header.psn, reply, false));
            self.acknowledgement = None;
        } else {
            self.queue_ack(qp, header);
        }
        // A receipt cannot replace a response.
        let is_answering = !self.responses.is_empty();
        self.has_receipt = self.leave_receipt(qp, book, None, is_answering) && !is_answering;
        if let Outcome::Received { opcode, len, extra } = outcome {
            if qp.init.qp_type.is_reliable() && !self.has_receipt {
                self.withhold_completions(qp, common);
            }
            let source = qp.attributes.destination;
            let lrh_source = self.lrh_source;
            let completion =
                Completion { opcode, len, extra, source, lrh_source, ..Completion::default() };
            self.complete_receive(qp, completion, header.solicited);
        }
        Ok(())
    }

    /// Moves on past a request that takes the PSNs of `len` bytes.
    #[inline(always)]
    fn advance(&mut self, qp: &mut QpContext, header: &Header, len: usize) {
        self.expected_psn = header.psn + qp.route.mtu.packets(len);
        self.msn = self.msn.wrapping_add(header.operation.position().last.into());
        self.is_nak_sent = false;
        // The next request may go to another process as soon as the requester learns of this one.
        self.share_progress(qp);
    }

    #[inline(always)]
    fn queue_ack(&mut self, qp: &QpContext, header: &Header) {
        if qp.init.qp_type.is_reliable() && (header.ack_request || self.acknowledgement.is_some()) {
            self.acknowledgement = Some((self.expected_psn.previous(), Syndrome::ACK));
        }
    }

    pub fn land_or_reject(&mut self, qp: &mut QpContext, common: &mut Common) {
        if let Err(rejection) = self.land(qp, common) {
            self.reject(qp, rejection);
        }
    }

    /// Handles a rejected request. RC answers with a NAK and, but for RNR, fails. UC drops the
    /// message, and fails only for a bad receive request.
    #[cold]
    fn reject(&mut self, qp: &mut QpContext, rejection: Rejection) {
        let is_reliable = qp.init.qp_type.is_reliable();
        let (nak, event) = match rejection {
            Rejection::Lost if !is_reliable => {
                self.message = Message::None;
                return;
            }
            Rejection::Lost => return self.queue_nak(Syndrome::Nak(Nak::Sequence)),
            Rejection::NotReady if is_reliable => {
                qp.count(Counter::RnrNaksSent);
                return self.queue_nak(Syndrome::RnrNak { timer: qp.attributes.min_rnr_timer });
            }
            Rejection::NotReady => {
                self.message = Message::None;
                return qp.count(Counter::DroppedNoReceive);
            }
            Rejection::Invalid(reason) => {
                log::warn!("QP {}, a request of its peer: {reason}", qp.number);
                qp.count(Counter::InvalidRequests);
                (Nak::InvalidRequest, Some(Event::QpRequestError))
            }
            Rejection::Access => {
                qp.count(Counter::RemoteAccessErrors);
                (Nak::RemoteAccess, Some(Event::QpAccessError))
            }
            Rejection::Receive(status) => {
                let opcode = CompletionOpcode::Receive;
                self.complete_receive(
                    qp,
                    Completion { status, opcode, ..Completion::default() },
                    false,
                );
                let nak = if status == Status::LocalLength {
                    Nak::InvalidRequest
                } else {
                    Nak::RemoteOperation
                };
                (nak, None)
            }
        };
        self.message = Message::None;
        if is_reliable {
            self.queue_nak(Syndrome::Nak(nak));
            if let Some(event) = event {
                qp.raise(event);
            }
        }
        if is_reliable || nak == Nak::RemoteOperation {
            qp.fail();
        }
    }
}
