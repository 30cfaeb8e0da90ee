//! Reads and writes that need no packets, because the peer has granted the memory.

use uhca_hal::direct::LEAST_LOAN;
use uhca_hal::{Queue, memory};
use uhca_pages::counters::Counter;
use uhca_wire::{Aeth, Operation, Position, Psn, QpType, Reth};

use super::Requester;
use super::gather::{memory_of, only_memory_of};
use crate::qp::{Common, QpContext};
use crate::{Opcode, Remote, Status};

impl Requester {
    /// Carries out and completes the next request, and returns whether it could. No earlier request
    /// may be under way.
    #[inline(never)]
    pub(super) fn try_direct_access(
        &mut self,
        qp: &mut QpContext,
        queue: &mut impl Queue,
        common: &mut Common,
    ) -> bool {
        let Some(wqe) = self.sq.front() else { return false };
        let (Remote { address, rkey }, write) = match wqe.request.opcode {
            Opcode::Write { to, immediate: None } => (to, true),
            Opcode::Read(from) => (from, false),
            _ => return false,
        };
        // Larger messages are lent, so that both processes copy.
        let len = wqe.len as usize;
        let is_suited = qp.init.qp_type == QpType::Rc && (1..2 * LEAST_LOAN).contains(&len);
        // Pacing and path migration go by packets.
        let needs_packets = self.pacer.is_some() || qp.alternate.is_some();
        if !is_suited || needs_packets || wqe.failure.is_some() || !qp.route.port.is_active() {
            return false;
        }
        let peer = qp.attributes.destination;
        let Some(direct) = queue.direct(&mut qp.route, peer) else { return false };
        let reth = Reth { address, rkey, len: wqe.len };
        // The end of a write is written last.
        let body = if write { len.saturating_sub(8) } else { len };
        let is_done = if let Some(only) = only_memory_of(qp, wqe, common) {
            direct.access(&qp.route, peer, &reth, write, &<[_; 2]>::from(only.split(body)))
        } else {
            let Ok(whole) = memory_of(qp, wqe, common) else {
                self.sq[0].failure = Some(Status::LocalProtection);
                return false;
            };
            let mut local = memory::window(&whole, 0, body);
            local.extend(memory::window(&whole, body, len));
            direct.access(&qp.route, peer, &reth, write, &local)
        };
        if is_done {
            count_access(qp, reth, write);
            self.complete_send(qp, Status::Success);
        }
        is_done
    }
}

/// Counts the packets that an access stands for.
#[inline]
fn count_access(qp: &mut QpContext, reth: Reth, write: bool) {
    let route = &qp.route;
    let len = reth.len as usize;
    let count = |packets, bytes| {
        route.port.count(packets, route.mtu.packets(len).into());
        route.port.count(bytes, len as u64);
    };
    let is_one_port = route.path.lrh.is_none_or(|lrh| route.port_cache.has_lid(lrh.dlid));
    if write || is_one_port {
        count(Counter::TxPackets, Counter::TxBytes);
    }
    if !write || is_one_port {
        count(Counter::RxPackets, Counter::RxBytes);
    }
    if is_one_port {
        return;
    }
    let aeth = Aeth::default();
    let exchange = if write {
        let request = Operation::Write { reth: Some(reth), last: true, immediate: None };
        [(request, len), (Operation::Acknowledge(aeth), 0)]
    } else {
        let response = Operation::ReadResponse { position: Position::ONLY, aeth };
        [(Operation::ReadRequest(reth), 0), (response, len)]
    };
    for (operation, len) in exchange {
        let header = qp.header(operation, Psn::default());
        qp.route.count_flow(&header, len, operation.is_response());
    }
}
