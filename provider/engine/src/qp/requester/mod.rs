//! The send queue: posting and completing.
//!
//! Packets are counted in a `u64` from the first PSN on, so only the edge deals with the wrap.

mod direct;
mod responses;
mod retry;
mod share;
mod shedding;
mod transmit;

use std::collections::VecDeque;

use uhca_control::counters::Counter;
use uhca_hal::heap;
use uhca_wire::{AtomicOp, Extra, Psn, Service};

use self::retry::RetryState;
use self::share::Share;
use self::shedding::Shedding;
use super::{Common, Qp, State};
use crate::{
    Action, Completion, CompletionOpcode, Data, Error, Event, SendRequest, Status, limits,
};

#[derive(Debug)]
struct Wqe {
    request: SendRequest,
    len: u32,
    /// Its packets, once it has started.
    start: u64,
    end: u64,
    /// It completes with this once all before it have completed, and nothing after it is sent.
    failure: Option<Status>,
}

#[derive(Debug, Default)]
pub(super) struct Requester {
    queue: VecDeque<Wqe>,
    /// The requests at the front that have been given packet numbers.
    pub started: usize,
    /// The request that packet `next` belongs to.
    cursor: usize,
    /// `acked <= next <= sent <= assigned`: the first packet not acknowledged, the one to send
    /// next, the first never sent, and the first not given to a request.
    acked: u64,
    next: u64,
    sent: u64,
    pub assigned: u64,
    /// Where each unanswered read or atomic request ends. A read that is asked for again keeps its
    /// end, since the responder knows it by that.
    fetches: VecDeque<u64>,
    /// The end of the last read whose response the peer may lend. No later message goes before it
    /// is answered: the peer could see that message and end, and take the response with it.
    borrowed_until: u64,
    /// It has one while the medium loses packets.
    share: Option<Share>,
    /// On UC, the first packet that may still lie in the peer's socket, and whether the last burst
    /// has asked the peer to say when it has taken them.
    credited: u64,
    awaits_credit: bool,
    retry: RetryState,
    shedding: Shedding,
    /// What the oldest request completes with when the queue is flushed.
    verdict: Option<Status>,
}

impl Requester {
    #[inline]
    pub fn has_output(&self) -> bool {
        self.cursor < self.queue.len()
    }

    #[inline]
    pub fn awaits_ack(&self) -> bool {
        self.acked < self.sent
    }

    /// Its turn has come at the congestion window.
    pub fn call(&mut self) {
        if let Some(share) = &mut self.share {
            share.call();
        }
    }
}

fn opcode(action: &Action) -> CompletionOpcode {
    match action {
        Action::Send(_) | Action::Datagram { .. } => CompletionOpcode::Send,
        Action::Write { .. } => CompletionOpcode::Write,
        Action::Read(_) => CompletionOpcode::Read,
        Action::Atomic(_, AtomicOp::CompareSwap { .. }) => CompletionOpcode::CompareSwap,
        Action::Atomic(_, AtomicOp::FetchAdd(_)) => CompletionOpcode::FetchAdd,
        Action::AtomicWrite(_) => CompletionOpcode::AtomicWrite,
        Action::Bind(_) => CompletionOpcode::Bind,
        Action::Invalidate(_) => CompletionOpcode::Invalidate,
    }
}

impl Qp {
    #[inline]
    pub(super) fn psn(&self, packet: u64) -> Psn {
        self.attributes.sq_psn + packet as u32
    }

    /// Whether the send queue takes `request` once `ahead` others have been added to it.
    #[inline(always)]
    pub fn check_send(&self, request: &SendRequest, ahead: usize) -> Result<(), Error> {
        let (action, capacity) = (&request.action, &self.setup.capacity);
        let ready = !matches!(self.attributes.state, State::Reset | State::Init | State::Rtr);
        Error::check(ready, "the QP is not ready to send")?;
        let allowed = match (self.setup.service, action) {
            (service, Action::Datagram { .. }) => service == Service::Ud,
            (Service::Ud, _) | (Service::Uc, Action::Send(Extra::Invalidate(_))) => false,
            (service, _) => service == Service::Rc || !action.awaits_response(),
        };
        Error::check(allowed, "this type of QP does not have that opcode")?;
        match (&request.data, action) {
            (data, Action::AtomicWrite(_)) => {
                Error::check(data.len() == 8, "an atomic write has 8 bytes")?
            }
            (Data::Sges(sges), _) => {
                Error::check(
                    sges.len() <= capacity.send_sge as usize,
                    "more entries than max_send_sge",
                )?;
            }
            (Data::Inline(bytes), _) => {
                Error::check(!action.scatters(), "a read or an atomic cannot be inline")?;
                Error::check(
                    bytes.len() <= capacity.inline as usize,
                    "more data than max_inline_data",
                )?;
            }
        }
        if self.requester.queue.len() + ahead >= capacity.send_wr as usize {
            return Err(Error::Full("the send queue is full"));
        }
        Ok(())
    }

