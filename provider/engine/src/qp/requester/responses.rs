//! What the requester makes of acknowledgements and responses.

use uhca_control::counters::Counter;
use uhca_hal::receipt::Responder;
use uhca_hal::{Arrival, Backend, Fault, Memory, memory};
use uhca_wire::{Nak, Operation, Psn, Service, Syndrome};

use crate::qp::{Common, Qp};
use crate::{Action, Status};

impl Qp {
    #[inline]
    pub(in crate::qp) fn receive_response(
        &mut self,
        arrival: &Arrival,
        len: usize,
        common: &mut Common,
    ) {
        if self.setup.service == Service::Uc {
            return self.receive_credit(arrival.header.psn, common);
        }
        let (acked, mtu) = (self.requester.acked, self.route.mtu);
        let distance = i64::from(arrival.header.psn.since(self.psn(acked)));
        let reach = distance + i64::from(mtu.packets(len));
        // Duplicates, and answers to nothing that was sent, are dropped in silence.
        if reach <= 0 || acked + reach as u64 > self.requester.sent {
            return;
        }
        let (first, end) = (acked + distance.max(0) as u64, acked + reach as u64);
        let operation = arrival.header.operation;
        let syndrome =
            if let Operation::Acknowledge(aeth) = operation { Some(aeth.syndrome) } else { None };
        // Whatever answers a packet acknowledges all before it.
        let accepted = if let Some(Syndrome::Ack { .. }) = syndrome { end } else { first };
        if !self.acknowledge(accepted, common) {
            return self.recover(common);
        }
        let outcome = match syndrome {
            Some(Syndrome::Ack { .. }) => return,
            Some(Syndrome::RnrNak { timer }) => return self.pause(timer, common),
            Some(Syndrome::Nak(Nak::Sequence)) => {
                self.count(Counter::SequenceNaksReceived);
                return self.recover(common);
            }
            Some(Syndrome::Nak(Nak::InvalidRequest)) => Err(Status::RemoteInvalidRequest),
            Some(Syndrome::Nak(Nak::RemoteAccess)) => Err(Status::RemoteAccess),
            Some(Syndrome::Nak(Nak::RemoteOperation)) => Err(Status::RemoteOperation),
            None => {
                let seen = distance.min(0).unsigned_abs() as usize * mtu.bytes();
                self.take_response(
                    &operation,
                    &memory::window(arrival.payload, seen, len),
                    end,
                    common,
                )
            }
        };
        match outcome {
            Ok(true) => self.advance(end, common),
            Ok(false) => self.recover(common),
            Err(status) => self.fail_send(status, common),
        }
    }

    /// The peer has taken the UC packets up to `psn` out of its socket.
    fn receive_credit(&mut self, psn: Psn, common: &mut Common) {
        let count = psn.since(self.psn(self.requester.credited)) + 1;
        let requester = &mut self.requester;
        let Some(share) = &mut requester.share else { return };
        share.window(&mut common.windows).ignores_uc = false;
        let flying = requester.next - requester.credited;
        if let Ok(count @ 1..) = u64::try_from(count)
            && count <= flying
        {
            requester.credited += count;
            share.on_ack(requester.credited, count, flying, &mut common.windows, &common.timers);
            requester.retry.on_progress();
        }
    }

    /// Takes the ACK in the peer's receipt, if requests are waiting for one.
    pub(crate) fn read_receipt(&mut self, backend: &mut impl Backend, common: &mut Common) {
        // A request that has failed is the oldest, and stays so.
        if self.requester.awaits_ack() && self.requester.verdict.is_none() {
            self.inquire(backend, common);
        }
    }

    /// Asks the back end about the peer, and takes the ACK in its receipt.
    pub(super) fn inquire(&mut self, backend: &mut impl Backend, common: &mut Common) -> Responder {
        let inquiry = backend.inquire(&mut self.route, self.attributes.destination);
        let (acked, sent) = (self.requester.acked, self.requester.sent);
        let count = inquiry.acknowledged.map_or(0, |psn| psn.since(self.psn(acked)) + 1);
        if let Ok(count @ 1..) = u64::try_from(count)
            && acked + count <= sent
        {
            self.acknowledge(acked + count, common);
        }
        // While the way out is shut, nothing that was sent since waits for the peer.
        let route = &self.route;
        let is_open = route.port.is_active() && (!route.port.is_infiniband() || route.reaches());
        if is_open { inquiry.responder } else { Responder::Gone }
    }

    /// Takes the packets before `end` as done. False if that stops short: at a request whose
    /// response has been lost, or because the queue pair has failed.
    #[inline]
    fn acknowledge(&mut self, end: u64, common: &mut Common) -> bool {
        let requester = &self.requester;
        let mut reached = end;
        if !requester.fetches.is_empty() {
            let mut before_end =
                requester.queue.iter().take(requester.started).take_while(|wqe| wqe.start < end);
            if let Some(wqe) = before_end.find(|wqe| wqe.request.action.awaits_response()) {
                reached = wqe.start.max(requester.acked);
            }
        }
        if reached > requester.acked {
            self.advance(reached, common);
        }
        reached == end && self.attributes.state != crate::qp::State::Error
    }

    #[inline]
    fn advance(&mut self, acked: u64, common: &mut Common) {
        let requester = &mut self.requester;
        let (count, flying) = (acked - requester.acked, requester.next - requester.acked);
        if let Some(share) = &mut requester.share {
            share.on_ack(acked, count, flying, &mut common.windows, &common.timers);
        }
        requester.retry.on_progress();
        (requester.acked, requester.next) = (acked, requester.next.max(acked));
        while requester.fetches.front().is_some_and(|&end| end <= acked) {
            requester.fetches.pop_front();
        }
        self.retire(common);
    }

    /// Stores the response to the oldest packets, which reaches up to packet `end`. False if its
    /// payload was withdrawn.
    fn take_response(
        &self,
        operation: &Operation,
        payload: &[Memory],
        end: u64,
        common: &mut Common,
    ) -> Result<bool, Status> {
        let wqe =
            self.requester.queue.front().filter(|wqe| end <= wqe.end).ok_or(Status::BadResponse)?;
        let (mtu, len) = (self.route.mtu.bytes(), memory::total(payload));
        let offset = (self.requester.acked - wqe.start) as usize * mtu;
        let due = ((end - wqe.start) as usize * mtu).min(wqe.len as usize) - offset;
        let mut store = |bytes: &[Memory]| {
            let target = memory::window(&self.memory_of(wqe, common)?, offset, due);
            match memory::copy(&target, bytes) {
                Err(Fault::Unmapped) => Err(Status::LocalProtection),
                copied => Ok(copied.is_ok()),
            }
        };
        match (operation, &wqe.request.action) {
            (Operation::ReadResponse { .. }, Action::Read(_)) if len == due => store(payload),
            (Operation::ReadResponse { .. }, Action::AtomicWrite(_)) if len == 0 => Ok(true),
            (Operation::AtomicAcknowledge { original, .. }, Action::Atomic(..)) => {
                store(&[Memory::of(&original.to_ne_bytes())])
            }
            _ => Err(Status::BadResponse),
        }
    }
}
