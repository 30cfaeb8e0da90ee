//! The engine's loops, compiled for each type of queue.
//!
//! A post or a poll makes one indirect call to get here, and everything below that is inlined.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use uhca_drivers::capture::Capture;
use uhca_drivers::faults::Faults;
use uhca_engine::{Caller, Engine, Error, SendRequest};
use uhca_hal::{Arrival, LocalPeers, Queue};
use uhca_ipc::location::capture_file;
use uhca_pages::shared::Page;
use uhca_wire::{Operation, Qpn};

/// What one round of receiving came upon.
#[derive(Debug, Clone, Copy, Default)]
pub struct Activity {
    pub any: bool,
    /// There were requests that the program never sees, and so will not poll for.
    pub one_sided: bool,
    /// How long a round that finds nothing takes, in units of one with a few peers.
    pub cost: u32,
    /// Whether the queue has a deadline.
    pub is_timed: bool,
}

pub trait Pipeline: Send {
    fn receive(&mut self, engine: &mut Engine) -> Activity;
    /// Returns the queue's deadline.
    fn transmit(&mut self, engine: &mut Engine, caller: Caller) -> Option<Duration>;
    /// Posts one request, and then does as `transmit` does.
    fn post(
        &mut self,
        engine: &mut Engine,
        qp: Qpn,
        request: &mut SendRequest,
        caller: Caller,
    ) -> Result<Option<Duration>, Error>;
    fn expire(&mut self, engine: &mut Engine);
    fn arm(&mut self, wake: bool);
    fn woken(&mut self, token: u32);
    fn mark_backlog(&mut self);
    fn has_backlog(&self) -> bool;
    fn local_peers(&mut self) -> Option<&mut dyn LocalPeers>;
    /// Sends at once what injected faults are delaying for a QP that ends.
    fn release_delayed(&mut self, source: Qpn);
    fn share_port_clocks(&mut self, page: Arc<Page>);
    /// The driver's own queue, without the wrappers.
    fn queue(&mut self) -> &mut dyn Any;
}

/// Gives any queue packet faults and capture.
pub fn wrap(queue: impl Queue + Send + 'static) -> Box<dyn Pipeline> {
    Box::new(Faults::new(Capture::new(queue, capture_file().as_deref()), super::now))
}

impl<Q: Queue + Send + 'static> Pipeline for Faults<Capture<Q>> {
    fn receive(&mut self, engine: &mut Engine) -> Activity {
        let mut one_sided = false;
        // An attribute can stand on a closure only where that is an argument.
        let mut deliver = std::convert::identity(
            #[inline(always)]
            |arrival: &Arrival| {
                let operation = &arrival.header.operation;
                one_sided |= !operation.is_response()
                    && !matches!(operation, Operation::Send { .. } | Operation::Datagram { .. });
                engine.receive(arrival);
            },
        );
        let any = Queue::receive(self, &mut deliver);
        if Queue::local_peers(self).is_some_and(|peers| peers.has_departed()) {
            engine.read_receipts(self);
            if let Some(peers) = Queue::local_peers(self) {
                peers.forget_departed();
            }
        }
        let peers = Queue::local_peers(self).map_or(0, |peers| peers.count());
        Activity { any, one_sided, cost: 1 + peers as u32 / 4, is_timed: self.deadline().is_some() }
    }

    fn transmit(&mut self, engine: &mut Engine, caller: Caller) -> Option<Duration> {
        engine.transmit(caller, self);
        self.deadline()
    }

    fn post(
        &mut self,
        engine: &mut Engine,
        qp: Qpn,
        request: &mut SendRequest,
        caller: Caller,
    ) -> Result<Option<Duration>, Error> {
        engine.post_and_send(qp, request, caller, self)?;
        Ok(self.deadline())
    }

    fn expire(&mut self, engine: &mut Engine) {
        engine.expire(self);
    }

    fn arm(&mut self, wake: bool) {
        Queue::arm(self, wake);
    }

    fn woken(&mut self, token: u32) {
        Queue::woken(self, token);
    }

    fn mark_backlog(&mut self) {
        Queue::mark_backlog(self);
    }

    fn has_backlog(&self) -> bool {
        Queue::has_backlog(self)
    }

    fn local_peers(&mut self) -> Option<&mut dyn LocalPeers> {
        Queue::local_peers(self)
    }

    fn release_delayed(&mut self, source: Qpn) {
        Faults::release_delayed(self, source);
    }

    fn share_port_clocks(&mut self, page: Arc<Page>) {
        Faults::share_port_clocks(self, page);
    }

    fn queue(&mut self) -> &mut dyn Any {
        self.inner_mut().inner_mut()
    }
}
