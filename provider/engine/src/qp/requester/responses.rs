//! What the requester makes of acknowledgements and responses.

use uhca_hal::receipt::Responder as PeerStatus;
use uhca_hal::{Arrival, Fault, Memory, Queue, memory};
use uhca_pages::counters::Counter;
use uhca_wire::{Nak, Operation, Psn, QpType, Syndrome};

use super::Requester;
use super::gather::{memory_of, only_memory_of};
use crate::qp::{Common, QpContext, State};
use crate::{Opcode, Status};

impl Requester {
    #[inline]
    pub fn receive_response(
        &mut self,
        qp: &mut QpContext,
        arrival: &Arrival,
        len: usize,
        common: &mut Common,
    ) {
        if qp.init.qp_type == QpType::Uc {
            return self.receive_credit(qp, arrival.header.psn, common);
        }
        let acked = self.acked;
        let mtu = qp.route.mtu;
        let distance = i64::from(arrival.header.psn.since(qp.send_psn(acked)));
        let reach = distance + i64::from(mtu.packets(len));
        // Duplicates, and answers to nothing that was sent, are dropped in silence.
        if reach <= 0 || acked + reach as u64 > self.sent {
            return;
        }
        let first = acked + distance.max(0) as u64;
        let end = acked + reach as u64;
        let operation = arrival.header.operation;
        let syndrome =
            if let Operation::Acknowledge(aeth) = operation { Some(aeth.syndrome) } else { None };
        // Whatever answers a packet acknowledges all before it.
        let accepted = if let Some(Syndrome::Ack { .. }) = syndrome { end } else { first };
        if !self.acknowledge(qp, accepted, common) {
            return self.recover(qp, common);
        }
        let outcome = match syndrome {
            Some(Syndrome::Ack { .. }) => return,
            Some(Syndrome::RnrNak { timer }) => return self.on_rnr_nak(qp, timer, common),
            Some(Syndrome::Nak(Nak::Sequence)) => {
                qp.count(Counter::SequenceNaksReceived);
                return self.recover(qp, common);
            }
            Some(Syndrome::Nak(Nak::InvalidRequest)) => Err(Status::RemoteInvalidRequest),
            Some(Syndrome::Nak(Nak::RemoteAccess)) => Err(Status::RemoteAccess),
            Some(Syndrome::Nak(Nak::RemoteOperation)) => Err(Status::RemoteOperation),
            None if distance >= 0 => {
                self.take_response(qp, &operation, arrival.payload, end, common)
            }
            None => {
                let seen = distance.unsigned_abs() as usize * mtu.bytes();
                self.take_response(
                    qp,
                    &operation,
                    &memory::window(arrival.payload, seen, len),
                    end,
                    common,
                )
            }
        };
        match outcome {
            Ok(true) => self.advance(qp, end, common),
            Ok(false) => self.recover(qp, common),
            Err(status) => self.fail_send(qp, status, common),
        }
    }

    /// Notes that the peer has taken the UC packets up to `psn` out of its socket.
    fn receive_credit(&mut self, qp: &QpContext, psn: Psn, common: &mut Common) {
        let count = psn.since(qp.send_psn(self.credited)) + 1;
        let Some(share) = &mut self.share else { return };
        share.window(&mut common.windows).ignores_uc = false;
        let in_flight = self.next - self.credited;
        if let Ok(count @ 1..) = u64::try_from(count)
            && count <= in_flight
        {
            self.credited += count;
            share.on_ack(self.credited, count, in_flight, &mut common.windows, &common.timers);
            self.retry.on_progress();
        }
    }

    /// Takes the ACK in the peer's receipt, if requests are waiting for one.
    pub fn read_receipt(
        &mut self,
        qp: &mut QpContext,
        queue: &mut impl Queue,
        common: &mut Common,
    ) {
        // A request that has failed is the oldest, and stays so.
        if self.awaits_ack() && self.first_error.is_none() {
            self.inquire(qp, queue, common);
        }
    }

