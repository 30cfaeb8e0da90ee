//! Turning requests into packets.

use uhca_hal::direct::{LEAST_LOAN, MAX_LOAN};
use uhca_hal::{Queue, Route, RouteLimits, TxError, memory};
use uhca_pages::directory::Block;
use uhca_wire::{Deth, Extra, Header, Operation, Position, QpType, Qpn, Reth};

use super::gather::{memory_of, only_memory_of};
use super::share::{WantedBurst, WindowShare};
use super::{Requester, Wqe};
use crate::congestion;

use crate::qp::outlet::{has_cma, lend, send};
use crate::qp::{Common, QpContext, State, Turn};
use crate::{Data, Opcode, Remote, Status};

/// A Q_Key with this bit stands for the sending queue pair's own.
const OWN_QKEY: u32 = 1 << 31;
/// The most bytes in flight. It bounds the work of one call, and lies far inside half the circle
/// of PSNs.
pub(super) const MOST_IN_FLIGHT: usize = 4 << 20;

impl Requester {
    /// Sends the next burst of the send queue, if one may go.
    #[inline]
    pub fn transmit(
        &mut self,
        qp: &mut QpContext,
        queue: &mut impl Queue,
        common: &mut Common,
    ) -> Turn {
        if !self.has_output() || self.retry.is_rnr_waiting || qp.is_unflushed {
            return Turn::Idle;
        }
        if self.started == 0
            && qp.attributes.state == State::Rts
            && !matches!(self.sq[0].request.opcode, Opcode::Send(_))
            && let Some(turn) = self.try_direct_access(qp, queue, common)
        {
            return turn;
        }
        if self.cursor == self.started
            && let Some(turn) = self.start(qp, common)
        {
            return turn;
        }
        let failure = self.sq[self.cursor].failure;
        let outcome = match failure {
            None => self.send_burst(qp, queue, common),
            Some(_) if self.spoil_for_peer() => Ok(Turn::Again),
            Some(status) => Err(status),
        };
        match outcome {
            Ok(turn) => turn,
            Err(status) => {
                self.sq[self.cursor].failure = Some(status);
                self.retire(qp, common);
                Turn::Idle
            }
        }
    }

    /// Gives the next request its packet numbers, or returns the turn's outcome if it has none.
    #[inline]
    fn start(&mut self, qp: &mut QpContext, common: &mut Common) -> Option<Turn> {
        let wqe = &mut self.sq[self.cursor];
        let is_fenced = wqe.request.fence && !self.rd_atomic_ends.is_empty()
            || self.acked < self.lent_read_end && !wqe.request.opcode.awaits_response();
        if qp.attributes.state != State::Rts || is_fenced {
            return Some(Turn::Idle);
        }
        match wqe.request.opcode {
            // Earlier requests may yet be sent again, and must find the keys as they were.
            Opcode::Bind(_) | Opcode::Invalidate(_) if self.started > 0 => {
                return Some(Turn::Idle);
            }
            opcode @ (Opcode::Bind(_) | Opcode::Invalidate(_)) => {
                self.change_keys(qp, &opcode, common);
                return Some(Turn::Again);
            }
            // An SRQ of another block may be another process's, which must not get its packets early.
            _ if qp.init.qp_type == QpType::XrcSend && !leads_to(&qp.route, wqe.request.srqn) => {
                if self.started > 0 {
                    return Some(Turn::Idle);
                }
                qp.route.srqn = Some(wqe.request.srqn);
                qp.route.forget();
            }
            Opcode::Datagram { to, .. } if to.path != qp.attributes.path => {
                if to.path.lrh.is_some() == qp.route.port.is_infiniband() {
                    qp.attributes.path = to.path;
                    qp.route.forget();
                    qp.route.follow(to.path);
                } else {
                    log::warn!("QP {}: the address handle is for another link layer", qp.number);
                    wqe.failure = Some(Status::LocalQpOperation);
                }
            }
            _ => {}
        }
        wqe.start = self.assigned;
        wqe.end = wqe.start + u64::from(qp.route.mtu.packets(wqe.len as usize));
        self.assigned = wqe.end;
        self.started += 1;
        None
    }

