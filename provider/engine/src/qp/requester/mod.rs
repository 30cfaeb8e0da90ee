//! The requester, which owns the send queue and the QP's timer.
//!
//! Packets are counted in a `u64` from the first PSN on, so PSNs wrap only in headers.

mod at_once;
mod batching;
mod completion;
mod direct;
mod expiry;
mod gather;
mod injected;
mod pacer;
mod responses;
mod retry;
mod share;
mod shedding;
mod transmit;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use uhca_sys::heap;
use uhca_wire::{Extra, Psn, QpType};

pub(super) use self::at_once::AtOnce;
use self::batching::Batching;
use self::pacer::Pacer;
use self::retry::RetryState;
use self::share::WindowShare;
use self::shedding::Shedding;
use super::{Common, QpContext, RateLimit, State};
use crate::fifo::Fifo;
use crate::timers::Timer;
use crate::{Completion, Cq, Data, Error, Opcode, SendRequest, Status, limits};

#[derive(Debug)]
struct Wqe {
    request: SendRequest,
    len: u32,
    /// Once the WQE has started, its packets are those in `start..end`.
    start: u64,
    end: u64,
    /// The WQE completes with this error after all earlier ones, and no later one is sent.
    failure: Option<Status>,
}

pub(super) struct Requester {
    cq: Arc<Cq>,
    sq: Fifo<Wqe>,
    /// This many WQEs at the front have been given packet numbers.
    started: usize,
    /// The index of the WQE that packet `next` belongs to.
    cursor: usize,
    /// `acked <= next <= sent <= assigned`: the first packet not acknowledged, the one to send
    /// next, the first never sent, and the first not given to a request.
    acked: u64,
    next: u64,
    sent: u64,
    assigned: u64,
    /// Where each unanswered read or atomic request ends. A read that is asked for again keeps its
    /// end, since the responder knows it by that.
    rd_atomic_ends: VecDeque<u64>,
    /// The end of the last read whose response the peer may lend. No later message goes before it
    /// is answered: the peer could see that message and end, and take the response with it.
    lent_read_end: u64,
    /// The requester has a share of a congestion window while the medium loses packets.
    share: Option<WindowShare>,
    /// On UC, this is the first packet that may still lie in the peer's socket.
    credited: u64,
    /// The last UC burst has asked the peer to say when it has taken the packets.
    awaits_credit: bool,
    retry: RetryState,
    shedding: Shedding,
    batching: Batching,
    pacer: Option<Box<Pacer>>,
    /// The oldest WQE completes with this status when the send queue is flushed.
    first_error: Option<Status>,
    deadline: Option<Duration>,
    /// The queue refused the latest burst because it is still resolving the route.
    is_unresolved: bool,
    /// The queue will have read all bursts of this requester when `TxCounts::completed` is this.
    pending_tx: Option<u64>,
    /// Completions that wait for the queue, each with the value that `pending_tx` had for it.
    withheld: VecDeque<(u64, Completion)>,
}

impl Requester {
    pub fn new(cq: Arc<Cq>) -> Self {
        Self {
            cq,
            sq: Fifo::default(),
            started: 0,
            cursor: 0,
            acked: 0,
            next: 0,
            sent: 0,
            assigned: 0,
            rd_atomic_ends: VecDeque::new(),
            lent_read_end: 0,
            share: None,
            credited: 0,
            awaits_credit: false,
            retry: RetryState::default(),
            shedding: Shedding::default(),
            batching: Batching::default(),
            pacer: None,
            first_error: None,
            deadline: None,
            is_unresolved: false,
            pending_tx: None,
            withheld: VecDeque::new(),
        }
    }

    /// Drops all work, and the completions that the program has not polled.
    pub fn reset(&mut self, qp: &QpContext, common: &mut Common) {
        self.stop(qp, common);
        self.cq.forget(qp.number);
        *self = Self::new(Arc::clone(&self.cq));
    }

    fn set_deadline(&mut self, qp: &QpContext, time: Option<Duration>, common: &mut Common) {
        common.timers.set(qp.number, Timer::Retry, &mut self.deadline, time);
    }

    pub fn set_rate_limit(&mut self, qp: &QpContext, limit: RateLimit, common: &mut Common) {
        self.stop_pacing_timer(qp, common);
        self.pacer = Pacer::new(limit).map(Box::new);
    }

    pub fn stop_pacing_timer(&mut self, qp: &QpContext, common: &mut Common) {
        if let Some(pacer) = &mut self.pacer {
            pacer.stop_timer(qp.number, &mut common.timers);
        }
    }

