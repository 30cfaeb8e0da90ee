//! The short way for the commonest requests: one that RC can send in a packet, or do by itself,
//! the moment that it is posted. Whatever is unusual about a request leaves it to the long way.

use uhca_hal::{Memory, Queue};
use uhca_wire::{Header, Mtu, Operation, Position, QpType, Reth};

use super::gather::only_memory_of;
use super::transmit::MOST_IN_FLIGHT;
use super::{Requester, Wqe};
use crate::qp::outlet::{has_cma, send_at_once};
use crate::qp::{Common, QpContext, State};
use crate::{Opcode, Remote, SendRequest, Status};

/// How a request has been dealt with.
pub enum AtOnce {
    /// It is complete, or as good as that.
    Done,
    /// Its packet has left, and [`Requester::note_sent`] is due.
    Sent(u32),
}

impl Requester {
    /// `request` has passed [`Self::check_send`]. With `None`, nothing has happened.
    #[inline(always)]
    pub fn try_at_once(
        &mut self,
        qp: &mut QpContext,
        request: &SendRequest,
        queue: &mut impl Queue,
        common: &mut Common,
    ) -> Option<AtOnce> {
        if qp.init.qp_type != QpType::Rc
            || qp.attributes.state != State::Rts
            || self.has_output()
            || request.injected.is_some()
            || self.pacer.is_some()
            || self.pending_tx.is_some()
        {
            return None;
        }
        let mut payload = only_memory_of(qp, request, common)?;
        let len = payload.len() as u32;
        let is_send = matches!(request.opcode, Opcode::Send(_));
        if !is_send
            && self.sq.is_empty()
            && (self.access_mapped(qp, request, payload, queue)
                || self.access_alone(qp, &request.opcode, payload, queue))
        {
            if let Some(completion) = Self::completion_of(qp, request, len, Status::Success) {
                qp.push_completion(&self.cq, completion, false);
            }
            return Some(AtOnce::Done);
        }
        let is_held_up = request.fence
            || self.retry.is_rnr_waiting
            || self.retry.is_probing
            || self.acked < self.lent_read_end
            || self.next - self.acked >= (MOST_IN_FLIGHT / Mtu::MAX.bytes()) as u64;
        if is_held_up || payload.len() > qp.route.mtu.bytes() || self.share.is_some() {
            return None;
        }
        let destination = qp.attributes.destination;
        let (operation, wakes_peer) = match request.opcode {
            Opcode::Send(extra) => (Operation::Send { position: Position::ONLY, extra }, true),
            Opcode::Write { to: Remote { address, rkey }, immediate }
                if immediate.is_some()
                    || !self.sq.is_empty()
                    || !has_cma(&mut qp.route, queue, destination) =>
            {
                let reth = Some(Reth { address, rkey, len });
                (Operation::Write { reth, last: true, immediate }, immediate.is_some())
            }
            Opcode::Read(Remote { address, rkey })
                if self.rd_atomic_ends.len() < qp.attributes.max_rd_atomic.into()
                    && !has_cma(&mut qp.route, queue, destination) =>
            {
                payload = Memory::of(&[]);
                (Operation::ReadRequest(Reth { address, rkey, len }), false)
            }
            _ => return None,
        };
        let header = Header {
            solicited: request.solicited && wakes_peer,
            ack_request: true,
            ..qp.header(operation, qp.send_psn(self.next))
        };
        if !send_at_once(&mut qp.route, queue, &header, payload) {
            return None;
        }
        self.on_accepted(qp, queue, common);
        Some(AtOnce::Sent(len))
    }

    /// Queues a request whose only packet has left. There is room for it.
    #[inline(always)]
    pub fn note_sent(
        &mut self,
        qp: &QpContext,
        request: &mut SendRequest,
        len: u32,
        common: &mut Common,
    ) {
        let (start, end) = (self.next, self.next + 1);
        self.sq.push_back(
            #[inline(always)]
            || Wqe { request: request.take(), len, start, end, failure: None },
        );
        if request.opcode.awaits_response() {
            self.rd_atomic_ends.push_back(end);
        }
        self.started += 1;
        self.cursor += 1;
        self.next = end;
        self.sent = end;
        self.assigned = end;
        self.arm_timer_for_burst(qp, common);
    }
}
