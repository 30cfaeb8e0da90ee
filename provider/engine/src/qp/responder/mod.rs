//! The responder of RC and UC: which requests are next in sequence, and what a refusal leads to.

mod execute;
mod receives;
mod reply;

use std::collections::VecDeque;

use uhca_control::counters::Counter;
use uhca_hal::receipt::{Receipt, ReceiptBook};
use uhca_hal::{Arrival, Memory, memory};
use uhca_wire::{Extra, Header, Nak, Operation, Psn, Reth, Service, Syndrome};

use self::reply::{Reply, Response};
use super::{Common, Qp, State};
use crate::{Completion, CompletionOpcode, Event, RecvRequest, Status};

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
    /// It has ended a message, whose receive request is to complete.
    Received {
        opcode: CompletionOpcode,
        len: u32,
        extra: Extra,
    },
    /// It needs more than an ACK.
    Reply(Reply),
}

/// Why a request in sequence was not carried out.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Rejection {
    /// The payload could not be had after all.
    Lost,
    NotReady,
    Invalid(&'static str),
    Access,
    /// The receive request is to blame, and completes with this.
    Receive(Status),
}

#[derive(Debug, Default)]
pub(super) struct Responder {
    pub expected: Psn,
    msn: u32,
    message: Message,
    /// The receive request that is being filled, or that an abandoned message left over.
    held: Option<RecvRequest>,
    /// A NAK has been given for `expected`; until that comes, later packets get no answer.
    refused: bool,
    established: bool,
    /// Responses to reads and atomics that have yet to be sent, in the order of their PSNs.
    responses: VecDeque<Response>,
    /// Goes out after `responses`. A later one replaces it, which coalesces ACKs.
    acknowledgement: Option<(Psn, Syndrome)>,
    /// What the latest atomics found, for when their requests come again.
    atomics: VecDeque<(Psn, u64)>,
    /// A key that the peer has just used, and is likely to use again.
    to_grant: Option<u32>,
    /// The program has posted a send since an ACK last waited for one.
    pub is_answered: bool,
    pub is_delayed: bool,
    /// The requester can read for itself what `acknowledgement` is going to say.
    has_receipt: bool,
    /// Completions, and whether each is solicited, that wait for the ACK to leave.
    withheld: Vec<(Completion, bool)>,
    pub is_withholding: bool,
}

impl Qp {
    #[inline]
    pub(super) fn receive_request(&mut self, arrival: &Arrival, len: usize, common: &mut Common) {
        let (header, mtu) = (arrival.header, self.route.mtu);
        if self.setup.service == Service::Uc && header.ack_request {
            let last = header.psn + (mtu.packets(len) - 1);
            self.responder.acknowledgement = Some((last, Syndrome::ACK));
        }
        let Some(seen) = self.place_in_sequence(header, len) else {
            // A read that is asked for again is answered again.
            if !self.responder.responses.is_empty() {
                self.leave_receipt(arrival.receipts, None, true);
            }
            return;
        };
        if self.attributes.state == State::Rtr
            && !std::mem::replace(&mut self.responder.established, true)
        {
            self.raise(Event::CommunicationEstablished);
        }
        let last = header.operation.position().last;
        let full = arrival.segment == mtu.bytes() && (last || len.is_multiple_of(mtu.bytes()));
        let outcome = if !(full || last && len == arrival.segment && len < mtu.bytes()) {
            Err(Rejection::Invalid("a packet's length does not fit the path MTU"))
        } else if seen == 0 {
            self.accept(header, arrival.payload, len, arrival.receipts, common)
        } else {
            let skipped = seen as usize * mtu.bytes();
            let rest = memory::window(arrival.payload, skipped, len);
            self.accept(&header.part(seen, true), &rest, len - skipped, arrival.receipts, common)
        };
        if let Err(rejection) = outcome {
            self.leave_receipt(arrival.receipts, None, true);
            self.reject(rejection, common);
        }
    }

    /// Notes how far the responder has come, and returns whether the requester can read that.
    /// `landing` is the last packet of a write whose bytes the program is about to see.
    #[inline(always)]
    fn leave_receipt(
        &self,
        book: Option<&dyn ReceiptBook>,
        landing: Option<Psn>,
        is_answering: bool,
    ) -> bool {
        let (route, done) = (&self.route, self.responder.expected.previous());
        let Some(book) = book.filter(|_| self.setup.service == Service::Rc) else { return false };
        // A receipt must not get through where the ACK would not, nor sooner than a delayed one.
        if route.port.is_infiniband() && !route.reaches() {
            return false;
        }
        if route.port.has_faults() {
            let bequeathed = landing.or(Some(done)).filter(|_| route.port.injected_loss() == 0);
            let receipt = Receipt { bequeathed, ..Receipt::default() };
            book.leave(route, self.attributes.destination, receipt);
            return false;
        }
        let receipt = Receipt { acknowledged: Some(done), bequeathed: landing, is_answering };
        book.leave(route, self.attributes.destination, receipt)
    }

