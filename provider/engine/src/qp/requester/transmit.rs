//! Turning requests into packets.

use uhca_hal::direct::{LEAST_LOAN, MAX_LOAN};
use uhca_hal::{Backend, Memory, Pieces, Profile, Refusal, memory};
use uhca_wire::{Deth, Header, Operation, Position, Reth, Service};

use super::Wqe;
use crate::keys::Access;
use crate::qp::{Common, Qp, State, Turn};
use crate::{Action, Data, Remote, Status};

/// A Q_Key with this bit stands for the sending queue pair's own.
const OWN_QKEY: u32 = 1 << 31;

#[inline]
fn needs(action: &Action) -> Access {
    if action.scatters() { Access::LOCAL_WRITE } else { Access::empty() }
}

impl Qp {
    /// Sends the next burst of the send queue, if one may go.
    #[inline]
    pub(in crate::qp) fn request(
        &mut self,
        backend: &mut impl Backend,
        common: &mut Common,
    ) -> Turn {
        let requester = &self.requester;
        if !requester.has_output() || requester.patience.is_paused() || self.is_unflushed {
            return Turn::Idle;
        }
        if requester.started == 0
            && self.attributes.state == State::Rts
            && !matches!(requester.queue[0].request.action, Action::Send(_))
            && self.try_directly(backend, common).is_some()
        {
            return Turn::Again;
        }
        if self.requester.cursor == self.requester.started
            && let Some(turn) = self.start(common)
        {
            return turn;
        }
        let outcome = match self.requester.queue[self.requester.cursor].failure {
            None => self.send_burst(backend, common),
            Some(status) => Err(status),
        };
        outcome.unwrap_or_else(|status| {
            self.requester.queue[self.requester.cursor].failure = Some(status);
            self.retire(common);
            Turn::Idle
        })
    }

    /// Gives the next request its packet numbers, or says why it sends nothing now.
    #[inline]
    fn start(&mut self, common: &mut Common) -> Option<Turn> {
        let requester = &mut self.requester;
        let wqe = &mut requester.queue[requester.cursor];
        if self.attributes.state != State::Rts || wqe.request.fence && !requester.fetches.is_empty()
        {
            return Some(Turn::Idle);
        }
        match wqe.request.action {
            // Earlier requests may yet be sent again, and must find the keys as they were.
            Action::Bind(_) | Action::Invalidate(_) if requester.started > 0 => {
                return Some(Turn::Idle);
            }
            action @ (Action::Bind(_) | Action::Invalidate(_)) => {
                self.change_keys(&action, common);
                return Some(Turn::Again);
            }
            Action::Datagram { to, .. } if to.path != self.attributes.path => {
                if to.path.lrh.is_some() == self.route.port.is_infiniband() {
                    (self.attributes.path, self.route.memo) = (to.path, [0; 2]);
                    self.route.follow(to.path);
                } else {
                    log::warn!("QP {}: the address handle is for another link layer", self.number);
                    wqe.failure = Some(Status::LocalQpOperation);
                }
            }
            _ => {}
        }
        wqe.start = requester.assigned;
        wqe.end = wqe.start + u64::from(self.route.mtu.packets(wqe.len as usize));
        requester.assigned = wqe.end;
        requester.started += 1;
        None
    }

    #[cold]
    fn change_keys(&mut self, action: &Action, common: &mut Common) {
        let (keys, domain) = (&common.checker.keys, self.setup.domain);
        let (result, failure) = match action {
            Action::Bind(bind) => (keys.bind(bind, domain, self.number), Status::WindowBind),
            Action::Invalidate(key) => {
                (keys.invalidate(*key, domain, None), Status::LocalQpOperation)
            }
            _ => return,
        };
        match result {
            Ok(()) => self.complete_send(Status::Success),
            Err(error) => {
                log::warn!("QP {}: {error}", self.number);
                self.fail_send(failure, common);
            }
        }
    }

    /// How many packet numbers the next burst of `wqe` takes, if it may go now.
    #[inline]
    fn burst_len(&self, wqe: &Wqe, profile: Profile) -> Option<u64> {
        let requester = &self.requester;
        let (left, mtu) = (wqe.end - requester.next, self.route.mtu);
        let burst = u64::from(mtu.packets(profile.burst));
        if self.setup.service != Service::Rc {
            return Some(left.min(burst));
        }
        let window = requester.pace.window(profile, mtu);
        let wanted = if !wqe.request.action.awaits_response() {
            left.min(burst).min(window.div_ceil(2))
        } else if requester.next < requester.sent {
            requester.fetches.iter().find(|&&end| end > requester.next)? - requester.next
        } else if requester.fetches.len() < usize::from(self.attributes.max_rd_atomic.max(1)) {
            // A long read is asked for in parts, or its response would flood this side.
            left.min(window.div_ceil(2))
        } else {
            return None;
        };
        let flying = requester.next - requester.acked;
        (flying == 0 || flying + wanted <= window).then_some(wanted)
    }

