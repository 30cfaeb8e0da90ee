//! All keys of a process. The upper 24 bits of a key find its entry, and all 32 must match.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{OnceLock, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use rustc_hash::FxHashMap;
use uhca_sys::heap;
use uhca_wire::Qpn;

use super::numbering::Numbering;
use super::{Access, Bind, Observer, ProtectionDomain, Region, WindowType};
use crate::{Error, limits};

/// Who may use a key.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum KeyScope {
    /// A region's key serves this side, and any peer in the domain.
    All,
    Peers,
    PeerOf(Qpn),
}

#[derive(Debug)]
struct Binding {
    view: Region,
    scope: KeyScope,
    lkey: u32,
}

#[derive(Debug)]
enum Entry {
    Region { region: Region, windows: u32 },
    Window { kind: WindowType, pd: ProtectionDomain, binding: Option<Binding> },
}

#[derive(Debug, Default)]
struct Table {
    entries: FxHashMap<u32, (u32, Entry)>,
    numbering: Numbering,
    windows: u32,
}

impl Table {
    fn insert(&mut self, entry: Entry) -> Result<u32, Error> {
        heap::grow(|| self.entries.try_reserve(1))?;
        loop {
            let key = self.numbering.next();
            // Programs take 0 and all ones for "no key".
            if !matches!(key >> 8, 0 | 0xff_ffff) && !self.entries.contains_key(&(key >> 8)) {
                self.entries.insert(key >> 8, (key, entry));
                return Ok(key);
            }
        }
    }

    fn get(&self, key: u32) -> Option<&Entry> {
        self.entries.get(&(key >> 8)).filter(|(current, _)| *current == key).map(|(_, entry)| entry)
    }

    /// A region and the count of its windows.
    fn region(&mut self, key: u32) -> Result<(&mut Region, &mut u32), Error> {
        match self.entries.get_mut(&(key >> 8)) {
            Some((current, Entry::Region { region, windows })) if *current == key => {
                Ok((region, windows))
            }
            _ => Err(Error::Invalid("no region has that key")),
        }
    }

    fn region_without_windows(&mut self, key: u32) -> Result<&mut Region, Error> {
        match self.region(key)? {
            (region, 0) => Ok(region),
            _ => Err(Error::Busy("a window is bound to the region")),
        }
    }

    /// Gives a window another key and binding, and keeps the regions' counts right.
    fn rebind(&mut self, key: u32, new: Option<Binding>) {
        let bound_to = new.as_ref().map(|binding| binding.lkey);
        let Some((current, Entry::Window { binding, .. })) = self.entries.get_mut(&(key >> 8))
        else {
            return;
        };
        *current = key;
        let left = std::mem::replace(binding, new).map(|binding| binding.lkey);
        for (lkey, change) in [(bound_to, 1), (left, -1)] {
            if let Some((_, windows)) = lkey.and_then(|lkey| self.region(lkey).ok()) {
                *windows = windows.saturating_add_signed(change);
            }
        }
    }
}

/// The key table. Engines keep copies of entries until the table's epoch changes, so once a key is
/// removed or changed, the old entry is out of use as soon as each engine's current call returns.
#[derive(Debug, Default)]
pub struct Keys {
    table: RwLock<Table>,
    epoch: AtomicU64,
    pub(super) observer: OnceLock<Box<dyn Observer>>,
}

fn check_region(region: &Region) -> Result<(), Error> {
    region.access.check_for_region()?;
    let last = region.iova.checked_add((region.memory.memory().len() as u64).saturating_sub(1));
    Error::check(last.is_some(), "the region's addresses wrap around")
}

