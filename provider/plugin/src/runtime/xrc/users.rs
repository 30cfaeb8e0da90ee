//! This process's uses of a domain's receive QPs. A QP lasts until no process has any.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard};

use uhca_engine::qp::xrc::Domain;
use uhca_engine::{Error, Listener};
use uhca_pages::directory::Block;
use uhca_wire::Qpn;

use super::locks::QpLocks;
use crate::process::fork::lock;
use crate::runtime::QpError;

/// One `ibv_qp` for a receive QP.
pub struct User {
    /// This is unique in the process.
    pub id: u64,
    pub listener: Listener,
}

struct Uses {
    users: Vec<User>,
    events_seen: u16,
}

pub struct QpUsers {
    pub domain: Domain,
    pub locks: QpLocks,
    /// Whoever takes or lifts the lock on a QP's use holds this.
    used: Mutex<HashMap<Qpn, Uses>>,
}

impl QpUsers {
    pub fn new(domain: Domain, locks: QpLocks) -> Self {
        Self { domain, locks, used: Mutex::default() }
    }

    fn number(&self, index: u32) -> Qpn {
        Qpn::new(self.domain.block.first_qpn() + index)
    }

    pub fn create(&self, user: User) -> Result<Qpn, QpError> {
        let used = lock(&self.used);
        let mut numbers = (0..Block::LEN).map(|_| self.number(self.domain.page().next_index()));
        // Other processes may take turns with this one, so that it has not seen every number.
        let mut all = (0..Block::LEN).map(|index| self.number(index));
        let seize = |qp: &Qpn| !used.contains_key(qp) && self.locks.try_seize(*qp);
        let qp = numbers.find(seize).or_else(|| all.find(seize));
        let qp = qp.ok_or(Error::Full("the XRC domain has 4096 receive QPs"))?;
        self.domain.create_qp(qp);
        self.add_first_user(used, qp, user).map(|()| qp)
    }

    pub fn open(&self, qp: Qpn, user: User) -> Result<(), QpError> {
        let mut used = lock(&self.used);
        if let Some(uses) = used.get_mut(&qp) {
            // The new user must not hear of what came before it.
            self.deliver(qp, uses);
            uses.users.push(user);
            return Ok(());
        }
        if Block::of(qp.get()) != self.domain.block || self.end_if_unused(qp) {
            return Err(NO_SUCH_QP.into());
        }
        self.add_first_user(used, qp, user)
    }

    fn add_first_user(
        &self,
        mut used: MutexGuard<HashMap<Qpn, Uses>>,
        qp: Qpn,
        user: User,
    ) -> Result<(), QpError> {
        self.locks.share(qp).inspect_err(|_| self.locks.release(qp))?;
        if !self.domain.has_qp(qp) {
            self.locks.release(qp);
            return Err(NO_SUCH_QP.into());
        }
        used.insert(qp, Uses { users: vec![user], events_seen: self.domain.event_count(qp) });
        Ok(())
    }

    /// Once this returns, the user gets no further event.
    pub fn close(&self, qp: Qpn, id: u64) {
        let mut used = lock(&self.used);
        let Some(uses) = used.get_mut(&qp) else { return };
        uses.users.retain(|user| user.id != id);
        if uses.users.is_empty() {
            used.remove(&qp);
            // Of two processes that close at once, the later one then finds no lock.
            self.locks.release(qp);
            self.end_if_unused(qp);
        }
    }

    /// Ends a QP that this process does not use, if no other does. Returns whether that is so.
    fn end_if_unused(&self, qp: Qpn) -> bool {
        let is_unused = self.locks.try_seize(qp);
        if is_unused {
            if self.domain.has_qp(qp) {
                self.domain.destroy_qp(qp);
            }
            self.locks.release(qp);
        }
        is_unused
    }

    /// Ends the QPs whose last users have ended without closing them.
    pub fn end_orphans(&self) {
        let used = lock(&self.used);
        for qp in (0..Block::LEN).map(|index| self.number(index)) {
            if self.domain.has_qp(qp) && !used.contains_key(&qp) {
                self.end_if_unused(qp);
            }
        }
    }

    pub fn deliver_events(&self) {
        for (qp, uses) in lock(&self.used).iter_mut() {
            self.deliver(*qp, uses);
        }
    }

    fn deliver(&self, qp: Qpn, uses: &mut Uses) {
        for event in self.domain.take_events(qp, &mut uses.events_seen) {
            for user in &uses.users {
                (user.listener)(event);
            }
        }
    }
}

const NO_SUCH_QP: Error = Error::Invalid("the XRC domain has no receive QP of that number");
