//! What the queue has asked its driver for. It never waits for an answer.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use uhca_control::message::{GroupSender, Recipient};
use uhca_hal::TxError;
use uhca_pages::directory::EndpointId;
use uhca_wire::Gid;

/// A process remembers the members of so many groups.
const MAX_GROUPS: usize = 4096;

/// A question that only the daemon can answer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Lookup {
    /// It is answered with [`Shm::finish_link`](super::Shm::finish_link).
    Link(EndpointId),
    /// It is answered with [`Shm::finish_members`](super::Shm::finish_members).
    Members(Gid, GroupSender),
}

/// Hands a question to the driver, without blocking. Each must get one answer.
pub type Ask = Box<dyn FnMut(Lookup) + Send>;

/// How far a question has come.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Attempt {
    First,
    /// It has failed for now, as when the peer's socket is full. The next burst asks again.
    Deferred,
    Repeated,
    /// The peer has gone, or has a broken doorbell.
    Failed,
}

impl Attempt {
    /// Gives the attempt that a burst starts, if any, and what becomes of the burst meanwhile. After
    /// the first attempt its destination counts as one that has no room, so that it cannot hold up
    /// datagrams to others.
    fn after(latest: Option<Self>) -> (Option<Self>, TxError) {
        match latest {
            None => (Some(Self::First), TxError::Unresolved),
            Some(Self::Deferred) => (Some(Self::Repeated), TxError::Busy),
            Some(Self::First) => (None, TxError::Unresolved),
            Some(Self::Repeated) => (None, TxError::Busy),
            Some(Self::Failed) => (None, TxError::NoRoute),
        }
    }

    fn is_open(self) -> bool {
        matches!(self, Self::First | Self::Repeated)
    }
}

enum Group {
    Unknown(Attempt),
    /// The members hold for this generation of the directory.
    Known(u64, Arc<[Recipient]>),
}

pub(super) struct Lookups {
    ask: Ask,
    links: FxHashMap<EndpointId, Attempt>,
    groups: FxHashMap<(Gid, GroupSender), Group>,
}

impl Lookups {
    pub fn new(ask: Ask) -> Self {
        Self { ask, links: FxHashMap::default(), groups: FxHashMap::default() }
    }

    /// Asks for a link, and says what becomes of a burst meanwhile.
    pub fn want_link(&mut self, to: EndpointId) -> TxError {
        let (attempt, tx_error) = Attempt::after(self.links.get(&to).copied());
        if let Some(attempt) = attempt {
            self.links.insert(to, attempt);
            (self.ask)(Lookup::Link(to));
        }
        tx_error
    }

    pub fn link_made(&mut self, to: EndpointId) {
        self.links.remove(&to);
    }

    pub fn link_failed(&mut self, to: EndpointId, may_pass: bool) {
        self.links.insert(to, if may_pass { Attempt::Deferred } else { Attempt::Failed });
    }

    /// Forgets the attempts that have failed, so that the next burst starts afresh.
    pub fn forget_failures(&mut self) {
        self.links.retain(|_, attempt| attempt.is_open());
        self.groups.retain(|_, group| !matches!(group, Group::Unknown(Attempt::Deferred)));
    }

    pub fn members(
        &mut self,
        group: Gid,
        sender: GroupSender,
        generation: u64,
    ) -> Result<Arc<[Recipient]>, TxError> {
        let latest = match self.groups.get(&(group, sender)) {
            Some(Group::Known(then, members)) if *then == generation => return Ok(members.clone()),
            Some(Group::Unknown(attempt)) => Some(*attempt),
            _ => None,
        };
        let (attempt, tx_error) = Attempt::after(latest);
        if let Some(attempt) = attempt {
            if self.groups.len() >= MAX_GROUPS {
                self.groups.retain(|_, group| matches!(group, Group::Unknown(it) if it.is_open()));
            }
            self.groups.insert((group, sender), Group::Unknown(attempt));
            (self.ask)(Lookup::Members(group, sender));
        }
        Err(tx_error)
    }

    pub fn set_members(
        &mut self,
        group: Gid,
        sender: GroupSender,
        answer: Option<(u64, Vec<Recipient>)>,
    ) {
        let state = match answer {
            Some((generation, members)) => Group::Known(generation, members.into()),
            None => Group::Unknown(Attempt::Deferred),
        };
        self.groups.insert((group, sender), state);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use uhca_pages::device::{DeviceId, DevicePort};

    use super::*;

    fn lookups() -> (Lookups, mpsc::Receiver<Lookup>) {
        let (sender, asked) = mpsc::channel();
        (Lookups::new(Box::new(move |lookup| sender.send(lookup).unwrap())), asked)
    }

    #[test]
    fn a_link_is_asked_for_once_for_each_attempt() {
        let (mut lookups, asked) = lookups();
        let peer = EndpointId(8);
        assert_eq!([(); 2].map(|()| lookups.want_link(peer)), [TxError::Unresolved; 2]);
        lookups.link_failed(peer, true);
        assert_eq!([(); 2].map(|()| lookups.want_link(peer)), [TxError::Busy; 2]);
        lookups.link_failed(peer, false);
        assert_eq!(lookups.want_link(peer), TxError::NoRoute);
        assert_eq!(asked.try_iter().count(), 2);
        lookups.forget_failures();
        assert_eq!(lookups.want_link(peer), TxError::Unresolved);
    }

    #[test]
    fn neither_a_failed_nor_an_outdated_list_of_members_is_used() {
        let (mut lookups, asked) = lookups();
        let port = DevicePort { device: DeviceId(1), number: 1 };
        let (group, sender) = (Gid([0xff; 16]), GroupSender { port, mlid: 0, pkey: 0 });
        for (tx_error, answer) in [
            (TxError::Unresolved, None),
            (TxError::Busy, Some((1, Vec::new()))),
            (TxError::Unresolved, Some((2, Vec::new()))),
        ] {
            assert_eq!(lookups.members(group, sender, 2), Err(tx_error));
            lookups.set_members(group, sender, answer);
        }
        assert!(lookups.members(group, sender, 2).is_ok());
        assert_eq!(asked.try_iter().count(), 3);
    }
}