    #[cold]
    fn change_keys(&mut self, qp: &mut QpContext, opcode: &Opcode, common: &mut Common) {
        if self.sq[0].failure.is_some() {
            // It is to fail, so it changes no key, and ends as a send would.
            self.sq[0].request.opcode = Opcode::Send(Extra::None);
            return;
        }
        let keys = &common.checker.keys;
        let pd = qp.init.pd;
        let (result, failure) = match opcode {
            Opcode::Bind(bind) => (keys.bind(bind, pd, qp.number), Status::WindowBind),
            Opcode::Invalidate(key) => (keys.invalidate(*key, pd, None), Status::LocalQpOperation),
            _ => return,
        };
        match result {
            Ok(()) => self.complete_send(qp, Status::Success),
            Err(error) => {
                log::warn!("QP {}: {error}", qp.number);
                self.fail_send(qp, failure, common);
            }
        }
    }

    /// How many packet numbers the next burst of `wqe` takes, if it may go now.
    #[inline]
    fn burst_len(&self, qp: &QpContext, wqe: &Wqe, route_limits: RouteLimits) -> Option<u64> {
        let left = wqe.end - self.next;
        let mtu = qp.route.mtu;
        let burst = u64::from(mtu.packets(route_limits.burst));
        if !qp.init.qp_type.is_reliable() {
            return Some(left.min(burst));
        }
        let window = if self.retry.is_probing { 1 } else { u64::from(mtu.packets(MOST_IN_FLIGHT)) };
        let wanted = if !wqe.request.opcode.awaits_response() {
            left.min(burst).min(window.div_ceil(2))
        } else if self.next < self.sent {
            self.rd_atomic_ends.iter().find(|&&end| end > self.next)? - self.next
        } else if self.rd_atomic_ends.len() < usize::from(qp.attributes.max_rd_atomic.max(1)) {
            // A long read is asked for in parts, or its response would flood this side.
            left.min(window.div_ceil(2))
        } else {
            return None;
        };
        let in_flight = self.next - self.acked;
        (in_flight == 0 || in_flight + wanted <= window).then_some(wanted)
    }

    /// Joins the peer's congestion window, or leaves it: injected faults come and go at any time.
    #[inline]
    fn follow_route_limits(
        &mut self,
        qp: &QpContext,
        route_limits: RouteLimits,
        common: &mut Common,
    ) {
        let needs_window = match qp.init.qp_type {
            QpType::Rc | QpType::XrcSend => route_limits.lossy,
            QpType::Uc => route_limits.receive_buffer.is_some(),
            QpType::Ud | QpType::XrcRecv => false,
        };
        if needs_window == self.share.is_some() {
            return;
        }
        self.leave_window(common);
        if needs_window {
            let peer = qp.route.path.dgid;
            let mtu = qp.route.mtu;
            let window = common.windows.join(peer, mtu, route_limits.receive_buffer);
            self.share = Some(WindowShare::new(window));
            self.credited = self.next;
        }
    }

    /// How many of the next `packets` the congestion window lets go, and what it charges for them.
    fn fit_to_window(
        &mut self,
        qp: &QpContext,
        packets: u64,
        common: &mut Common,
    ) -> Option<(u64, usize)> {
        let share = self.share.as_mut()?;
        if qp.init.qp_type == QpType::Uc && share.window(&mut common.windows).ignores_uc {
            return Some((packets, 0));
        }
        let wqe = &self.sq[self.cursor];
        let mtu = qp.route.mtu.bytes();
        let left = wqe.len as usize - (self.next - wqe.start) as usize * mtu;
        let is_asked_again = wqe.request.opcode.awaits_response() && self.next < self.sent;
        let cost = congestion::cost(left.min(mtu));
        let wanted = WantedBurst { packets, cost, is_divisible: !is_asked_again };
        let granted = share.claim(qp.number, &wanted, &mut common.windows);
        if share.is_waiting() {
            self.arm_timer_for_wait(qp, common);
        }
        granted.map(|packets| (packets, packets as usize * cost))
    }

