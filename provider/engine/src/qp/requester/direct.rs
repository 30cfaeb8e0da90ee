//! Reads, writes and atomics that need no packets, because the peer has granted the memory.

use smallvec::SmallVec;
use uhca_hal::direct::{self, Batch, LEAST_LOAN, MAX_BATCH, MAX_LOAN, MappedRequest, Transfer};
use uhca_hal::memory::OnStack;
use uhca_hal::{Memory, Queue};
use uhca_pages::counters::Counter;
use uhca_wire::{Aeth, AtomicOp, Operation, Position, Psn, QpType, Reth};

use super::gather::{memory_of, only_memory_of};
use super::{Requester, Wqe};
use crate::qp::{Common, QpContext, Turn};
use crate::{Opcode, Remote, SendRequest, Status};

/// A batch ends once it has so many bytes, since its system call cannot be interrupted.
const BATCH_BYTES: usize = 128 * 1024;
/// The kernel pins each range by itself, so the peer gets through so many short writes sooner.
const MANY_WRITES: usize = 16;
const SHORT_WRITE: u32 = 256;

/// The RETH of a request that a grant could cover, and whether it writes.
#[inline]
fn as_access(opcode: &Opcode, len: u32) -> Option<(Reth, bool)> {
    let (Remote { address, rkey }, write) = match *opcode {
        Opcode::Write { to, immediate: None } => (to, true),
        Opcode::Read(from) => (from, false),
        _ => return None,
    };
    // Larger messages are lent, so that both processes copy.
    (1..2 * LEAST_LOAN).contains(&(len as usize)).then_some((Reth { address, rkey, len }, write))
}

impl Wqe {
    #[inline]
    fn as_access(&self) -> Option<(Reth, bool)> {
        as_access(&self.request.opcode, self.len).filter(|_| self.failure.is_none())
    }

    /// The address of a request that can join a batch of this kind.
    #[inline]
    fn joins(&self, rkey: u32, write: bool) -> Option<u64> {
        let (reth, writes) = self.as_access()?;
        ((reth.rkey, writes) == (rkey, write)).then_some(reth.address)
    }
}

impl Requester {
    /// Carries out and completes the next requests, or has them wait for more. With `None` the next
    /// must go as packets. No earlier request may be under way.
    #[inline(never)]
    pub(super) fn try_direct_access(
        &mut self,
        qp: &mut QpContext,
        queue: &mut impl Queue,
        common: &mut Common,
    ) -> Option<Turn> {
        let Wqe { request, failure, .. } = self.sq.front()?;
        if !self.batching.is_waiting()
            && failure.is_none()
            && let Some(local) = only_memory_of(qp, request, common)
            && self.access_mapped(qp, request, local, queue)
        {
            self.complete_send(qp, Status::Success);
            return Some(Turn::Again);
        }
        let (Reth { rkey, len, .. }, write) = self.sq.front()?.as_access()?;
        if common.is_posting && self.waits_for_more(qp, common) {
            return Some(Turn::Idle);
        }
        let prefers_packets = write && len <= SHORT_WRITE && self.sq.len() >= MANY_WRITES;
        self.end_batch(qp, common);
        if prefers_packets {
            return None;
        }
        let done = self.access(qp, rkey, write, queue, common);
        self.batching.on_access(done);
        for _ in 0..done {
            count_access(qp, &self.sq[0].request.opcode, self.sq[0].len as usize);
            self.complete_send(qp, Status::Success);
        }
        (done > 0).then_some(Turn::Again)
    }

    /// Does a request in a mapping of the peer's memory, and says whether it did.
    #[inline(always)]
    pub(super) fn access_mapped(
        &self,
        qp: &mut QpContext,
        request: &SendRequest,
        local: Memory,
        queue: &mut impl Queue,
    ) -> bool {
        let (Remote { address, rkey }, operation) = match request.opcode {
            Opcode::Write { to, immediate: None } => (to, direct::Operation::Write),
            Opcode::Read(from) => (from, direct::Operation::Read),
            Opcode::Atomic(at, AtomicOp::FetchAdd(add)) => (at, direct::Operation::FetchAdd(add)),
            Opcode::Atomic(at, AtomicOp::CompareSwap { compare, swap }) => {
                (at, direct::Operation::CompareSwap { compare, swap })
            }
            _ => return false,
        };
        let (mapped, peer) =
            (MappedRequest { rkey, address, operation, local }, qp.attributes.destination);
        // A longer copy would keep the other QPs waiting.
        let is_done = (1..=MAX_LOAN).contains(&local.len())
            && self.direct(qp, queue).is_some_and(|it| it.access_mapped(&qp.route, peer, &mapped));
        if is_done {
            count_access(qp, &request.opcode, local.len());
        }
        is_done
    }

    /// Does a request by a system call of its own, unless it is to wait for more, and says whether it did.
    #[inline]
    pub(super) fn access_alone(
        &mut self,
        qp: &mut QpContext,
        opcode: &Opcode,
        local: Memory,
        queue: &mut impl Queue,
    ) -> bool {
        let Some((Reth { address, rkey, .. }, write)) = as_access(opcode, local.len() as u32)
        else {
            return false;
        };
        let peer = qp.attributes.destination;
        let Some(direct) = self.direct(qp, queue) else { return false };
        let transfers = &[Transfer { address, pieces: 1 }];
        let is_done = direct.has_cma()
            && !self.is_batch_due(qp)
            && direct.access(&qp.route, peer, &Batch { rkey, write, transfers, local: &[local] })
                == 1;
        if is_done {
            self.batching.on_access(1);
            count_access(qp, opcode, local.len());
        }
        is_done
    }

