//! The objects of a context that only a listing looks for, and how many others depend on each.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use nix::errno::Errno;

use super::object::{Users, WeakUsers, make_room};
use crate::process::fork::{Origin, lock};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Counted {
    Pd {
        number: u64,
    },
    Cq {
        handle: u32,
    },
    /// QPs know an SRQ by the address of its queue.
    Srq {
        handle: u32,
        pd: u64,
        queue: usize,
    },
}

#[derive(Default)]
pub struct Census(Mutex<HashMap<Counted, WeakUsers>>);

/// Keeps an object in its context's census.
pub struct Entry {
    census: Arc<Census>,
    object: Counted,
    origin: Origin,
}

impl Census {
    pub fn enter(self: &Arc<Self>, object: Counted, users: &Users) -> Result<Entry, Errno> {
        let mut objects = lock(&self.0);
        make_room(&mut objects)?;
        objects.insert(object, users.downgrade());
        Ok(Entry { census: self.clone(), object, origin: Origin::here() })
    }

    /// Gives each object with the number of its users.
    pub fn take(&self) -> HashMap<Counted, u64> {
        lock(&self.0).iter().map(|(object, users)| (*object, users.count())).collect()
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        // Another thread of the parent may have held the lock at the fork.
        if !self.origin.is_inherited() {
            lock(&self.census.0).remove(&self.object);
        }
    }
}