    /// Whether a UC burst asks the peer to say when it has taken it. Lone messages do not.
    fn wants_credit(&self, charge: usize, common: &mut Common) -> bool {
        let window = self.share.as_ref().map(|it| it.window(&mut common.windows));
        window.is_some_and(|window| window.ignores_uc || window.is_filled_by(charge))
    }

    /// The header of the burst of `wqe` that takes `packets` numbers and `len` bytes from `offset`.
    #[inline(always)]
    fn burst_header(
        &self,
        qp: &QpContext,
        wqe: &Wqe,
        packets: u64,
        offset: usize,
        len: usize,
    ) -> Header {
        let next = self.next;
        let position = Position { first: next == wqe.start, last: next + packets == wqe.end };
        let reth = |Remote { address, rkey }, len| Reth {
            address: address.wrapping_add(offset as u64),
            rkey,
            len,
        };
        let mut destination = qp.attributes.destination;
        let (operation, wakes_peer) = match wqe.request.opcode {
            Opcode::Send(extra) => (Operation::Send { position, extra }, true),
            Opcode::Write { to, immediate } => {
                let reth = position.first.then(|| reth(to, wqe.len));
                (Operation::Write { reth, last: position.last, immediate }, immediate.is_some())
            }
            Opcode::Read(from) => (Operation::ReadRequest(reth(from, len as u32)), false),
            Opcode::Atomic(Remote { address, rkey }, op) => {
                (Operation::Atomic { op, address, rkey }, false)
            }
            Opcode::AtomicWrite(to) => (Operation::AtomicWrite(reth(to, 8)), false),
            Opcode::Flush { of, len, feth } => (Operation::Flush(feth, reth(of, len)), false),
            Opcode::Datagram { to, immediate } => {
                destination = to.qpn;
                let qkey = if to.qkey & OWN_QKEY == 0 { to.qkey } else { qp.attributes.qkey };
                (Operation::Datagram { deth: Deth { qkey, source: qp.number }, immediate }, true)
            }
            Opcode::Bind(_) | Opcode::Invalidate(_) => {
                unreachable!("local requests take no packets")
            }
        };
        Header {
            destination,
            srqn: wqe.request.srqn,
            solicited: wqe.request.solicited && wakes_peer && position.last,
            ack_request: qp.init.qp_type.is_reliable(),
            ..qp.header(operation, qp.send_psn(next))
        }
    }