    /// Finds the memory for `count` more requests.
    #[inline(always)]
    pub(crate) fn reserve_sends(&mut self, count: usize) -> Result<(), Error> {
        let queue = &mut self.requester.queue;
        if queue.capacity() - queue.len() < count {
            heap::grow(|| queue.try_reserve(count))?;
        }
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn post_send(&mut self, request: SendRequest) -> Result<(), Error> {
        self.check_send(&request, 0)?;
        self.reserve_sends(1)?;
        let len = request.data.len();
        let (len, fits) = match request.action {
            Action::Atomic(..) => (8, len >= 8),
            Action::Datagram { .. } => (len, len <= self.route.port.active_mtu().bytes() as u64),
            _ => (len, len <= limits::MAX_MESSAGE.into()),
        };
        self.responder.is_answered = true;
        let failure = (!fits).then_some(Status::LocalLength);
        self.requester.queue.push_back(Wqe { request, len: len as u32, start: 0, end: 0, failure });
        if matches!(self.attributes.state, State::Sqe | State::Error) && !self.is_unflushed {
            self.flush_sends();
        }
        Ok(())
    }

    /// Takes the oldest request off the queue, with a completion if one is due.
    #[inline(always)]
    fn complete_send(&mut self, status: Status) {
        let Some(Wqe { request, len, .. }) = self.requester.queue.front() else { return };
        if status != Status::Success || request.signalled || self.setup.signal_all {
            let (opcode, len) = (opcode(&request.action), *len);
            let completion = Completion { status, opcode, len, ..self.completion(request.id) };
            self.note_push(self.setup.send_cq.push(completion, false));
        }
        let requester = &mut self.requester;
        requester.queue.pop_front();
        requester.started = requester.started.saturating_sub(1);
        requester.cursor = requester.cursor.saturating_sub(1);
    }

    /// Completes the requests at the front that are finished, or the one that has failed.
    #[inline]
    fn retire(&mut self, common: &mut Common) {
        while let Some(wqe) = self.requester.queue.front() {
            if self.requester.started > 0 && wqe.end <= self.requester.acked {
                self.complete_send(Status::Success);
            } else if let Some(status) = wqe.failure.filter(|_| self.requester.started > 0) {
                return self.fail_send(status, common);
            } else {
                break;
            }
        }
        self.report_drained();
    }

    #[inline]
    pub(super) fn report_drained(&mut self) {
        if self.attributes.state == State::Sqd
            && self.requester.started == 0
            && std::mem::take(&mut self.attributes.notify_drained)
        {
            self.raise(Event::SendQueueDrained);
        }
    }

    /// Ends the oldest request with an error. RC fails as a whole; UC and UD go on receiving.
    #[cold]
    fn fail_send(&mut self, status: Status, common: &mut Common) {
        self.count(match status {
            Status::LocalLength => Counter::LocalLengthErrors,
            Status::RetryExceeded => Counter::RetryExceeded,
            Status::RnrRetryExceeded => Counter::RnrRetryExceeded,
            Status::LocalProtection | Status::WindowBind | Status::LocalQpOperation => {
                Counter::LocalProtectionErrors
            }
            _ => Counter::RequestsRefused,
        });
        if let Some(wqe) = self.requester.queue.front() {
            log::warn!("QP {}, request {:#x}: failed with {status:?}", self.number, wqe.request.id);
        }
        self.requester.verdict = Some(status);
        if self.setup.service == Service::Rc {
            self.responder.abandon_responses();
            self.fail(common);
        } else {
            self.attributes.state = State::Sqe;
            self.leave_window(common);
            self.flush_sends();
        }
    }

    pub(super) fn flush_sends(&mut self) {
        while !self.requester.queue.is_empty() {
            let status = self.requester.verdict.take().unwrap_or(Status::Flushed);
            self.complete_send(status);
        }
        let requester = &mut self.requester;
        (requester.acked, requester.next, requester.assigned) =
            (requester.sent, requester.sent, requester.sent);
        requester.fetches.clear();
    }
}
