//! Reads and writes that need no packets, because the peer has granted the memory.

use uhca_control::counters::Counter;
use uhca_hal::direct::LEAST_LOAN;
use uhca_hal::{Backend, memory};
use uhca_wire::{Aeth, Operation, Position, Psn, Reth, Service};

use crate::qp::{Common, Qp};
use crate::{Action, Remote, Status};

impl Qp {
    /// Carries out and completes the next request, if it can. Nothing may be under way before it.
    #[inline(never)]
    pub(super) fn try_directly(
        &mut self,
        backend: &mut impl Backend,
        common: &mut Common,
    ) -> Option<()> {
        let wqe = self.requester.queue.front()?;
        let (Remote { address, rkey }, write) = match wqe.request.action {
            Action::Write { to, immediate: None } => (to, true),
            Action::Read(from) => (from, false),
            _ => return None,
        };
        // Larger ones are lent, so that both processes copy.
        let len = wqe.len as usize;
        let is_suited = self.setup.service == Service::Rc && (1..2 * LEAST_LOAN).contains(&len);
        if !is_suited || wqe.failure.is_some() || !self.route.port.is_active() {
            return None;
        }
        let peer = self.attributes.destination;
        let direct = backend.direct(&mut self.route, peer)?;
        let reth = Reth { address, rkey, len: wqe.len };
        // The end of a write is written last.
        let body = if write { len.saturating_sub(8) } else { len };
        let is_done = if let Some(only) = self.only_memory_of(wqe, common) {
            direct.access(&self.route, peer, &reth, write, &<[_; 2]>::from(only.split(body)))
        } else {
            let Ok(whole) = self.memory_of(wqe, common) else {
                self.requester.queue[0].failure = Some(Status::LocalProtection);
                return None;
            };
            let mut local = memory::window(&whole, 0, body);
            local.extend(memory::window(&whole, body, len));
            direct.access(&self.route, peer, &reth, write, &local)
        };
        is_done.then_some(())?;
        self.count_access(reth, write);
        self.complete_send(Status::Success);
        Some(())
    }

    /// Counts the packets that an access stands for.
    #[inline]
    fn count_access(&mut self, reth: Reth, write: bool) {
        let (route, len) = (&self.route, reth.len as usize);
        let count = |packets, bytes| {
            route.port.count(packets, route.mtu.packets(len).into());
            route.port.count(bytes, len as u64);
        };
        let is_one_port = route.path.lrh.is_none_or(|lrh| route.seat.has_lid(lrh.dlid));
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
            let header = self.header(operation, Psn::default());
            self.route.count_flow(&header, len, operation.is_response());
        }
    }
}