    /// Stops the timers and leaves the congestion window, since nothing more will be sent.
    pub fn stop(&mut self, qp: &QpContext, common: &mut Common) {
        self.set_deadline(qp, None, common);
        self.stop_pacing_timer(qp, common);
        self.end_batch(qp, common);
        self.leave_window(common);
    }

    /// Takes the queue pair out of the window to its peer.
    pub fn leave_window(&mut self, common: &mut Common) {
        if let Some(share) = self.share.take() {
            share.leave(&mut common.windows);
        }
    }

    /// The PSN that the next request will start with.
    pub fn next_psn(&self, qp: &QpContext) -> Psn {
        qp.send_psn(self.assigned)
    }

    /// Whether a request has started whose completion has not reached the CQ.
    #[inline]
    pub fn has_started_work(&self) -> bool {
        self.started > 0 || !self.withheld.is_empty()
    }

    #[inline]
    pub fn has_output(&self) -> bool {
        self.cursor < self.sq.len()
    }

    #[inline]
    pub fn awaits_ack(&self) -> bool {
        self.acked < self.sent
    }

    /// Tells the requester that it is first at a congestion window which has room.
    pub fn on_window_open(&mut self) {
        if let Some(share) = &mut self.share {
            share.on_window_open();
        }
    }

    /// Whether the send queue takes `request` once `ahead` others have been added to it.
    #[inline(always)]
    pub fn check_send(
        &self,
        qp: &QpContext,
        request: &SendRequest,
        ahead: usize,
    ) -> Result<(), Error> {
        let opcode = &request.opcode;
        let capacity = &qp.init.capacity;
        let ready = !matches!(qp.attributes.state, State::Reset | State::Init | State::Rtr);
        Error::check(ready, "the QP is not ready to send")?;
        let allowed = match (qp.init.qp_type, opcode) {
            (qp_type, Opcode::Datagram { .. }) => qp_type == QpType::Ud,
            (QpType::Ud, _) | (QpType::Uc, Opcode::Send(Extra::Invalidate(_))) => false,
            (qp_type, _) => qp_type.is_reliable() || !opcode.awaits_response(),
        };
        Error::check(allowed, "this type of QP does not have that opcode")?;
        match (&request.data, opcode) {
            (data, Opcode::AtomicWrite(_)) => {
                Error::check(data.len() == 8, "an atomic write has 8 bytes")?
            }
            (data, Opcode::Flush { feth, .. }) => {
                Error::check(feth.is_defined(), "no such placement type or selectivity level")?;
                Error::check(data.len() == 0, "a flush has no data")?
            }
            (Data::Sges(sges), _) => {
                Error::check(
                    sges.len() <= capacity.send_sge as usize,
                    "more entries than max_send_sge",
                )?;
            }
            (Data::Inline(bytes), _) => {
                Error::check(!opcode.scatters(), "a read or an atomic cannot be inline")?;
                Error::check(
                    bytes.len() <= capacity.inline as usize,
                    "more data than max_inline_data",
                )?;
            }
        }
        if self.sq.len() + self.withheld.len() + ahead >= capacity.send_wr as usize {
            return Err(Error::Full("the send queue is full"));
        }
        Ok(())
    }

    /// Allocates room for `count` more requests.
    #[inline(always)]
    pub fn reserve_sends(&mut self, count: usize) -> Result<(), Error> {
        if self.sq.room() < count {
            heap::grow(|| self.sq.try_reserve(count))?;
        }
        Ok(())
    }

    #[inline(always)]
    pub fn post_send(&mut self, qp: &mut QpContext, mut request: SendRequest) -> Result<(), Error> {
        self.check_send(qp, &request, 0)?;
        self.reserve_sends(1)?;
        self.enqueue(qp, &mut request);
        Ok(())
    }

    /// Queues a request that has passed its checks, and for which there is room.
    pub fn enqueue(&mut self, qp: &mut QpContext, request: &mut SendRequest) {
        let len = request.data.len();
        let (len, fits) = match request.opcode {
            Opcode::Atomic(..) => (8, len >= 8),
            Opcode::Datagram { .. } => (len, len <= qp.route.port.active_mtu().bytes() as u64),
            _ => (len, len <= limits::MAX_MESSAGE.into()),
        };
        let failure = if fits { request.injected } else { Some(Status::LocalLength) };
        self.sq.push_back(|| Wqe {
            request: request.take(),
            len: len as u32,
            start: 0,
            end: 0,
            failure,
        });
        if matches!(qp.attributes.state, State::Sqe | State::Error) && !qp.is_unflushed {
            self.flush_sends(qp);
        }
    }
}