    #[inline(always)]
    fn direct<'q>(
        &self,
        qp: &mut QpContext,
        queue: &'q mut impl Queue,
    ) -> Option<&'q mut dyn direct::Direct> {
        // Pacing and path migration go by packets.
        let needs_packets = self.pacer.is_some() || qp.alternate.is_some();
        if qp.init.qp_type != QpType::Rc || needs_packets || !qp.route.port.is_active() {
            return None;
        }
        queue.direct(&mut qp.route, qp.attributes.destination)
    }

    #[inline]
    fn waits_for_more(&mut self, qp: &QpContext, common: &mut Common) -> bool {
        if self.batching.is_waiting() {
            return self.is_gathering(qp);
        }
        let waits = self.sq.len() == 1 && self.is_batch_due(qp);
        if waits {
            self.batching.begin_wait(qp.number, common);
        }
        waits
    }

    #[inline]
    fn is_batch_due(&mut self, qp: &QpContext) -> bool {
        qp.init.capacity.send_wr > 1 && self.batching.is_due()
    }

    /// Whether all requests wait for more, and there is room for that.
    #[inline(always)]
    pub fn is_gathering(&self, qp: &QpContext) -> bool {
        let count = self.sq.len();
        self.batching.is_waiting()
            && count < MAX_BATCH.min(qp.init.capacity.send_wr as usize)
            && self.sq.front().and_then(Wqe::as_access).is_some_and(|(first, write)| {
                count * (first.len as usize) < BATCH_BYTES
                    && self.sq[count - 1].joins(first.rkey, write).is_some()
            })
    }

    /// Lets the requests go that wait for more.
    pub fn end_batch(&mut self, qp: &QpContext, common: &mut Common) {
        self.batching.end_wait(qp.number, self.sq.len(), common);
    }

    /// Hands the queue the requests at the front that make a batch, and says how many it has done.
    fn access(
        &mut self,
        qp: &mut QpContext,
        rkey: u32,
        write: bool,
        queue: &mut impl Queue,
        common: &mut Common,
    ) -> usize {
        let peer = qp.attributes.destination;
        let Some(direct) = self.direct(qp, queue) else { return 0 };
        if !direct.has_cma() {
            return 0;
        }
        let mut transfers = SmallVec::<[Transfer; MAX_BATCH]>::new();
        let mut local = OnStack::new();
        let mut bytes = 0;
        for wqe in self.sq.iter().take(MAX_BATCH) {
            let Some(address) = wqe.joins(rkey, write).filter(|_| bytes < BATCH_BYTES) else {
                break;
            };
            let before = local.len();
            if let Some(only) = only_memory_of(qp, &wqe.request, common) {
                local.push(only);
            } else if transfers.is_empty()
                && let Ok(pieces) = memory_of(qp, wqe, common)
            {
                local.extend(pieces);
            } else {
                break;
            }
            transfers.push(Transfer { address, pieces: local.len() - before });
            bytes += wqe.len as usize;
        }
        if transfers.is_empty() {
            drop(local);
            self.sq[0].failure = Some(Status::LocalProtection);
            return 0;
        }
        direct.access(&qp.route, peer, &Batch { rkey, write, transfers: &transfers, local: &local })
    }
}

/// Counts the packets that an access stands for.
#[inline(always)]
fn count_access(qp: &mut QpContext, opcode: &Opcode, len: usize) {
    let route = &qp.route;
    let len = if matches!(opcode, Opcode::Atomic(..)) { 0 } else { len };
    let count = |packets, bytes| {
        route.port.count(packets, route.mtu.packets(len).into());
        route.port.count(bytes, len as u64);
    };
    let is_one_port = route.path.lrh.is_none_or(|lrh| route.port_cache.has_lid(lrh.dlid));
    if is_one_port || !matches!(opcode, Opcode::Read(_)) {
        count(Counter::TxPackets, Counter::TxBytes);
    }
    if is_one_port || opcode.scatters() {
        count(Counter::RxPackets, Counter::RxBytes);
    }
    if !is_one_port {
        count_flows(qp, opcode, len);
    }
}

/// Counts the request and its answer for the ports on the way through a subnet.
fn count_flows(qp: &mut QpContext, opcode: &Opcode, len: usize) {
    let aeth = Aeth::default();
    let reth = Reth { address: 0, rkey: 0, len: len as u32 };
    let exchange = match *opcode {
        Opcode::Atomic(Remote { address, rkey }, op) => [
            (Operation::Atomic { op, address, rkey }, 0),
            (Operation::AtomicAcknowledge { aeth, original: 0 }, 0),
        ],
        Opcode::Read(_) => [
            (Operation::ReadRequest(reth), 0),
            (Operation::ReadResponse { position: Position::ONLY, aeth }, len),
        ],
        _ => [
            (Operation::Write { reth: Some(reth), last: true, immediate: None }, len),
            (Operation::Acknowledge(aeth), 0),
        ],
    };
    for (operation, len) in exchange {
        let header = qp.header(operation, Psn::default());
        qp.route.count_flow(&header, len, operation.is_response());
    }
}
