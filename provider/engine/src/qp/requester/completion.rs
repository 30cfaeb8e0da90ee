//! Completing send WQEs.
//!
//! A completion hands the WQE's memory back to the program. So it is withheld while a queue that
//! sends by DMA has yet to read a burst of this requester.

use uhca_pages::counters::Counter;
use uhca_wire::AtomicOp;

use super::{Requester, Wqe};
use crate::qp::{Common, QpContext, State};
use crate::{Completion, CompletionOpcode, Opcode, SendRequest, Status};

fn completion_opcode(opcode: &Opcode) -> CompletionOpcode {
    match opcode {
        Opcode::Send(_) | Opcode::Datagram { .. } => CompletionOpcode::Send,
        Opcode::Write { .. } => CompletionOpcode::Write,
        Opcode::Read(_) => CompletionOpcode::Read,
        Opcode::Atomic(_, AtomicOp::CompareSwap { .. }) => CompletionOpcode::CompareSwap,
        Opcode::Atomic(_, AtomicOp::FetchAdd(_)) => CompletionOpcode::FetchAdd,
        Opcode::AtomicWrite(_) => CompletionOpcode::AtomicWrite,
        Opcode::Flush { .. } => CompletionOpcode::Flush,
        Opcode::Bind(_) => CompletionOpcode::Bind,
        Opcode::Invalidate(_) => CompletionOpcode::Invalidate,
    }
}

impl Requester {
    /// The completion of a request, if one is due.
    #[inline(always)]
    pub(super) fn completion_of(
        qp: &QpContext,
        request: &SendRequest,
        len: u32,
        status: Status,
    ) -> Option<Completion> {
        (status != Status::Success || request.signalled || qp.init.signal_all).then(|| Completion {
            id: request.id,
            qp: qp.number,
            status,
            opcode: completion_opcode(&request.opcode),
            len,
            ..Completion::default()
        })
    }

    /// Takes the oldest request off the send queue, with a completion if one is due.
    #[inline(always)]
    pub(super) fn complete_send(&mut self, qp: &mut QpContext, status: Status) {
        let Some(Wqe { request, len, .. }) = self.sq.front() else { return };
        if let Some(completion) = Self::completion_of(qp, request, *len, status) {
            match self.pending_tx {
                None => qp.push_completion(&self.cq, completion, false),
                Some(burst) => self.withhold(burst, completion),
            }
        }
        self.sq.pop_front();
        self.started = self.started.saturating_sub(1);
        self.cursor = self.cursor.saturating_sub(1);
    }

    #[cold]
    fn withhold(&mut self, burst: u64, completion: Completion) {
        self.withheld.push_back((burst, completion));
    }

    /// Withholds further completions until the queue has completed `burst`.
    pub(super) fn await_tx(&mut self, qp: &QpContext, burst: u64, common: &mut Common) {
        if self.pending_tx.replace(burst).is_none() {
            common.pending_tx.push(qp.number);
        }
    }

    pub fn awaits_tx(&self) -> bool {
        self.pending_tx.is_some()
    }

    /// Releases the completions that waited for the first `completed` bursts of the queue. Returns
    /// whether the queue has still to read a burst of this requester.
    pub fn on_tx_completed(&mut self, qp: &mut QpContext, completed: u64) -> bool {
        while let Some(&(burst, completion)) = self.withheld.front()
            && burst <= completed
        {
            self.withheld.pop_front();
            qp.push_completion(&self.cq, completion, false);
        }
        self.pending_tx.take_if(|burst| *burst <= completed);
        self.report_drained(qp);
        self.pending_tx.is_some()
    }

    /// Completes the requests at the front that are finished, or the one that has failed.
    #[inline]
    pub(super) fn retire(&mut self, qp: &mut QpContext, common: &mut Common) {
        while let Some(wqe) = self.sq.front() {
            if self.started > 0 && wqe.end <= self.acked {
                self.complete_send(qp, Status::Success);
            } else if let Some(status) = wqe.failure.filter(|_| self.started > 0) {
                return self.fail_send(qp, status, common);
            } else {
                break;
            }
        }
        self.report_drained(qp);
    }

    #[inline]
    pub fn report_drained(&self, qp: &mut QpContext) {
        if qp.attributes.state == State::Sqd && !self.has_started_work() {
            qp.report_drained();
        }
    }

    /// Ends the oldest request with an error. RC fails as a whole; UC and UD go on receiving.
    #[cold]
    pub(super) fn fail_send(&mut self, qp: &mut QpContext, status: Status, common: &mut Common) {
        let status = self.reported_status(status);
        qp.count(match status {
            Status::LocalLength => Counter::LocalLengthErrors,
            Status::RetryExceeded => Counter::RetryExceeded,
            Status::RnrRetryExceeded => Counter::RnrRetryExceeded,
            Status::LocalProtection | Status::WindowBind | Status::LocalQpOperation => {
                Counter::LocalProtectionErrors
            }
            _ => Counter::RequestsRefused,
        });
        if let Some(wqe) = self.sq.front() {
            log::warn!("QP {}, request {:#x}: failed with {status:?}", qp.number, wqe.request.id);
        }
        self.first_error = Some(status);
        if qp.init.qp_type.is_reliable() {
            self.stop(qp, common);
            qp.abort();
        } else {
            qp.attributes.state = State::Sqe;
            self.leave_window(common);
            self.flush_sends(qp);
        }
    }

    pub fn flush_sends(&mut self, qp: &mut QpContext) {
        while !self.sq.is_empty() {
            let status = self.first_error.take().unwrap_or(Status::Flushed);
            self.complete_send(qp, status);
        }
        self.acked = self.sent;
        self.next = self.sent;
        self.assigned = self.sent;
        self.rd_atomic_ends.clear();
    }
}
