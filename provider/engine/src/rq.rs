//! Receive queues, a queue pair's own and shared ones.

use uhca_sys::{BiasedMutex, heap};

use crate::fifo::Fifo;
use crate::keys::ProtectionDomain;
use crate::{Error, Event, Listener, RecvRequest, limits};

#[derive(Debug, Default)]
pub(crate) struct RecvQueue {
    pub requests: Fifo<RecvRequest>,
    max_wr: u32,
    max_sge: u32,
}

impl RecvQueue {
    pub fn new(max_wr: u32, max_sge: u32) -> Result<Self, Error> {
        Error::check(max_wr <= limits::MAX_QP_WR, "more receive requests than the device's limit")?;
        Error::check(max_sge <= limits::MAX_SGE, "more receive entries than the device's limit")?;
        Ok(Self { requests: Fifo::default(), max_wr, max_sge })
    }

    #[inline(always)]
    pub fn push(&mut self, request: RecvRequest) -> Result<(), Error> {
        Error::check(
            request.sges.len() <= self.max_sge as usize,
            "more entries than the queue takes",
        )?;
        if self.requests.len() >= self.max_wr as usize {
            return Err(Error::Full("the receive queue is full"));
        }
        if self.requests.room() == 0 {
            heap::grow(|| self.requests.try_reserve(1))?;
        }
        self.requests.push_back(|| request);
        Ok(())
    }

    #[inline]
    pub fn take(&mut self) -> Option<RecvRequest> {
        self.requests.pop_front().map(std::mem::take)
    }
}

struct SrqState {
    queue: RecvQueue,
    /// The SRQ limit is zero while it is not armed.
    limit: u32,
}

/// A shared receive queue.
pub struct Srq {
    pub pd: ProtectionDomain,
    shared: BiasedMutex<SrqState>,
    listener: Listener,
}

impl Srq {
    pub fn new(
        pd: ProtectionDomain,
        max_wr: u32,
        max_sge: u32,
        listener: Listener,
    ) -> Result<Self, Error> {
        Error::check(max_wr > 0, "an SRQ holds at least one request")?;
        let shared = SrqState { queue: RecvQueue::new(max_wr, max_sge.max(1))?, limit: 0 };
        Ok(Self { pd, shared: BiasedMutex::new(shared), listener })
    }

    pub fn post(&self, request: RecvRequest) -> Result<(), Error> {
        self.shared.lock().queue.push(request)
    }

    /// The most requests, the most entries in one, and the limit.
    pub fn query(&self) -> (u32, u32, u32) {
        let shared = self.shared.lock();
        (shared.queue.max_wr, shared.queue.max_sge, shared.limit)
    }

    /// Changes the size and the limit, or on an error neither.
    pub fn modify(&self, max_wr: Option<u32>, limit: Option<u32>) -> Result<(), Error> {
        let mut shared = self.shared.lock();
        let max_wr = max_wr.unwrap_or(shared.queue.max_wr);
        let limit = limit.unwrap_or(shared.limit);
        Error::check(
            (1..=limits::MAX_QP_WR).contains(&max_wr),
            "an SRQ holds 1 to max_srq_wr requests",
        )?;
        Error::check(
            shared.queue.requests.len() <= max_wr as usize,
            "the SRQ holds more than that",
        )?;
        Error::check(limit <= max_wr, "the limit is above the SRQ's size")?;
        shared.queue.max_wr = max_wr;
        shared.limit = limit;
        Ok(())
    }

    pub(crate) fn take(&self) -> Option<RecvRequest> {
        let mut shared = self.shared.lock();
        let request = shared.queue.take()?;
        if shared.queue.requests.len() < shared.limit as usize {
            shared.limit = 0;
            (self.listener)(Event::SrqLimitReached);
        }
        Some(request)
    }
}