    #[inline]
    fn send_burst(
        &mut self,
        qp: &mut QpContext,
        queue: &mut impl Queue,
        common: &mut Common,
    ) -> Result<Turn, Status> {
        let mut route_limits = queue.route_limits(&mut qp.route);
        self.follow_route_limits(qp, route_limits, common);
        let wqe = &self.sq[self.cursor];
        // The memory stays the queue pair's until the ACK, so the peer can fetch it from there.
        let loan = match &wqe.request.data {
            Data::Sges(sges) if wqe.len as usize >= LEAST_LOAN && sges.len() == 1 => {
                let can_lend = qp.init.qp_type.is_reliable()
                    && !wqe.request.opcode.scatters()
                    && has_cma(&mut qp.route, queue, qp.attributes.destination)
                    && only_memory_of(qp, &wqe.request, common).is_some_and(|it| it.is_in_place());
                can_lend.then(|| sges[0].lkey)
            }
            _ => None,
        };
        if loan.is_some() {
            route_limits.burst = MAX_LOAN;
        }
        if let Some(pacer) = &mut self.pacer {
            let admitted = pacer.admit(qp.number, qp.route.mtu, &mut common.timers);
            let Some(most) = admitted else { return Ok(Turn::Idle) };
            route_limits.burst = route_limits.burst.min(most);
        }
        let Some(packets) = self.burst_len(qp, wqe, route_limits) else { return Ok(Turn::Idle) };
        let fitting = match self.share {
            None => Some((packets, 0)),
            Some(_) => self.fit_to_window(qp, packets, common),
        };
        let Some((packets, charge)) = fitting else { return Ok(Turn::Idle) };
        let wqe = &self.sq[self.cursor];
        let mtu = qp.route.mtu.bytes();
        let offset = (self.next - wqe.start) as usize * mtu;
        let len = (wqe.len as usize - offset).min(packets as usize * mtu);
        let mut header = self.burst_header(qp, wqe, packets, offset, len);
        header.ack_request = header.ack_request || self.wants_credit(charge, common);
        let only =
            only_memory_of(qp, &wqe.request, common).filter(|_| !wqe.request.opcode.scatters());
        let only = only.and_then(|only| only.get(offset, len));
        let sent = match (only, loan) {
            (Some(payload), Some(key)) if len >= LEAST_LOAN => {
                qp.is_exposed = true;
                lend(&mut qp.route, queue, &header, payload, key)
            }
            (Some(payload), _) => send(&mut qp.route, queue, &header, &[payload]),
            (None, _) => {
                let len = if wqe.request.opcode.scatters() { 0 } else { len };
                let payload = memory::window(&memory_of(qp, wqe, common)?, offset, len);
                send(&mut qp.route, queue, &header, &payload)
            }
        };
        match sent {
            Err(TxError::Fault) => return Err(Status::LocalProtection),
            Err(tx_error)
                if self.keeps_refused_burst(qp, tx_error, header.destination, len, common) =>
            {
                return Ok(Turn::Blocked);
            }
            Err(_) => {}
            Ok(()) => {
                self.shedding.on_accepted(header.destination, len);
                self.on_accepted(qp, queue, common);
            }
        }
        if matches!(header.operation, Operation::ReadRequest(_))
            && len >= LEAST_LOAN
            && has_cma(&mut qp.route, queue, header.destination)
        {
            self.lent_read_end = self.lent_read_end.max(self.next + packets);
        }
        if let Some(pacer) = &mut self.pacer {
            let sent = if self.sq[self.cursor].request.opcode.scatters() { 0 } else { len };
            pacer.on_sent(qp.route.bytes_on_link(&header, sent));
        }
        self.on_burst_sent(qp, packets, charge, header.ack_request, common);
        Ok(Turn::Again)
    }

    /// Notes that the queue has taken a burst.
    #[inline(always)]
    pub(super) fn on_accepted(
        &mut self,
        qp: &QpContext,
        queue: &mut impl Queue,
        common: &mut Common,
    ) {
        self.is_unresolved = false;
        let counts = queue.tx_counts();
        if counts.submitted > counts.completed {
            self.await_tx(qp, counts.submitted, common);
        }
    }

    /// Notes that the next `packets` have left, or count as lost.
    #[inline(always)]
    fn on_burst_sent(
        &mut self,
        qp: &mut QpContext,
        packets: u64,
        charge: usize,
        ack_request: bool,
        common: &mut Common,
    ) {
        let is_reliable = qp.init.qp_type.is_reliable();
        let wqe = &self.sq[self.cursor];
        self.next += packets;
        self.cursor += usize::from(self.next == wqe.end);
        let is_new = self.next > self.sent;
        if is_new {
            self.sent = self.next;
            if wqe.request.opcode.awaits_response() {
                self.rd_atomic_ends.push_back(self.next);
            }
        }
        if let Some(share) = &mut self.share {
            share.on_sent(charge, &mut common.windows);
            self.awaits_credit = ack_request;
            if charge == 0 {
                self.credited = self.next;
            }
            if is_reliable && is_new {
                share.time_packet(self.next, &common.timers);
            }
        }
        if is_reliable || charge > 0 {
            self.arm_timer_for_burst(qp, common);
        }
        if !is_reliable {
            self.acked = self.next;
            self.retry.on_progress();
            self.retire(qp, common);
        }
    }
}

fn leads_to(route: &Route, srqn: Qpn) -> bool {
    route.srqn.is_some_and(|current| Block::of(current.get()) == Block::of(srqn.get()))
}
