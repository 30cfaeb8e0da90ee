//! XRC domains and their SRQs.
//!
//! A receive QP belongs to its domain, and lies in that domain's page. A request goes to the engine
//! that has the SRQ which it names, and that engine answers with a *replica* of the QP. Only one
//! request has the expected PSN, so only one engine at a time carries anything out.

use std::sync::Arc;

use uhca_hal::Port;
use uhca_pages::directory::Block;
use uhca_pages::shared::Page;
use uhca_pages::xrc::{DomainPage, PackedAttributes, Slot, Status};
use uhca_wire::Qpn;

use super::State;
use crate::{Cq, Event, Srq};

/// The events of a receive QP. The page has each as its index here.
const EVENTS: [Event; 7] = [
    Event::QpFatal,
    Event::QpRequestError,
    Event::QpAccessError,
    Event::CommunicationEstablished,
    Event::SendQueueDrained,
    Event::PathMigrated,
    Event::PathMigrationError,
];

/// The receive QPs of a domain, which all its processes share.
#[derive(Clone)]
pub struct Domain {
    /// The numbers of the QPs.
    pub block: Block,
    /// This is a [`DomainPage`].
    pub page: Arc<Page>,
}

impl Domain {
    #[inline]
    pub fn page(&self) -> DomainPage<'_> {
        DomainPage(&self.page)
    }

    #[inline]
    pub(crate) fn slot(&self, qp: Qpn) -> Slot<'_> {
        self.page().slot(qp.get())
    }

    pub fn has_qp(&self, qp: Qpn) -> bool {
        Block::of(qp.get()) == self.block && self.slot(qp).status().state.is_some()
    }

    /// Makes a QP in RESET. The caller keeps all others from making or ending one of this number.
    pub fn create_qp(&self, qp: Qpn) {
        let slot = self.slot(qp);
        let version = slot.stage(&PackedAttributes::default());
        let incarnation = slot.status().incarnation.wrapping_add(1);
        slot.start(incarnation, 0);
        let state = Some(State::Reset as u8);
        slot.update_status(|_| Some(Status { state, incarnation, version, ..Status::default() }));
    }

    /// Ends a QP that has no user left.
    pub fn destroy_qp(&self, qp: Qpn) {
        self.slot(qp).update_status(|status| Some(Status { state: None, ..status }));
        self.page().announce();
    }

    pub(crate) fn raise(&self, qp: Qpn, event: Event) {
        if let Some(code) = EVENTS.iter().position(|known| *known == event) {
            self.slot(qp).push_event(code as u8);
            self.page().announce();
        }
    }

    /// How many events the QP's number has had. A new user starts from here.
    pub fn event_count(&self, qp: Qpn) -> u16 {
        self.slot(qp).event_count()
    }

    /// Gives the QP's events beyond the first `seen`, and counts them in.
    pub fn take_events(&self, qp: Qpn, seen: &mut u16) -> impl Iterator<Item = Event> + use<> {
        self.slot(qp).take_events(seen).filter_map(|code| EVENTS.get(usize::from(code)).copied())
    }
}

/// One engine's part in a domain.
pub struct Member {
    pub domain: Domain,
    /// All ports of the domain's device, in order.
    pub ports: Vec<Port>,
    /// Says whether an SRQ number is that of another engine which is still there.
    pub is_elsewhere: Box<dyn Fn(Qpn) -> bool + Send + Sync>,
}

/// An SRQ as a request names it.
pub struct XrcSrq {
    pub domain: Block,
    pub queue: Arc<Srq>,
    pub cq: Arc<Cq>,
}
