//! Taking, filling and completing receive requests.

use uhca_control::counters::Counter;
use uhca_hal::{Fault, Memory, Pieces, memory};

use super::Rejection;
use crate::keys::{Access, Domain};
use crate::qp::{Common, Qp, State};
use crate::{Completion, CompletionOpcode, Error, RecvRequest, Status};

const UNPROTECTED: Rejection = Rejection::Receive(Status::LocalProtection);

impl Qp {
    #[inline(always)]
    pub(crate) fn post_recv(&mut self, request: RecvRequest) -> Result<(), Error> {
        Error::check(self.setup.srq.is_none(), "the QP takes its receive requests from an SRQ")?;
        Error::check(self.attributes.state != State::Reset, "the QP is in the reset state")?;
        self.rq.push(request)?;
        if self.attributes.state == State::Error && !self.is_unflushed {
            self.flush_receives();
        }
        Ok(())
    }

    /// Makes sure that a request is held for the current message, if there is one to be had.
    #[inline(always)]
    pub(in crate::qp) fn hold_receive(&mut self) -> bool {
        if self.responder.held.is_none() {
            self.responder.held = match &self.setup.srq {
                Some(srq) => srq.take(),
                None => self.rq.requests.pop_front(),
            };
        }
        self.responder.held.is_some()
    }

    /// Copies `payload` into the held request, from `offset` on.
    #[inline(always)]
    pub(in crate::qp) fn scatter(
        &self,
        offset: usize,
        payload: &[Memory],
        common: &mut Common,
    ) -> Result<(), Rejection> {
        let (Some(request), len @ 1..) = (&self.responder.held, memory::total(payload)) else {
            return Ok(());
        };
        let domain = self.setup.srq.as_ref().map_or(self.setup.domain, |srq| srq.domain);
        let only = common.checker.only_entry(domain, &request.sges, Access::LOCAL_WRITE);
        let copied = match only.and_then(|only| only.get(offset, len)) {
            Some(target) => memory::copy(&[target], payload),
            None => memory::copy(&self.room_in(request, domain, offset, len, common)?, payload),
        };
        copied
            .map_err(|fault| if fault == Fault::Withdrawn { Rejection::Lost } else { UNPROTECTED })
    }

    fn room_in(
        &self,
        request: &RecvRequest,
        domain: Domain,
        offset: usize,
        len: usize,
        common: &mut Common,
    ) -> Result<Pieces<'static>, Rejection> {
        // Like hardware, this looks only at the entries that the message reaches.
        let mut room = 0;
        let reached = request.sges.iter().position(|sge| {
            room += sge.len as usize;
            room >= offset + len
        });
        let Some(reached) = reached else {
            let (qp, id) = (self.number, request.id);
            log::warn!("QP {qp}, request {id:#x}: the message is longer than its {room} bytes");
            return Err(Rejection::Receive(Status::LocalLength));
        };
        let sges = &request.sges[..=reached];
        let target =
            common.checker.local((self.number, request.id), domain, sges, Access::LOCAL_WRITE);
        Ok(memory::window(&target.map_err(|_| UNPROTECTED)?, offset, len))
    }

    /// Completes the held request.
    #[inline(always)]
    pub(in crate::qp) fn complete_receive(&mut self, completion: Completion, solicited: bool) {
        let Some(RecvRequest { id, .. }) = self.responder.held else { return };
        self.responder.held = None;
        match completion.status {
            Status::LocalLength => self.count(Counter::LocalLengthErrors),
            Status::LocalProtection => self.count(Counter::LocalProtectionErrors),
            _ => {}
        }
        let completion = Completion { id, qp: self.number, ..completion };
        if self.responder.is_withholding {
            self.responder.withheld.push((completion, solicited));
        } else {
            self.note_push(self.setup.recv_cq.push(completion, solicited));
        }
    }

    /// From now on, completions wait until the ACK has left. Otherwise the program could see a
    /// message and end, and its sender would never learn that it has arrived.
    pub(super) fn withhold_completions(&mut self, common: &mut Common) {
        if !std::mem::replace(&mut self.responder.is_withholding, true) {
            common.withholding.push(self.number);
        }
    }

    /// Lets the program see the completions that were withheld.
    pub(crate) fn release_completions(&mut self) {
        self.responder.is_withholding = false;
        for (completion, solicited) in std::mem::take(&mut self.responder.withheld) {
            self.note_push(self.setup.recv_cq.push(completion, solicited));
        }
    }

    pub(crate) fn owes_ack(&self) -> bool {
        self.responder.has_output()
    }

    /// Requests in an SRQ stay there for the other queue pairs.
    pub(in crate::qp) fn flush_receives(&mut self) {
        let flushed = Completion {
            status: Status::Flushed,
            opcode: CompletionOpcode::Receive,
            ..Completion::default()
        };
        self.complete_receive(flushed, false);
        while let Some(request) = self.rq.requests.pop_front() {
            self.responder.held = Some(request);
            self.complete_receive(flushed, false);
        }
    }
}
