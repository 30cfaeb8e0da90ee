//! Taking, filling and completing receive requests.

use uhca_hal::{Fault, Memory, Pieces, memory};
use uhca_pages::counters::Counter;

use super::{Rejection, Responder};
use crate::keys::{Access, ProtectionDomain};
use crate::qp::{Common, QpContext, State};
use crate::{Completion, CompletionOpcode, Error, RecvRequest, Status};

const UNPROTECTED: Rejection = Rejection::Receive(Status::LocalProtection);

impl Responder {
    #[inline(always)]
    pub fn post_recv(&mut self, qp: &mut QpContext, request: RecvRequest) -> Result<(), Error> {
        Error::check(self.srq.is_none(), "the QP takes its receive requests from an SRQ")?;
        Error::check(qp.attributes.state != State::Reset, "the QP is in the reset state")?;
        self.rq.push(request)?;
        if qp.attributes.state == State::Error && !qp.is_unflushed {
            self.flush_receives(qp);
        }
        Ok(())
    }

    /// Takes a receive WQE for the current message unless it has one, and returns whether it has.
    #[inline(always)]
    pub(super) fn take_recv_wqe(&mut self) -> bool {
        if self.recv_wqe.is_none() {
            self.recv_wqe = match &self.srq {
                Some(srq) => srq.take(),
                None => self.rq.take(),
            };
        }
        self.recv_wqe.is_some()
    }

    /// Copies `payload` into the current receive WQE, from `offset` on.
    #[inline(always)]
    pub(super) fn scatter(
        &self,
        qp: &QpContext,
        offset: usize,
        payload: &[Memory],
        common: &mut Common,
    ) -> Result<(), Rejection> {
        let Some(request) = &self.recv_wqe else { return Ok(()) };
        let len = memory::total(payload);
        if len == 0 {
            return Ok(());
        }
        let pd = self.srq.as_ref().map_or(qp.init.pd, |srq| srq.pd);
        let only = common.checker.only_entry(pd, &request.sges, Access::LOCAL_WRITE);
        let copied = match only.and_then(|only| only.get(offset, len)) {
            Some(target) => memory::copy(&[target], payload),
            None => memory::copy(&room_in(qp, request, pd, offset, len, common)?, payload),
        };
        copied
            .map_err(|fault| if fault == Fault::Withdrawn { Rejection::Lost } else { UNPROTECTED })
    }

    /// Completes the current receive WQE.
    #[inline(always)]
    pub(super) fn complete_receive(
        &mut self,
        qp: &mut QpContext,
        completion: Completion,
        solicited: bool,
    ) {
        let Some(RecvRequest { id, .. }) = self.recv_wqe else { return };
        self.recv_wqe = None;
        match completion.status {
            Status::LocalLength => qp.count(Counter::LocalLengthErrors),
            Status::LocalProtection => qp.count(Counter::LocalProtectionErrors),
            _ => {}
        }
        self.show(qp, Completion { id, qp: qp.number, ..completion }, solicited);
    }

    /// Hands the program a completion, unless that must wait for its ACK.
    #[inline(always)]
    pub(super) fn show(&mut self, qp: &mut QpContext, completion: Completion, solicited: bool) {
        if self.is_withholding {
            self.withheld.push((completion, solicited));
        } else if let Some(cq) = &self.cq {
            qp.push_completion(cq, completion, solicited);
        }
    }

    /// From now on, completions wait until the ACK has left. Otherwise the program could see a
    /// message and end, and its sender would never learn that it has arrived.
    pub(super) fn withhold_completions(&mut self, qp: &QpContext, common: &mut Common) {
        if !std::mem::replace(&mut self.is_withholding, true) {
            common.withholding.push(qp.number);
        }
    }

    pub fn is_withholding(&self) -> bool {
        self.is_withholding
    }

    /// Lets the program see the completions that were withheld.
    pub fn release_completions(&mut self, qp: &mut QpContext) {
        self.is_withholding = false;
        for (cq, completion, solicited) in self.withheld_earlier.drain(..) {
            qp.push_completion(&cq, completion, solicited);
        }
        let Some(cq) = &self.cq else { return };
        for (completion, solicited) in std::mem::take(&mut self.withheld) {
            qp.push_completion(cq, completion, solicited);
        }
    }

    /// Flushes the RQ. Requests in an SRQ stay there for the other queue pairs.
    pub fn flush_receives(&mut self, qp: &mut QpContext) {
        let flushed = Completion {
            status: Status::Flushed,
            opcode: CompletionOpcode::Receive,
            ..Completion::default()
        };
        self.complete_receive(qp, flushed, false);
        while let Some(request) = self.rq.take() {
            self.recv_wqe = Some(request);
            self.complete_receive(qp, flushed, false);
        }
    }
}

fn room_in(
    qp: &QpContext,
    request: &RecvRequest,
    pd: ProtectionDomain,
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
        let qpn = qp.number;
        let id = request.id;
        log::warn!("QP {qpn}, request {id:#x}: the message is longer than its {room} bytes");
        return Err(Rejection::Receive(Status::LocalLength));
    };
    let sges = &request.sges[..=reached];
    let target = common.checker.local((qp.number, request.id), pd, sges, Access::LOCAL_WRITE);
    Ok(memory::window(&target.map_err(|_| UNPROTECTED)?, offset, len))
}
