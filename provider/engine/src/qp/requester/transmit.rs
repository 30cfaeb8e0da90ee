//! Turning requests into packets.

use uhca_hal::direct::{LEAST_LOAN, MAX_LOAN};
use uhca_hal::{Backend, Memory, Pieces, Profile, Refusal, memory};
use uhca_wire::{Deth, Header, Operation, Position, Reth, Service};

use super::Wqe;
use super::share::{Share, Wish};
use crate::congestion;
use crate::keys::Access;
use crate::qp::{Common, Qp, State, Turn};
use crate::{Action, Data, Remote, Status};

/// A Q_Key with this bit stands for the sending queue pair's own.
const OWN_QKEY: u32 = 1 << 31;
/// The most bytes in flight. It bounds the work of one call, and lies far inside half the circle
/// of PSNs.
const MOST_IN_FLIGHT: usize = 4 << 20;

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
        if !requester.has_output() || requester.retry.is_paused || self.is_unflushed {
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
        let is_fenced = wqe.request.fence && !requester.fetches.is_empty()
            || requester.acked < requester.borrowed_until && !wqe.request.action.awaits_response();
        if self.attributes.state != State::Rts || is_fenced {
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
                    self.attributes.path = to.path;
                    self.route.forget();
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
        let window =
            if requester.retry.is_probing { 1 } else { u64::from(mtu.packets(MOST_IN_FLIGHT)) };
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

    /// Joins the peer's congestion window, or leaves it: injected faults come and go at any time.
    #[inline]
    fn follow_profile(&mut self, profile: Profile, common: &mut Common) {
        let needs_window = match self.setup.service {
            Service::Rc => profile.lossy,
            Service::Uc => profile.receive_buffer.is_some(),
            Service::Ud => false,
        };
        if needs_window == self.requester.share.is_some() {
            return;
        }
        self.leave_window(common);
        if needs_window {
            let (peer, mtu) = (self.route.path.dgid, self.route.mtu);
            let window = common.windows.join(peer, mtu, profile.receive_buffer);
            self.requester.share = Some(Share::new(window));
            self.requester.credited = self.requester.next;
        }
    }

    /// How many of the next `packets` the congestion window lets go, and what it charges for them.
    fn fit_to_window(&mut self, packets: u64, common: &mut Common) -> Option<(u64, usize)> {
        let requester = &mut self.requester;
        let share = requester.share.as_mut()?;
        if self.setup.service == Service::Uc && share.window(&mut common.windows).ignores_uc {
            return Some((packets, 0));
        }
        let (wqe, mtu) = (&requester.queue[requester.cursor], self.route.mtu.bytes());
        let left = wqe.len as usize - (requester.next - wqe.start) as usize * mtu;
        let is_asked_again =
            wqe.request.action.awaits_response() && requester.next < requester.sent;
        let cost = congestion::cost(left.min(mtu));
        let wish = Wish { packets, cost, is_divisible: !is_asked_again };
        let granted = share.claim(self.number, &wish, &mut common.windows);
        if share.is_waiting() {
            self.time_wait(common);
        }
        granted.map(|packets| (packets, packets as usize * cost))
    }

    /// Whether a UC burst asks the peer to say when it has taken it. Lone messages do not.
    fn wants_credit(&self, charge: usize, common: &mut Common) -> bool {
        let window = self.requester.share.as_ref().map(|it| it.window(&mut common.windows));
        window.is_some_and(|window| window.ignores_uc || window.is_filled_by(charge))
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
        self.follow_profile(profile, common);
        let wqe = &self.requester.queue[self.requester.cursor];
        // The memory stays the queue pair's until the ACK, so the peer can fetch it from there.
        let loan = match &wqe.request.data {
            Data::Sges(sges) if wqe.len as usize >= LEAST_LOAN && sges.len() == 1 => {
                let can_lend = self.setup.service == Service::Rc
                    && !wqe.request.action.scatters()
                    && backend.direct(&mut self.route, self.attributes.destination).is_some()
                    && self.only_memory_of(wqe, common).is_some_and(|it| it.is_in_place());
                can_lend.then(|| sges[0].lkey)
            }
            _ => None,
        };
        if loan.is_some() {
            profile.burst = MAX_LOAN;
        }
        let Some(packets) = self.burst_len(wqe, profile) else { return Ok(Turn::Idle) };
        let fitting = match self.requester.share {
            None => Some((packets, 0)),
            Some(_) => self.fit_to_window(packets, common),
        };
        let Some((packets, charge)) = fitting else { return Ok(Turn::Idle) };
        let wqe = &self.requester.queue[self.requester.cursor];
        let mtu = self.route.mtu.bytes();
        let offset = (self.requester.next - wqe.start) as usize * mtu;
        let len = (wqe.len as usize - offset).min(packets as usize * mtu);
        let mut header = self.burst_header(wqe, packets, offset, len);
        header.ack_request = header.ack_request || self.wants_credit(charge, common);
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
        match sent {
            Err(Refusal::Fault) => return Err(Status::LocalProtection),
            Err(_) if !self.gives_up_waiting(header.destination, len) => {
                self.time_wait(common);
                return Ok(Turn::Blocked);
            }
            Err(_) => {}
            Ok(()) => self.requester.shedding.note_room(header.destination, len),
        }
        if matches!(header.operation, Operation::ReadRequest(_))
            && len >= LEAST_LOAN
            && backend.direct(&mut self.route, header.destination).is_some()
        {
            let requester = &mut self.requester;
            requester.borrowed_until = requester.borrowed_until.max(requester.next + packets);
        }
        self.note_burst(packets, charge, header.ack_request, common);
        Ok(Turn::Again)
    }

    /// The next `packets` have left, or count as lost.
    #[inline(always)]
    fn note_burst(&mut self, packets: u64, charge: usize, ack_request: bool, common: &mut Common) {
        let is_reliable = self.setup.service == Service::Rc;
        let requester = &mut self.requester;
        let wqe = &requester.queue[requester.cursor];
        requester.next += packets;
        requester.cursor += usize::from(requester.next == wqe.end);
        let is_new = requester.next > requester.sent;
        if is_new {
            requester.sent = requester.next;
            if wqe.request.action.awaits_response() {
                requester.fetches.push_back(requester.next);
            }
        }
        if let Some(share) = &mut requester.share {
            share.on_sent(charge, &mut common.windows);
            requester.awaits_credit = ack_request;
            if charge == 0 {
                requester.credited = requester.next;
            }
            if is_reliable && is_new {
                share.time_packet(requester.next, &common.timers);
            }
        }
        if is_reliable || charge > 0 {
            self.time_burst(common);
        }
        if !is_reliable {
            self.requester.acked = self.requester.next;
            self.requester.retry.on_progress();
            self.retire(common);
        }
    }
}
