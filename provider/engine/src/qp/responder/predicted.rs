//! Header prediction, as in TCP: the short way for an RC send of one packet that comes in sequence
//! and fits its receive request. Whatever is unusual about a packet leaves it to the long way.

use uhca_hal::{Arrival, Memory, memory};
use uhca_wire::{Extra, Syndrome};

use super::{Message, Responder};
use crate::keys::Access;
use crate::qp::{Common, QpContext, State};
use crate::{Completion, CompletionOpcode};

impl Responder {
    /// The QP has admitted the packet. With `None`, nothing has happened that counts.
    #[inline(always)]
    pub fn receive_predicted(
        &mut self,
        qp: &mut QpContext,
        arrival: &Arrival,
        payload: Memory,
        extra: Extra,
        common: &mut Common,
    ) -> Option<()> {
        let header = arrival.header;
        if header.psn != self.expected_psn
            || !header.ack_request
            || payload.len() != arrival.segment
            || payload.len() > qp.route.mtu.bytes()
            || matches!(extra, Extra::Invalidate(_))
            || !matches!(self.message, Message::None)
            || self.recv_wqe.is_some()
            || self.is_withholding
            || qp.attributes.state == State::Rtr && !self.established
            || !self.responses.is_empty()
        {
            return None;
        }
        // The long way goes on with a request that has been taken.
        let (request, pd) = match &self.srq {
            Some(srq) => (&*self.recv_wqe.insert(srq.take()?), srq.pd),
            None => (self.rq.requests.front()?, qp.init.pd),
        };
        let id = request.id;
        let room = common.checker.only_entry(pd, &request.sges, Access::LOCAL_WRITE)?;
        memory::copy(&[room.get(0, payload.len())?], &[payload]).ok()?;
        self.recv_wqe = None;
        self.rq.requests.pop_front();

        self.expected_psn = header.psn + 1;
        self.msn = self.msn.wrapping_add(1);
        self.is_nak_sent = false;
        self.acknowledgement = Some((header.psn, Syndrome::ACK));
        self.has_receipt = self.leave_receipt(qp, arrival.receipts, None, false);
        if !self.has_receipt {
            self.withhold_completions(qp, common);
        }
        let completion = Completion {
            id,
            qp: qp.number,
            opcode: CompletionOpcode::Receive,
            len: payload.len() as u32,
            extra,
            source: qp.attributes.destination,
            lrh_source: qp.lrh_source_of(arrival),
            ..Completion::default()
        };
        self.show(qp, completion, header.solicited);
        Some(())
    }
}