    /// Deals with a burst that is early or old. For one that brings the expected packet, returns
    /// how many packets it has before that.
    #[inline(always)]
    fn place_in_sequence(&mut self, header: &Header, len: usize) -> Option<u32> {
        let distance = header.psn.since(self.responder.expected);
        if self.setup.service == Service::Uc {
            // UC drops the message that a gap falls in, and starts afresh with the next.
            let first = header.operation.position().first;
            if distance != 0 {
                self.count(Counter::OutOfSequence);
            }
            if first || distance != 0 {
                self.responder.message = Message::None;
            }
            if first {
                self.responder.expected = header.psn;
            }
            return (first || self.responder.message != Message::None).then_some(0);
        }
        if distance > 0 {
            self.count(Counter::OutOfSequence);
            if !self.responder.refused {
                self.responder.refuse(Syndrome::Nak(Nak::Sequence));
            }
            return None;
        }
        if distance.unsigned_abs() < self.route.mtu.packets(len) {
            return Some(distance.unsigned_abs());
        }
        self.count(Counter::DuplicateRequests);
        self.answer_again(header);
        None
    }

    /// Carries out the expected request, and moves on to the next.
    #[inline]
    fn accept(
        &mut self,
        header: &Header,
        payload: &[Memory],
        len: usize,
        book: Option<&dyn ReceiptBook>,
        common: &mut Common,
    ) -> Result<(), Rejection> {
        if let Operation::Write { last: true, .. } = header.operation {
            let landing = header.psn + (self.route.mtu.packets(len) - 1);
            self.leave_receipt(book, Some(landing), false);
        }
        let outcome = self.execute(header, payload, len, common)?;
        let responder = &mut self.responder;
        let spanned = if let Operation::ReadRequest(reth) = header.operation {
            reth.len as usize
        } else {
            len
        };
        responder.expected = header.psn + self.route.mtu.packets(spanned);
        responder.msn = responder.msn.wrapping_add(header.operation.position().last.into());
        responder.refused = false;
        if let Outcome::Reply(reply) = outcome {
            responder.responses.push_back(Response::new(header.psn, reply, false));
            responder.acknowledgement = None;
        } else if self.setup.service == Service::Rc
            && (header.ack_request || responder.acknowledgement.is_some())
        {
            responder.acknowledgement = Some((responder.expected.previous(), Syndrome::ACK));
        }
        // No receipt stands for a response.
        let is_answering = !responder.responses.is_empty();
        self.responder.has_receipt = self.leave_receipt(book, None, is_answering) && !is_answering;
        if let Outcome::Received { opcode, len, extra } = outcome {
            if self.setup.service == Service::Rc && !self.responder.has_receipt {
                self.withhold_completions(common);
            }
            let (source, origin) = (self.attributes.destination, self.origin);
            let completion =
                Completion { opcode, len, extra, source, origin, ..Default::default() };
            self.complete_receive(completion, header.solicited);
        }
        Ok(())
    }

    /// The responder's error classes: RC answers with a NAK and, but for RNR, fails; UC drops the
    /// message, and fails only for a bad receive request.
    #[cold]
    fn reject(&mut self, rejection: Rejection, common: &mut Common) {
        let is_reliable = self.setup.service == Service::Rc;
        let (nak, event) = match rejection {
            Rejection::Lost if !is_reliable => return self.responder.message = Message::None,
            Rejection::Lost => return self.responder.refuse(Syndrome::Nak(Nak::Sequence)),
            Rejection::NotReady if is_reliable => {
                self.count(Counter::RnrNaksSent);
                return self
                    .responder
                    .refuse(Syndrome::RnrNak { timer: self.attributes.min_rnr_timer });
            }
            Rejection::NotReady => {
                self.responder.message = Message::None;
                return self.count(Counter::DroppedNoReceive);
            }
            Rejection::Invalid(reason) => {
                log::warn!("QP {}, a request of its peer: {reason}", self.number);
                self.count(Counter::InvalidRequests);
                (Nak::InvalidRequest, Some(Event::QpRequestError))
            }
            Rejection::Access => {
                self.count(Counter::RemoteAccessErrors);
                (Nak::RemoteAccess, Some(Event::QpAccessError))
            }
            Rejection::Receive(status) => {
                let opcode = CompletionOpcode::Receive;
                self.complete_receive(
                    Completion { status, opcode, ..Completion::default() },
                    false,
                );
                (
                    if status == Status::LocalLength {
                        Nak::InvalidRequest
                    } else {
                        Nak::RemoteOperation
                    },
                    None,
                )
            }
        };
        self.responder.message = Message::None;
        if is_reliable {
            self.responder.refuse(Syndrome::Nak(nak));
            event.into_iter().for_each(|event| self.raise(event));
        }
        if is_reliable || nak == Nak::RemoteOperation {
            self.fail(common);
        }
    }
}
