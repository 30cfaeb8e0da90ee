//! What an RC responder sends: acknowledgements, and the responses to reads and atomics.

use uhca_hal::direct::{Grant, LEAST_LOAN, MAX_LOAN};
use uhca_hal::memory::{MOST_PIECES, OnStack};
use uhca_hal::{Fault, Memory, Queue, TxError};
use uhca_wire::{Aeth, Header, Mtu, Nak, Operation, Position, Psn, QpType, Syndrome};

use super::access::{memory_to_stage, rd_atomic_limit, remote_memory, unmapped};
use super::{Rejection, Reply, Responder};
use crate::keys::{Access, ProtectionDomain};
use crate::qp::outlet::{has_cma, lend, send, send_at_once};
use crate::qp::{Common, QpContext, State, Turn};

#[derive(Debug, Clone, Copy)]
pub(super) struct Response {
    psn: Psn,
    reply: Reply,
    /// The domain of the request's key.
    pd: ProtectionDomain,
    /// This many packets have gone out.
    done: u32,
    /// Whether the response answers a duplicate request.
    pub is_duplicate: bool,
}

impl Response {
    pub fn new(qp: &QpContext, psn: Psn, reply: Reply, is_duplicate: bool) -> Self {
        Self { psn, reply, pd: qp.responder_pd, done: 0, is_duplicate }
    }

    fn end(&self, mtu: Mtu) -> Psn {
        match self.reply {
            Reply::Read(reth) => self.psn + mtu.packets(reth.len as usize),
            Reply::Atomic(_) => self.psn + 1,
        }
    }
}

impl Responder {
    #[inline]
    pub fn has_output(&self) -> bool {
        self.acknowledgement.is_some() || !self.responses.is_empty()
    }

    /// Stops reading memory for the peer. An ACK must not overtake what is dropped, so it goes too.
    pub fn abandon_responses(&mut self) {
        if !self.responses.is_empty() {
            self.responses.clear();
            self.acknowledgement = None;
        }
    }

    /// Answers the expected packet with a NAK.
    pub(super) fn queue_nak(&mut self, syndrome: Syndrome) {
        self.is_nak_sent = true;
        self.acknowledgement = Some((self.expected_psn, syndrome));
    }

    /// Notes that the program has posted a send, which a delayed ACK may travel with.
    #[inline(always)]
    pub fn on_send_posted(&mut self) {
        self.delayed_ack.on_send_posted();
    }

    #[inline(always)]
    pub fn has_delayed_ack(&self) -> bool {
        self.delayed_ack.is_waiting()
    }

    /// Answers a duplicate request. It is not carried out again, except that a read reads again.
    pub(super) fn answer_duplicate(&mut self, qp: &QpContext, header: &Header) {
        let limit = rd_atomic_limit(qp);
        let mtu = qp.route.mtu;
        let reply = match header.operation {
            Operation::ReadRequest(reth) => Reply::Read(reth),
            Operation::AtomicWrite(_) | Operation::Flush(..) => Reply::EMPTY,
            Operation::Atomic { .. } => {
                match self.atomics.iter().rfind(|(psn, _)| *psn == header.psn) {
                    Some(&(_, original)) => Reply::Atomic(original),
                    None => return,
                }
            }
            _ => {
                // The requester has gone back, so the next gap gets a NAK again.
                self.is_nak_sent &= self.acknowledgement.is_some();
                self.acknowledgement.get_or_insert((self.expected_psn.previous(), Syndrome::ACK));
                return;
            }
        };
        let response = Response::new(qp, header.psn, reply, true);
        let end = response.end(mtu);
        if end.since(self.expected_psn) > 0 || end.since(response.psn) <= 0 {
            return;
        }
        // A response still queued for the same request gives way, unless it has further to go.
        if let Some(index) = self.responses.iter().position(|queued| queued.end(mtu) == end) {
            let queued = &mut self.responses[index];
            if (queued.psn + queued.done).since(response.psn) > 0 {
                *queued = response;
            }
        } else if self.responses.len() < 2 * limit {
            let index = self.responses.partition_point(|queued| queued.psn.since(response.psn) < 0);
            self.responses.insert(index, response);
        }
    }