    /// The header of the burst of `wqe` that takes `packets` numbers and `len` bytes from `offset`.
    #[inline(always)]
    fn burst_header(&self, wqe: &Wqe, packets: u64, offset: usize, len: usize) -> Header {
        let next = self.requester.next;
        let position = Position { first: next == wqe.start, last: next + packets == wqe.end };
        let reth = |Remote { address, rkey }, len| Reth {
            address: address.wrapping_add(offset as u64),
            rkey,
            len,
        };
        let mut destination = self.attributes.destination;
        let (operation, wakes_peer) = match wqe.request.action {
            Action::Send(extra) => (Operation::Send { position, extra }, true),
            Action::Write { to, immediate } => {
                let reth = position.first.then(|| reth(to, wqe.len));
                (Operation::Write { reth, last: position.last, immediate }, immediate.is_some())
            }
            Action::Read(from) => (Operation::ReadRequest(reth(from, len as u32)), false),
            Action::Atomic(Remote { address, rkey }, op) => {
                (Operation::Atomic { op, address, rkey }, false)
            }
            Action::AtomicWrite(to) => (Operation::AtomicWrite(reth(to, 8)), false),
            Action::Datagram { to, immediate } => {
                destination = to.qpn;
                let qkey = if to.qkey & OWN_QKEY == 0 { to.qkey } else { self.attributes.qkey };
                (Operation::Datagram { deth: Deth { qkey, source: self.number }, immediate }, true)
            }
            Action::Bind(_) | Action::Invalidate(_) => {
                unreachable!("local requests take no packets")
            }
        };
        Header {
            destination,
            solicited: wqe.request.solicited && wakes_peer && position.last,
            ack_request: self.setup.service == Service::Rc,
            ..self.header(operation, self.psn(next))
        }
    }

    /// The local memory of a request. It is checked anew for each burst, since a region may have
    /// been deregistered in between.
    pub(super) fn memory_of<'a>(
        &self,
        wqe: &'a Wqe,
        common: &mut Common,
    ) -> Result<Pieces<'a>, Status> {
        let request = &wqe.request;
        match &request.data {
            Data::Inline(bytes) => Ok(Pieces::from_slice(&[Memory::of(bytes)])),
            Data::Sges(sges) => {
                let needs = needs(&request.action);
                let pieces =
                    common.checker.local((self.number, request.id), self.setup.domain, sges, needs);
                pieces.map_err(|_| Status::LocalProtection)
            }
        }
    }

    /// The short way through [`Self::memory_of`], for memory that is in one piece and in order.
    #[inline(always)]
    pub(super) fn only_memory_of<'a>(
        &self,
        wqe: &'a Wqe,
        common: &mut Common,
    ) -> Option<Memory<'a>> {
        match &wqe.request.data {
            Data::Inline(bytes) => Some(Memory::of(bytes)),
            Data::Sges(sges) => {
                common.checker.only_entry(self.setup.domain, sges, needs(&wqe.request.action))
            }
        }
    }

    #[inline]
    fn send_burst(
        &mut self,
        backend: &mut impl Backend,
        common: &mut Common,
    ) -> Result<Turn, Status> {
        let mut profile = backend.profile(&mut self.route);
        let wqe = &self.requester.queue[self.requester.cursor];
        // The memory stays the queue pair's until the ACK, so the peer can fetch it from there.
        let loan = match &wqe.request.data {
            Data::Sges(sges) if wqe.len as usize >= LEAST_LOAN && sges.len() == 1 => {
                let can_lend = self.setup.service == Service::Rc && !wqe.request.action.scatters();
                (can_lend && backend.direct(&mut self.route, self.attributes.destination).is_some())
                    .then(|| sges[0].lkey)
            }
            _ => None,
        };
        if loan.is_some() {
            profile.burst = MAX_LOAN;
        }
        let Some(packets) = self.burst_len(wqe, profile) else { return Ok(Turn::Idle) };
        let mtu = self.route.mtu.bytes();
        let offset = (self.requester.next - wqe.start) as usize * mtu;
        let len = (wqe.len as usize - offset).min(packets as usize * mtu);
        let header = self.burst_header(wqe, packets, offset, len);
        let only = self.only_memory_of(wqe, common).filter(|_| !wqe.request.action.scatters());
        let only = only.and_then(|only| only.get(offset, len));
        let sent = match (only, loan) {
            (Some(payload), Some(key)) if len >= LEAST_LOAN => {
                self.is_exposed = true;
                crate::qp::lend(&mut self.route, backend, &header, payload, key)
            }
            (Some(payload), _) => crate::qp::send(&mut self.route, backend, &header, &[payload]),
            (None, _) => {
                let len = if wqe.request.action.scatters() { 0 } else { len };
                let payload = memory::window(&self.memory_of(wqe, common)?, offset, len);
                crate::qp::send(&mut self.route, backend, &header, &payload)
            }
        };
        let (end, awaits_response) = (wqe.end, wqe.request.action.awaits_response());
        match sent {
            Err(Refusal::Fault) => return Err(Status::LocalProtection),
            Err(_) if !self.gives_up_waiting(header.destination, len) => {
                self.watch(profile, common);
                return Ok(Turn::Blocked);
            }
            Err(_) => {}
            Ok(()) => self.requester.shedding.note_room(header.destination, len),
        }
        let is_reliable = self.setup.service == Service::Rc;
        if is_reliable {
            self.watch(profile, common);
        }
        let requester = &mut self.requester;
        requester.next += packets;
        requester.cursor += usize::from(requester.next == end);
        if requester.next > requester.sent {
            requester.sent = requester.next;
            if awaits_response {
                requester.fetches.push_back(requester.next);
            }
            if is_reliable && profile.lossy {
                requester.pace.time_packet(requester.next, &common.timers);
            }
        }
        if !is_reliable {
            requester.acked = requester.next;
            requester.patience.note_progress();
            self.retire(common);
        }
        Ok(Turn::Again)
    }
}
