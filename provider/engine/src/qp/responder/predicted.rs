//! Header prediction, as in TCP: the short way for an RC message that comes whole and in sequence.
//! That is a send which fits its receive request, or a write which can be staged. Whatever is unusual
//! about a burst leaves it to the long way.

use uhca_hal::{Arrival, Memory, memory};
use uhca_wire::{Extra, Operation, Position, Reth};

use super::access::memory_to_stage;
use super::{Message, Responder};
use crate::keys::Access;
use crate::qp::{Common, QpContext, State};
use crate::staging::StagedWrite;
use crate::{Completion, CompletionOpcode};

impl Responder {
    /// The QP has admitted the burst. With `None`, nothing has happened that counts.
    #[inline(always)]
    pub fn receive_predicted(
        &mut self,
        qp: &mut QpContext,
        arrival: &Arrival,
        payload: Memory,
        common: &mut Common,
    ) -> Option<()> {
        if arrival.header.psn != self.expected_psn
            || arrival.segment != payload.len().min(qp.route.mtu.bytes())
            || !matches!(self.message, Message::None)
            || qp.attributes.state == State::Rtr && !self.established
        {
            return None;
        }
        match arrival.header.operation {
            Operation::Send { position: Position::ONLY, extra } => {
                self.receive_send(qp, arrival, payload, extra, common)
            }
            Operation::Write { reth: Some(reth), last: true, immediate: None } => {
                self.stage_write(qp, arrival, payload, reth, common)
            }
            _ => None,
        }
    }

    /// Accepts a write that is to land together with the next ones.
    #[inline(always)]
    fn stage_write(
        &mut self,
        qp: &mut QpContext,
        &Arrival { header, receipts, .. }: &Arrival,
        payload: Memory,
        reth: Reth,
        common: &mut Common,
    ) -> Option<()> {
        if payload.is_guarded() || payload.len() != reth.len as usize {
            return None;
        }
        let target = memory_to_stage(qp, &reth, Access::REMOTE_WRITE, common)?.as_registered()?;
        let landing = header.psn + (qp.route.mtu.packets(payload.len()) - 1);
        // A requester that finds its ACK promised waits for a responder that is stopped meanwhile.
        if !self.leave_receipt(qp, receipts, Some(landing), true) {
            return None;
        }
        common.staging.stage(qp.number, StagedWrite { psn: header.psn, reth, target }, payload)?;
        self.first_staged.get_or_insert(header.psn);
        self.to_grant = Some(reth.rkey);
        self.has_receipt = false;
        self.advance(qp, header, payload.len());
        self.queue_ack(qp, header);
        Some(())
    }

    #[inline(always)]
    fn receive_send(
        &mut self,
        qp: &mut QpContext,
        arrival: &Arrival,
        payload: Memory,
        extra: Extra,
        common: &mut Common,
    ) -> Option<()> {
        let header = arrival.header;
        if matches!(extra, Extra::Invalidate(_))
            || self.recv_wqe.is_some()
            || self.is_withholding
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
        if self.rq.requests.pop_front().is_none() {
            self.recv_wqe = None;
        }

        self.advance(qp, header, payload.len());
        self.queue_ack(qp, header);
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
