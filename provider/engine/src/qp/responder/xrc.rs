//! The responder of an XRC receive QP, which takes its SRQ from each request, and its place in the
//! sequence from the domain's page.

use std::sync::Arc;

use uhca_hal::Arrival;
use uhca_pages::xrc::Progress;
use uhca_wire::Psn;

use super::{Message, Rejection, Responder, require};
use crate::qp::xrc::XrcSrq;
use crate::qp::{Common, QpContext};

impl Responder {
    /// `srq` is the one that the request names, if the QP's domain has that.
    pub fn receive_xrc_request(
        &mut self,
        qp: &mut QpContext,
        arrival: &Arrival,
        len: usize,
        srq: Option<&XrcSrq>,
        common: &mut Common,
    ) {
        let Some(replica) = &mut qp.replica else { return };
        let progress = replica.load_progress(arrival.header.psn);
        if progress.expected_psn != self.expected_psn.get() {
            self.message = Message::None;
        }
        self.expected_psn = Psn::new(progress.expected_psn);
        self.msn = progress.msn;
        self.is_nak_sent = progress.is_nak_sent;

        // A duplicate may name another SRQ in the middle of a message, and must leave that alone.
        if let Some(srq) = srq.filter(|srq| self.recv_wqe.is_none() && !self.uses(srq)) {
            self.leave_srq();
            self.srq = Some(srq.queue.clone());
            self.cq = Some(srq.cq.clone());
        }
        replica.has_srq = srq.is_some_and(|srq| self.uses(srq));
        // The QP's own domain has no key.
        qp.responder_pd = srq.map_or(qp.init.pd, |srq| srq.queue.pd);
        self.receive_request(qp, arrival, len, common);
        self.share_progress(qp);
    }

    fn uses(&self, srq: &XrcSrq) -> bool {
        self.srq.as_ref().is_some_and(|current| Arc::ptr_eq(current, &srq.queue))
    }

    fn leave_srq(&mut self) {
        self.srq = None;
        if let Some(cq) = self.cq.take() {
            let withheld = self.withheld.drain(..);
            self.withheld_earlier
                .extend(withheld.map(|(done, solicited)| (cq.clone(), done, solicited)));
        }
    }

    /// Lets go of an SRQ that is being destroyed, and of its CQ, which may follow.
    pub fn forget_srq(&mut self, qp: &mut QpContext, srq: &XrcSrq) {
        let is_cq = |cq: &Arc<_>| Arc::ptr_eq(cq, &srq.cq);
        if self.uses(srq) || self.withheld_earlier.iter().any(|(cq, ..)| is_cq(cq)) {
            self.release_completions(qp);
        }
        if self.uses(srq) {
            self.recv_wqe = None;
            self.leave_srq();
        }
    }

    pub(super) fn check_srq(&self, qp: &QpContext) -> Result<(), Rejection> {
        require(
            qp.replica.as_ref().is_some_and(|replica| replica.has_srq),
            "the XRCETH names no SRQ of the QP's domain, or another than its message began with",
        )
    }

    #[inline(always)]
    pub(super) fn share_progress(&self, qp: &mut QpContext) {
        if let Some(replica) = &mut qp.replica {
            let expected_psn = self.expected_psn.get();
            replica.store_progress(Progress {
                expected_psn,
                msn: self.msn,
                is_nak_sent: self.is_nak_sent,
            });
        }
    }
}
