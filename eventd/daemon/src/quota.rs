//! What each ordinary user may hold of what all users need.
//!
//! A user gets at most half of what the others have left. So one user never takes all, and many
//! who each need little are not cut to a fixed part. Root and the daemon's own user are not counted.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use nix::errno::Errno;

use crate::peer::User;
use crate::refusal::{Refusal, Result};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Resource {
    /// The daemon's file descriptors, and so connections and contexts.
    Files,
    Endpoints,
    Blocks,
    CmIds,
    Memberships,
    Notices,
    /// Each relay is a thread.
    Relays,
}

impl Resource {
    fn refusal(self, held: usize) -> Refusal {
        let (errno, name) = match self {
            Self::Files => (Errno::EMFILE, "open files"),
            Self::Endpoints => (Errno::ENOSPC, "endpoints"),
            Self::Blocks => (Errno::ENOSPC, "blocks of QP numbers"),
            Self::CmIds => (Errno::ENOMEM, "connection ids"),
            Self::Memberships => (Errno::ENOMEM, "multicast memberships"),
            Self::Notices => (Errno::EAGAIN, "unread notices"),
            Self::Relays => (Errno::ENOSPC, "relays of RoCE packets"),
        };
        let reason =
            format!("the user has a full share of the daemon's {name} ({held}); end some programs");
        Refusal::new(errno, reason)
    }
}

#[derive(Clone)]
pub struct Quotas(Rc<RefCell<Ledger>>);

struct Ledger {
    files: usize,
    by_all: HashMap<Resource, usize>,
    by_user: HashMap<(u32, Resource), usize>,
}

impl Ledger {
    /// What ordinary users have between them.
    fn pool(&self, resource: Resource) -> usize {
        match resource {
            Resource::Files => self.files,
            // The kernel's longest BPF program can steer so many blocks to their sockets.
            Resource::Endpoints | Resource::Blocks | Resource::Relays => 2040,
            Resource::CmIds => 1 << 18,
            Resource::Memberships => 1 << 17,
            Resource::Notices => 1 << 20,
        }
    }
}

impl Quotas {
    pub fn new(file_limit: u64) -> Self {
        // The rest is for devices, the fabric, and the users who are not counted.
        let files = usize::try_from(file_limit / 4 * 3).unwrap_or(usize::MAX);
        let ledger = Ledger { files, by_all: HashMap::new(), by_user: HashMap::new() };
        Self(Rc::new(RefCell::new(ledger)))
    }

    pub fn account(&self, user: User) -> Account {
        Account((!user.is_admin()).then(|| (self.clone(), user.id())))
    }
}

#[derive(Clone)]
pub struct Account(Option<(Quotas, u32)>);

impl Account {
    pub fn claim(&self, resource: Resource, amount: usize) -> Result<Claim> {
        if let Some((quotas, user)) = &self.0 {
            let mut ledger = quotas.0.borrow_mut();
            let own = ledger.by_user.get(&(*user, resource)).copied().unwrap_or(0);
            let others = ledger.by_all.get(&resource).copied().unwrap_or(0) - own;
            if own + amount > (ledger.pool(resource) - others) / 2 {
                return Err(resource.refusal(own));
            }
            ledger.by_user.insert((*user, resource), own + amount);
            ledger.by_all.insert(resource, others + own + amount);
        }
        Ok(Claim { account: self.clone(), resource, amount })
    }
}

/// A part of a user's share, which is free again when this is dropped.
#[must_use]
pub struct Claim {
    account: Account,
    resource: Resource,
    amount: usize,
}

impl Claim {
    pub fn is_counted(&self) -> bool {
        self.account.0.is_some()
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let Some((quotas, user)) = &self.account.0 else { return };
        let mut ledger = quotas.0.borrow_mut();
        let key = (*user, self.resource);
        ledger.by_all.entry(self.resource).and_modify(|held| *held -= self.amount);
        if *ledger.by_user.entry(key).and_modify(|held| *held -= self.amount).or_default() == 0 {
            ledger.by_user.remove(&key);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_user_gets_half_of_what_is_left_and_gives_it_back() {
        let quotas = Quotas::new(128);
        let take_all = |user| {
            let account = Account(Some((quotas.clone(), user)));
            std::iter::from_fn(|| account.claim(Resource::Files, 1).ok()).collect::<Vec<_>>()
        };
        let held = [1, 2, 3].map(take_all);
        assert_eq!(held.each_ref().map(Vec::len), [48, 24, 12]);
        assert!(take_all(1).is_empty());
        assert!(Account(None).claim(Resource::Files, 1000).is_ok());
        drop(held);
        assert!(quotas.0.borrow().by_user.is_empty());
        assert_eq!(take_all(3).len(), 48);
    }
}
