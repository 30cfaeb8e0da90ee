//! What an RC responder sends: acknowledgements, and the responses to reads and atomics.

use uhca_hal::direct::{Grant, LEAST_LOAN, MAX_LOAN};
use uhca_hal::{Backend, Fault, Refusal};
use uhca_wire::{Aeth, Header, Mtu, Nak, Operation, Position, Psn, Reth, Service, Syndrome};

use super::{Rejection, Responder};
use crate::keys::Access;
use crate::qp::{Common, Qp, State, Turn, lend, send};

#[derive(Debug, Clone, Copy)]
pub(super) enum Reply {
    Read(Reth),
    Atomic(u64),
}

impl Reply {
    /// The answer to an atomic write.
    pub const EMPTY: Self = Self::Read(Reth { address: 0, rkey: 0, len: 0 });
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Response {
    psn: Psn,
    reply: Reply,
    /// The packets that have gone out.
    done: u32,
    /// Whether it answers a duplicate request.
    repeated: bool,
}

impl Response {
    pub fn new(psn: Psn, reply: Reply, repeated: bool) -> Self {
        Self { psn, reply, done: 0, repeated }
    }

    fn end(&self, mtu: Mtu) -> Psn {
        self.psn
            + if let Reply::Read(reth) = self.reply { mtu.packets(reth.len as usize) } else { 1 }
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

    pub(super) fn fresh_responses(&self) -> usize {
        self.responses.iter().filter(|response| !response.repeated).count()
    }

    /// Answers the expected packet with a NAK.
    pub(super) fn refuse(&mut self, syndrome: Syndrome) {
        (self.refused, self.acknowledgement) = (true, Some((self.expected, syndrome)));
    }
}

impl Qp {
    /// A duplicate is not carried out again, except that a read reads again.
    pub(super) fn answer_again(&mut self, header: &Header) {
        let (limit, mtu, responder) = (self.fetch_limit(), self.route.mtu, &mut self.responder);
        let reply = match header.operation {
            Operation::ReadRequest(reth) => Reply::Read(reth),
            Operation::AtomicWrite(_) => Reply::EMPTY,
            Operation::Atomic { .. } => {
                match responder.atomics.iter().rfind(|(psn, _)| *psn == header.psn) {
                    Some(&(_, original)) => Reply::Atomic(original),
                    None => return,
                }
            }
            _ => {
                // The requester has gone back, so a gap that it comes to is news again.
                responder.refused &= responder.acknowledgement.is_some();
                responder
                    .acknowledgement
                    .get_or_insert((responder.expected.previous(), Syndrome::ACK));
                return;
            }
        };
        let response = Response::new(header.psn, reply, true);
        let end = response.end(mtu);
        if end.since(responder.expected) > 0 || end.since(response.psn) <= 0 {
            return;
        }
        // A response still queued for the same request gives way, unless it has further to go.
        if let Some(index) = responder.responses.iter().position(|queued| queued.end(mtu) == end) {
            let queued = &mut responder.responses[index];
            if (queued.psn + queued.done).since(response.psn) > 0 {
                *queued = response;
            }
        } else if responder.responses.len() < 2 * limit {
            let index =
                responder.responses.partition_point(|queued| queued.psn.since(response.psn) < 0);
            responder.responses.insert(index, response);
        }
    }