    /// Asks the queue about the peer, and takes the ACK in its receipt.
    pub(super) fn inquire(
        &mut self,
        qp: &mut QpContext,
        queue: &mut impl Queue,
        common: &mut Common,
    ) -> PeerStatus {
        let inquiry = queue.inquire(&mut qp.route, qp.attributes.destination);
        let acked = self.acked;
        let sent = self.sent;
        let count = inquiry.acknowledged.map_or(0, |psn| psn.since(qp.send_psn(acked)) + 1);
        if let Ok(count @ 1..) = u64::try_from(count)
            && acked + count <= sent
        {
            self.acknowledge(qp, acked + count, common);
        }
        // Packets are dropped while the port is down or the LID unreachable, so the peer has none.
        let route = &qp.route;
        let is_open = route.port.is_active() && (!route.port.is_infiniband() || route.reaches());
        if is_open { inquiry.responder } else { PeerStatus::Gone }
    }

    /// Takes the packets before `end` as acknowledged. Returns false if that stops short: at a
    /// request whose response has been lost, or because the queue pair has failed.
    #[inline]
    fn acknowledge(&mut self, qp: &mut QpContext, end: u64, common: &mut Common) -> bool {
        let mut reached = end;
        if !self.rd_atomic_ends.is_empty() {
            let mut before_end =
                self.sq.iter().take(self.started).take_while(|wqe| wqe.start < end);
            if let Some(wqe) = before_end.find(|wqe| wqe.request.opcode.awaits_response()) {
                reached = wqe.start.max(self.acked);
            }
        }
        if reached > self.acked {
            self.advance(qp, reached, common);
        }
        reached == end && qp.attributes.state != State::Error
    }

    #[inline]
    fn advance(&mut self, qp: &mut QpContext, acked: u64, common: &mut Common) {
        let count = acked - self.acked;
        let in_flight = self.next - self.acked;
        if let Some(share) = &mut self.share {
            share.on_ack(acked, count, in_flight, &mut common.windows, &common.timers);
        }
        self.retry.on_progress();
        self.acked = acked;
        self.next = self.next.max(acked);
        while self.rd_atomic_ends.front().is_some_and(|&end| end <= acked) {
            self.rd_atomic_ends.pop_front();
        }
        self.retire(qp, common);
    }

    /// Stores the response to the oldest packets, which reaches up to packet `end`. Returns false
    /// if its payload was withdrawn.
    fn take_response(
        &self,
        qp: &QpContext,
        operation: &Operation,
        payload: &[Memory],
        end: u64,
        common: &mut Common,
    ) -> Result<bool, Status> {
        let wqe = self.sq.front().filter(|wqe| end <= wqe.end).ok_or(Status::BadResponse)?;
        let mtu = qp.route.mtu.bytes();
        let len = memory::total(payload);
        let offset = (self.acked - wqe.start) as usize * mtu;
        let due = ((end - wqe.start) as usize * mtu).min(wqe.len as usize) - offset;
        let mut store = |bytes: &[Memory]| {
            let only = only_memory_of(qp, &wqe.request, common);
            let copied = match only.and_then(|only| only.get(offset, due)) {
                Some(target) => memory::copy(&[target], bytes),
                None => {
                    memory::copy(&memory::window(&memory_of(qp, wqe, common)?, offset, due), bytes)
                }
            };
            match copied {
                Err(Fault::Unmapped) => Err(Status::LocalProtection),
                copied => Ok(copied.is_ok()),
            }
        };
        match (operation, &wqe.request.opcode) {
            (Operation::ReadResponse { .. }, Opcode::Read(_)) if len == due => store(payload),
            (Operation::ReadResponse { .. }, Opcode::AtomicWrite(_) | Opcode::Flush { .. })
                if len == 0 =>
            {
                Ok(true)
            }
            (Operation::AtomicAcknowledge { original, .. }, Opcode::Atomic(..)) => {
                store(&[Memory::of(&original.to_ne_bytes())])
            }
            _ => Err(Status::BadResponse),
        }
    }
}