    /// Sends the next burst of responses, or else the acknowledgement.
    #[inline]
    pub fn transmit(
        &mut self,
        qp: &mut QpContext,
        queue: &mut impl Queue,
        common: &mut Common,
    ) -> Turn {
        if let Some(key) = self.to_grant.take() {
            grant(qp, key, queue, common);
        }
        if let Some(&response) = self.responses.front() {
            self.delayed_ack.end();
            if self.responses.len() > 1
                && !qp.is_blocked
                && let Some(turn) = self.send_short_reads(qp, queue, common)
            {
                return turn;
            }
            return match self.send_response(qp, response, queue, common) {
                Ok(turn) => turn,
                Err(rejection) => {
                    self.reject_response(qp, response, rejection);
                    Turn::Again
                }
            };
        }
        let Some((psn, syndrome)) = self.acknowledgement else {
            self.delayed_ack.end();
            return Turn::Idle;
        };
        if common.may_delay
            && self.has_receipt
            && !self.is_withholding
            && syndrome == Syndrome::ACK
            && self.delayed_ack.waits(self.msn, || common.timers.now())
        {
            common.delayed.push(qp.number);
            return Turn::Idle;
        }
        self.delayed_ack.end();
        let operation = Operation::Acknowledge(Aeth { syndrome, msn: self.msn });
        // UC has no ACK opcode, so a credit travels as an RC ACK.
        let qp_type = if qp.init.qp_type == QpType::Uc { QpType::Rc } else { qp.init.qp_type };
        let header = Header { qp_type, ..qp.header(operation, psn) };
        // The long way gets a copy of the header, so that the short way keeps it in registers.
        if !send_at_once(&mut qp.route, queue, &header, Memory::of(&[]))
            && send(&mut qp.route, queue, &{ header }, &[]).is_err()
        {
            if syndrome == Syndrome::ACK && !self.has_receipt {
                self.leave_late_receipt(qp, queue);
            }
            return Turn::Blocked;
        }
        self.acknowledgement = None;
        Turn::Idle
    }

    /// Staged writes land when no burst is being delivered, so nothing has left their receipt.
    #[cold]
    fn leave_late_receipt(&self, qp: &QpContext, queue: &mut impl Queue) {
        let Some(peers) = queue.local_peers().filter(|_| qp.init.qp_type == QpType::Rc) else {
            return;
        };
        peers.with_receipts(&mut qp.route.clone(), qp.attributes.destination, &mut |book| {
            self.leave_receipt(qp, Some(book), None, false);
        });
    }

    /// Answers the reads at the front from one copy, if there are several that can be staged.
    #[inline(never)]
    fn send_short_reads(
        &mut self,
        qp: &mut QpContext,
        queue: &mut impl Queue,
        common: &mut Common,
    ) -> Option<Turn> {
        let burst = queue.route_limits(&mut qp.route).burst;
        let source_of = |response: &Response| match response.reply {
            Reply::Read(reth) if response.done == 0 && reth.len as usize <= burst => {
                memory_to_stage(qp, &reth, Access::REMOTE_READ, common)
            }
            _ => None,
        };
        let sources: OnStack<_> =
            self.responses.iter().take(MOST_PIECES).map_while(source_of).collect();
        if sources.len() < 2 {
            return None;
        }
        let (mut bytes, count) = common.staging.gather(&sources)?;
        let aeth = Aeth { syndrome: Syndrome::ACK, msn: self.msn };
        for source in &sources[..count] {
            let operation = Operation::ReadResponse { position: Position::ONLY, aeth };
            let header = qp.header(operation, self.responses[0].psn);
            let payload = bytes.split_off(..source.len())?;
            if send(&mut qp.route, queue, &header, &[Memory::of(payload)]).is_err() {
                return Some(Turn::Blocked);
            }
            self.responses.pop_front();
        }
        Some(Turn::Again)
    }