impl Keys {
    fn read(&self) -> RwLockReadGuard<'_, Table> {
        self.table.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn write(&self) -> RwLockWriteGuard<'_, Table> {
        self.table.write().unwrap_or_else(PoisonError::into_inner)
    }

    /// Locks the table for a change that may take a right away, which ends the epoch.
    fn write_new_epoch(&self) -> RwLockWriteGuard<'_, Table> {
        let table = self.write();
        self.epoch.fetch_add(1, Ordering::Release);
        table
    }

    #[inline]
    pub(super) fn epoch(&self) -> u64 {
        self.epoch.load(Ordering::Acquire)
    }

    /// Sets the observer, unless there is one. It must come before the first key is used.
    pub fn observe(&self, make: impl FnOnce() -> Box<dyn Observer>) {
        self.observer.get_or_init(make);
    }

    pub(super) fn find(&self, key: u32) -> Option<(Region, KeyScope)> {
        match self.read().get(key)? {
            Entry::Region { region, .. } => Some((*region, KeyScope::All)),
            Entry::Window { binding, .. } => {
                binding.as_ref().map(|bound| (bound.view, bound.scope))
            }
        }
    }

    /// Returns the region's key, which serves as L_Key and R_Key.
    pub fn register(&self, region: Region) -> Result<u32, Error> {
        check_region(&region)?;
        let mut table = self.write();
        if table.entries.len() as u32 - table.windows >= limits::MAX_KEYS {
            return Err(Error::Full("max_mr regions are registered"));
        }
        table.insert(Entry::Region { region, windows: 0 })
    }

    pub fn region(&self, key: u32) -> Option<Region> {
        self.find(key).filter(|(_, scope)| *scope == KeyScope::All).map(|(region, _)| region)
    }

    /// Changes what a region's key opens.
    pub fn replace(&self, key: u32, region: Region) -> Result<(), Error> {
        check_region(&region)?;
        *self.write_new_epoch().region_without_windows(key)? = region;
        Ok(())
    }

    pub fn deregister(&self, key: u32) -> Result<(), Error> {
        let mut table = self.write_new_epoch();
        table.region_without_windows(key)?;
        table.entries.remove(&(key >> 8));
        Ok(())
    }

    /// Returns the first key of a window that is not bound.
    pub fn add_window(&self, pd: ProtectionDomain, kind: WindowType) -> Result<u32, Error> {
        let mut table = self.write();
        if table.windows >= limits::MAX_KEYS {
            return Err(Error::Full("max_mw windows are allocated"));
        }
        let key = table.insert(Entry::Window { kind, pd, binding: None })?;
        table.windows += 1;
        Ok(key)
    }

    /// `key` is any key that the window has had.
    pub fn remove_window(&self, key: u32) {
        let mut table = self.write_new_epoch();
        if let Some((_, Entry::Window { .. })) = table.entries.get(&(key >> 8)) {
            table.rebind(key, None);
            table.entries.remove(&(key >> 8));
            table.windows -= 1;
        }
    }

    /// Carries out a bind that was posted to `qp`.
    pub(crate) fn bind(&self, bind: &Bind, pd: ProtectionDomain, qp: Qpn) -> Result<(), Error> {
        let mut table = self.write_new_epoch();
        let Some((_, Entry::Window { kind, pd: own, binding })) =
            table.entries.get(&(bind.window >> 8))
        else {
            return Err(Error::Invalid("the window is gone"));
        };
        Error::check(*kind == bind.kind, "that verb does not bind this type of window")?;
        Error::check(*own == pd, "the window is of another protection domain")?;
        let zero_based = bind.access.contains(Access::ZERO_BASED);
        let scope = match kind {
            WindowType::One => {
                Error::check(!zero_based, "a type 1 window cannot be zero-based")?;
                KeyScope::Peers
            }
            WindowType::Two => {
                Error::check(binding.is_none(), "a type 2 window must be invalidated first")?;
                Error::check(bind.len > 0, "a type 2 window cannot be empty")?;
                KeyScope::PeerOf(qp)
            }
        };
        let binding = if bind.len == 0 {
            None
        } else {
            let (region, _) = table.region(bind.lkey)?;
            Error::check(region.pd == pd, "the region is of another protection domain")?;
            let mut needed = Access::MW_BIND;
            needed.set(Access::LOCAL_WRITE, bind.access.intersects(Access::REMOTE_CHANGE));
            Error::check(
                region.access.contains(needed),
                "the region lacks the rights for that window",
            )?;
            let memory = region.slice(bind.address, bind.len).and_then(|it| it.as_registered());
            let memory =
                memory.ok_or(Error::Invalid("the window does not lie inside the region"))?;
            let iova = if zero_based { 0 } else { bind.address };
            let view = Region { pd, iova, memory, access: bind.access };
            Some(Binding { view, scope, lkey: bind.lkey })
        };
        table.rebind(bind.window & !0xff | u32::from(bind.tag), binding);
        Ok(())
    }

    /// Unbinds a type 2 window. A peer may do so only through the queue pair that bound it.
    pub(crate) fn invalidate(
        &self,
        key: u32,
        pd: ProtectionDomain,
        peer_of: Option<Qpn>,
    ) -> Result<(), Error> {
        let mut table = self.write_new_epoch();
        let Some(Entry::Window { kind: WindowType::Two, pd: own, binding }) = table.get(key) else {
            return Err(Error::Invalid("no type 2 window has that key"));
        };
        Error::check(*own == pd, "the window is of another protection domain")?;
        if let (Some(binding), Some(qp)) = (binding, peer_of) {
            Error::check(
                binding.scope == KeyScope::PeerOf(qp),
                "the window is bound to another QP",
            )?;
        }
        table.rebind(key, None);
        Ok(())
    }

    /// The key of a region that holds the range, to name in a report.
    pub(super) fn covering(&self, pd: ProtectionDomain, address: u64, len: u64) -> Option<u32> {
        self.read().entries.values().find_map(|(key, entry)| match entry {
            Entry::Region { region, .. }
                if region.pd == pd && !region.memory.memory().is_null() =>
            {
                region.slice(address, len).map(|_| *key)
            }
            _ => None,
        })
    }

    /// All regions with their keys, in no order.
    pub fn regions(&self) -> Vec<(u32, Region)> {
        let region = |(key, entry): &(u32, Entry)| match entry {
            Entry::Region { region, .. } => Some((*key, *region)),
            Entry::Window { .. } => None,
        };
        self.read().entries.values().filter_map(region).collect()
    }
}
