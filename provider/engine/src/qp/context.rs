//! What the requester and the responder of one queue pair share.

use std::sync::Arc;

use uhca_hal::{Port, Route};
use uhca_pages::counters::Counter;
use uhca_wire::{Header, Operation, Psn, QpType, Qpn};

use super::replica::Replica;
use super::{Attributes, Common, InitAttributes, MigState, State};
use crate::cq::Pushed;
use crate::keys::ProtectionDomain;
use crate::{Completion, Cq, Event};

bitflags::bitflags! {
    /// What a half leaves for the [`Qp`](super::Qp) to do before the entry point returns.
    #[derive(Debug, Clone, Copy, PartialEq, Eq)]
    pub(super) struct Pending: u8 {
        /// The QP has entered the error state, so both halves are to be stopped and flushed.
        const FLUSH = 1;
        /// The responses that have not been sent are to be dropped.
        const ABANDON_RESPONSES = 1 << 1;
        /// A completion was lost to a CQ overrun, and the QP has yet to fail for it.
        const CQ_OVERRUN = 1 << 2;
        /// The route has changed, so the requester is to send again what may be lost on the old one.
        const MIGRATED = 1 << 3;
        /// A CQ holds back its notification, and needs a timer for it.
        const CQ_MODERATED = 1 << 4;
    }
}

/// What a QP that has an alternate path keeps beside its attributes.
pub(super) struct Alternate {
    pub port: Port,
    /// A peer repeats a request to migrate with every packet, and the program hears of it once.
    pub has_refused: bool,
}

pub(super) struct QpContext {
    pub number: Qpn,
    pub init: InitAttributes,
    pub attributes: Attributes,
    pub route: Route,
    /// The domain of the keys in the peer's request. On XRC that is the PD of the request's SRQ.
    pub responder_pd: ProtectionDomain,
    /// Only an XRC receive QP has this.
    pub replica: Option<Box<Replica>>,
    pub alternate: Option<Box<Alternate>>,
    pub pending: Pending,
    /// Whether the peer may be able to reach memory through a loan or a grant.
    pub is_exposed: bool,
    /// The QP has failed, and sends no request and flushes no new WQE until it has been flushed.
    pub is_unflushed: bool,
    /// Whether the QP's last turn found no room in the queue.
    pub is_blocked: bool,
    /// Whether the QP is in the engine's run queue.
    pub is_queued: bool,
}

impl QpContext {
    pub fn new(number: Qpn, init: InitAttributes, port: Port) -> Self {
        Self {
            number,
            responder_pd: init.pd,
            replica: None,
            route: Route { qp_type: init.qp_type, ..Route::new(port, number) },
            init,
            attributes: Attributes::default(),
            alternate: None,
            pending: Pending::empty(),
            is_exposed: false,
            is_unflushed: false,
            is_blocked: false,
            is_queued: false,
        }
    }

    /// Enters the error state. The responses that are queued still go out, and a NAK after them.
    pub fn fail(&mut self) {
        if self.attributes.state != State::Error {
            self.attributes.state = State::Error;
            self.is_unflushed = true;
            self.pending |= Pending::FLUSH;
        }
    }

    /// Enters the error state, and has the queued responses dropped.
    pub fn abort(&mut self) {
        self.pending |= Pending::ABANDON_RESPONSES;
        self.fail();
    }

    /// Clears `flag`, and returns whether it was set.
    pub fn take_pending(&mut self, flag: Pending) -> bool {
        let was_set = self.pending.contains(flag);
        self.pending.remove(flag);
        was_set
    }

    /// Says that no request is under way, which ends a drain if the QP is in SQD.
    #[inline]
    pub fn report_drained(&mut self) {
        if self.attributes.state == State::Sqd
            && std::mem::take(&mut self.attributes.notify_drained)
        {
            self.raise(Event::SendQueueDrained);
        }
    }

    /// Has the engine revoke the QP's loans and grants, if it may have any.
    pub fn revoke(&mut self, common: &mut Common) {
        if std::mem::take(&mut self.is_exposed) {
            common.revocations.push(self.number);
        }
    }

    #[inline(always)]
    pub fn push_completion(&mut self, cq: &Arc<Cq>, completion: Completion, solicited: bool) {
        match cq.push(completion, solicited) {
            Pushed::Done => {}
            Pushed::Moderated => {
                self.pending |= Pending::CQ_MODERATED;
                if let Some(replica) = &mut self.replica {
                    replica.moderated.push(cq.clone());
                }
            }
            Pushed::Overrun => {
                self.count(Counter::CqOverruns);
                self.pending |= Pending::CQ_OVERRUN;
            }
        }
    }

    /// The PSN of the send queue's packet with this number.
    #[inline]
    pub fn send_psn(&self, packet: u64) -> Psn {
        self.attributes.sq_psn + packet as u32
    }

    /// As on hardware, a queue pair keeps its path bits and P_Key index when a manager changes the
    /// LID and the P_Keys behind them.
    #[inline(always)]
    pub fn follow_port(&mut self) {
        if self.route.is_stale() {
            self.refresh_seat();
        }
    }

    #[cold]
    pub fn refresh_seat(&mut self) {
        self.route.seat(self.attributes.path, self.attributes.pkey_index as u8);
    }

    #[inline]
    pub fn header(&self, operation: Operation, psn: Psn) -> Header {
        Header {
            qp_type: self.init.qp_type,
            operation,
            destination: self.attributes.destination,
            srqn: Qpn::new(0),
            psn,
            pkey: self.route.port_cache.pkey,
            solicited: false,
            ack_request: false,
            migrated: self.attributes.mig_state == MigState::Migrated
                && self.init.qp_type != QpType::Ud,
        }
    }

    #[inline]
    pub fn count(&self, counter: Counter) {
        self.route.port.count(counter, 1);
    }

    #[inline(always)]
    pub fn count_received(&self, len: usize) {
        self.route.port.count(Counter::RxPackets, self.route.mtu.packets(len).into());
        self.route.port.count(Counter::RxBytes, len as u64);
    }

    pub fn raise(&self, event: Event) {
        match &self.replica {
            Some(replica) => replica.raise(event),
            None => (self.init.listener)(event),
        }
    }
}