    /// Drops the oldest response, whose memory can no longer be read.
    #[cold]
    fn reject_response(&mut self, qp: &mut QpContext, response: Response, rejection: Rejection) {
        self.responses.pop_front();
        if response.is_duplicate {
            // The request may be a stray copy of a read that has long completed, which must not end
            // the connection. A requester that is still waiting gets its error.
            let nak = Syndrome::Nak(Nak::RemoteAccess);
            self.acknowledgement.get_or_insert((response.psn + response.done, nak));
        } else {
            self.responses.clear();
            self.expected_psn = response.psn + response.done;
            self.reject(qp, rejection);
        }
    }

    #[inline(never)]
    fn send_response(
        &mut self,
        qp: &mut QpContext,
        response: Response,
        queue: &mut impl Queue,
        common: &mut Common,
    ) -> Result<Turn, Rejection> {
        let aeth = Aeth { syndrome: Syndrome::ACK, msn: self.msn };
        let mtu = qp.route.mtu;
        qp.responder_pd = response.pd;
        let psn = response.psn + response.done;
        let (sent, packets) = match response.reply {
            Reply::Atomic(original) => {
                let header = qp.header(Operation::AtomicAcknowledge { aeth, original }, psn);
                (send(&mut qp.route, queue, &header, &[]), 1)
            }
            Reply::Read(reth) => {
                let needs = if reth.len == 0 { Access::empty() } else { Access::REMOTE_READ };
                let whole = remote_memory(qp, &reth, needs, common)?;
                let (_, rest) = whole.split(response.done as usize * mtu.bytes());
                // A queue pair that has failed could not take a loan back.
                let lends = rest.len() >= LEAST_LOAN
                    && qp.attributes.state != State::Error
                    && common.checker.region(reth.rkey).is_some()
                    && has_cma(&mut qp.route, queue, qp.attributes.destination)
                    && rest.is_in_place();
                qp.is_exposed |= lends;
                let most = if lends { MAX_LOAN } else { queue.route_limits(&mut qp.route).burst };
                let (part, after) = rest.split(most);
                let position = Position { first: response.done == 0, last: after.is_empty() };
                let header = qp.header(Operation::ReadResponse { position, aeth }, psn);
                let route = &mut qp.route;
                let sent = if lends {
                    lend(route, queue, &header, part, reth.rkey)
                } else {
                    send(route, queue, &header, &[part])
                };
                if sent == Err(TxError::Fault) {
                    return Err(unmapped(qp, &reth, Fault::Unmapped));
                }
                (sent, mtu.packets(part.len()))
            }
        };
        if sent.is_err() {
            return Ok(Turn::Blocked);
        }
        if psn + packets == response.end(mtu) {
            self.responses.pop_front();
        } else {
            self.responses[0].done += packets;
        }
        Ok(Turn::Again)
    }
}

/// Lets the peer do with a region, unasked, all that its requests would be allowed to.
#[inline(never)]
fn grant(qp: &mut QpContext, key: u32, queue: &mut impl Queue, common: &mut Common) {
    let peer = qp.attributes.destination;
    // Another process could not take back the grants of an XRC receive QP.
    let is_live = qp.init.qp_type == QpType::Rc && qp.attributes.state != State::Error;
    let Some(direct) = queue.direct(&mut qp.route, peer) else { return };
    let Some(region) = common.checker.region(key) else { return };
    // A peer that sends no packets could not arm this QP, nor take it along when it migrates.
    if !is_live || qp.alternate.is_some() || region.pd != qp.init.pd {
        return;
    }
    let rights = region.access & qp.attributes.access;
    let answers = rd_atomic_limit(qp) > 0;
    let readable = answers && rights.contains(Access::REMOTE_READ);
    let takes_atomics = answers && rights.contains(Access::REMOTE_ATOMIC);
    let writable = rights.contains(Access::REMOTE_WRITE);
    direct.grant(
        &qp.route,
        peer,
        &Grant {
            key,
            iova: region.iova,
            memory: region.memory.memory(),
            readable,
            writable,
            takes_atomics,
        },
    );
    qp.is_exposed = true;
}
