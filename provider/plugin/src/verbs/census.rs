//! The objects of a context that only a listing looks for, and how many others depend on each.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use nix::errno::Errno;
use uhca_control::inventory::XrcSrqReport;

use super::object::{Users, WeakUsers, make_room};
use crate::process::callers;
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
        xrc: Option<XrcSrqReport>,
    },
}

pub struct Census {
    /// The key is a serial number: valgrind reports a comparison of two variants for their padding.
    objects: Mutex<HashMap<u64, (Counted, WeakUsers)>>,
    /// Each address handle keeps a clone.
    pub ahs: Users,
    /// The context is not the program's to close: it is librdmacm's, or a parent process's.
    is_context_borrowed: AtomicBool,
    /// librdmacm keeps one PD for each of its contexts.
    librdmacm_pd: Mutex<Option<u64>>,
}

static TELLS_LIBRDMACM_APART: AtomicBool = AtomicBool::new(false);

/// From now on, notes what librdmacm makes for itself. That takes a walk of the stack.
pub fn tell_librdmacm_apart() {
    TELLS_LIBRDMACM_APART.store(true, Ordering::Relaxed);
}

fn is_for_librdmacm() -> bool {
    TELLS_LIBRDMACM_APART.load(Ordering::Relaxed) && callers::include_librdmacm()
}

impl Default for Census {
    /// The census of the context that this thread is opening.
    fn default() -> Self {
        Self {
            objects: Mutex::default(),
            ahs: Users::default(),
            is_context_borrowed: is_for_librdmacm().into(),
            librdmacm_pd: Mutex::default(),
        }
    }
}

/// Keeps an object in its context's census.
pub struct Entry {
    census: Arc<Census>,
    serial: u64,
    origin: Origin,
}

impl Census {
    pub fn enter(self: &Arc<Self>, object: Counted, users: &Users) -> Result<Entry, Errno> {
        if let Counted::Pd { number } = object
            && is_for_librdmacm()
        {
            *lock(&self.librdmacm_pd) = Some(number);
        }
        let mut objects = lock(&self.objects);
        make_room(&mut objects)?;
        static NEXT_SERIAL: AtomicU64 = AtomicU64::new(0);
        let serial = NEXT_SERIAL.fetch_add(1, Ordering::Relaxed);
        objects.insert(serial, (object, users.downgrade()));
        Ok(Entry { census: self.clone(), serial, origin: Origin::here() })
    }

    pub fn mark_context_borrowed(&self) {
        self.is_context_borrowed.store(true, Ordering::Relaxed);
    }

    pub fn is_context_borrowed(&self) -> bool {
        self.is_context_borrowed.load(Ordering::Relaxed)
    }

    pub fn is_librdmacm_pd(&self, number: u64) -> bool {
        *lock(&self.librdmacm_pd) == Some(number)
    }

    /// Gives each object with the number of its users.
    pub fn take(&self) -> HashMap<Counted, u64> {
        lock(&self.objects).values().map(|(object, users)| (*object, users.count())).collect()
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        // Another thread of the parent may have held the lock at the fork.
        if !self.origin.is_inherited() {
            lock(&self.census.objects).remove(&self.serial);
        }
    }
}