    /// Sends the next burst of responses, or else the acknowledgement.
    #[inline]
    pub(in crate::qp) fn respond(
        &mut self,
        backend: &mut impl Backend,
        common: &mut Common,
    ) -> Turn {
        if let Some(key) = self.responder.to_grant.take() {
            self.grant(key, backend, common);
        }
        if let Some(&response) = self.responder.responses.front() {
            return self.send_response(response, backend, common).unwrap_or_else(|rejection| {
                self.responder.responses.pop_front();
                if response.repeated {
                    // It may be a stray copy of a read that has long completed, which must not end
                    // the connection. A requester that is still waiting gets its error.
                    let nak = Syndrome::Nak(Nak::RemoteAccess);
                    self.responder
                        .acknowledgement
                        .get_or_insert((response.psn + response.done, nak));
                } else {
                    self.responder.responses.clear();
                    self.responder.expected = response.psn + response.done;
                    self.reject(rejection, common);
                }
                Turn::Again
            });
        }
        let Some((psn, syndrome)) = self.responder.acknowledgement else { return Turn::Idle };
        // An ACK of its own costs a system call or a cache miss, which would hold up the answer.
        if common.may_delay
            && self.responder.has_receipt
            && !self.responder.is_withholding
            && !self.responder.is_delayed
            && syndrome == Syndrome::ACK
            && std::mem::take(&mut self.responder.is_answered)
        {
            self.responder.is_delayed = true;
            common.delayed.push(self.number);
            return Turn::Idle;
        }
        let operation = Operation::Acknowledge(Aeth { syndrome, msn: self.responder.msn });
        // UC has no ACK of its own for a credit.
        let header = Header { service: Service::Rc, ..self.header(operation, psn) };
        if send(&mut self.route, backend, &header, &[]).is_err() {
            return Turn::Blocked;
        }
        self.responder.acknowledgement = None;
        Turn::Idle
    }

    /// Lets the peer do with a region, unasked, all that its requests would be allowed to.
    #[inline(never)]
    fn grant(&mut self, key: u32, backend: &mut impl Backend, common: &mut Common) -> Option<()> {
        let peer = self.attributes.destination;
        let is_live = self.setup.service == Service::Rc && self.attributes.state != State::Error;
        let direct = backend.direct(&mut self.route, peer).filter(|_| is_live)?;
        let region =
            common.checker.region(key).filter(|region| region.domain == self.setup.domain)?;
        let rights = region.access & self.attributes.access;
        let (readable, writable) =
            (rights.contains(Access::REMOTE_READ), rights.contains(Access::REMOTE_WRITE));
        direct.grant(
            &self.route,
            peer,
            &Grant { key, iova: region.iova, memory: region.memory, readable, writable },
        );
        self.is_exposed = true;
        Some(())
    }

    #[inline(never)]
    fn send_response(
        &mut self,
        response: Response,
        backend: &mut impl Backend,
        common: &mut Common,
    ) -> Result<Turn, Rejection> {
        let (aeth, mtu) =
            (Aeth { syndrome: Syndrome::ACK, msn: self.responder.msn }, self.route.mtu);
        let psn = response.psn + response.done;
        let (sent, packets) = match response.reply {
            Reply::Atomic(original) => {
                let header = self.header(Operation::AtomicAcknowledge { aeth, original }, psn);
                (send(&mut self.route, backend, &header, &[]), 1)
            }
            Reply::Read(reth) => {
                let needs = if reth.len == 0 { Access::empty() } else { Access::REMOTE_READ };
                let rest =
                    self.reach(&reth, needs, common)?.split(response.done as usize * mtu.bytes()).1;
                // A queue pair that has failed could not take a loan back.
                let lends = rest.len() >= LEAST_LOAN
                    && self.attributes.state != State::Error
                    && common.checker.region(reth.rkey).is_some()
                    && backend.direct(&mut self.route, self.attributes.destination).is_some()
                    && rest.is_in_place();
                self.is_exposed |= lends;
                let (part, after) = rest.split(if lends {
                    MAX_LOAN
                } else {
                    backend.profile(&mut self.route).burst
                });
                let position = Position { first: response.done == 0, last: after.is_empty() };
                let header = self.header(Operation::ReadResponse { position, aeth }, psn);
                let route = &mut self.route;
                match if lends {
                    lend(route, backend, &header, part, reth.rkey)
                } else {
                    send(route, backend, &header, &[part])
                } {
                    Err(Refusal::Fault) => return Err(self.unmapped(&reth, Fault::Unmapped)),
                    sent => (sent, mtu.packets(part.len())),
                }
            }
        };
        if sent.is_err() {
            return Ok(Turn::Blocked);
        }
        if psn + packets == response.end(mtu) {
            self.responder.responses.pop_front();
        } else {
            self.responder.responses[0].done += packets;
        }
        Ok(Turn::Again)
    }
}
