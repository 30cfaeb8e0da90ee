//! The managers' queries that a subnet administrator has yet to answer.

use std::collections::{HashMap, VecDeque};

use uhca_cm::Question;
use uhca_pages::device::{DeviceId, DevicePort};
use uhca_subnet::umad::SaQuery;
use uhca_wire::mad::Mad;

use super::host::Home;

struct Open {
    /// This is `None` for the manager of the daemon's own host.
    home: Option<Home>,
    device: DeviceId,
    question: Question,
}

#[derive(Default)]
pub struct Questions {
    open: HashMap<u32, Open>,
    last_ticket: u32,
    /// These queries are for the MAD layer to send.
    pub unsent: VecDeque<(Question, DevicePort, Box<SaQuery>)>,
}

impl Questions {
    pub fn ask(
        &mut self,
        home: Option<Home>,
        question: Question,
        from: DevicePort,
        mad: Mad,
        timeout_millis: u32,
    ) {
        let ticket = loop {
            self.last_ticket = self.last_ticket.wrapping_add(1);
            if !self.open.contains_key(&self.last_ticket) {
                break self.last_ticket;
            }
        };
        self.open.insert(ticket, Open { home, device: from.device, question });
        self.unsent.push_back((question, from, Box::new(SaQuery { ticket, mad, timeout_millis })));
    }

    /// Ends a query, and tells whose it was.
    pub fn close(&mut self, ticket: u32) -> Option<(Option<Home>, Question)> {
        self.open.remove(&ticket).map(|open| (open.home, open.question))
    }

    /// No answer comes through a device that has gone.
    pub fn forget_deleted(&mut self, exists: impl Fn(DeviceId) -> bool) {
        self.open.retain(|_, open| exists(open.device));
    }
}
