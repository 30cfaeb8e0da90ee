//! Memory regions and windows, and the checks that every access passes.

mod check;
mod numbering;
mod observer;
mod table;

use std::sync::atomic::{AtomicU64, Ordering};

pub(crate) use check::KeyChecker;
pub use observer::{KeyUse, Observer};
pub use table::Keys;
use uhca_hal::{Memory, Registered};

/// A protection domain.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ProtectionDomain(u64);

impl ProtectionDomain {
    /// Makes a domain that differs from all others.
    pub fn unique() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }

    pub fn number(self) -> u64 {
        self.0
    }
}

bitflags::bitflags! {
    /// Numbered as in `enum ibv_access_flags`.
    #[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
    pub struct Access: u32 {
        const LOCAL_WRITE = 1;
        const REMOTE_WRITE = 1 << 1;
        const REMOTE_READ = 1 << 2;
        const REMOTE_ATOMIC = 1 << 3;
        const MW_BIND = 1 << 4;
        const ZERO_BASED = 1 << 5;
        const ON_DEMAND = 1 << 6;
        const FLUSH_GLOBAL = 1 << 8;
        const FLUSH_PERSISTENT = 1 << 9;
    }
}

impl Access {
    /// The rights that only memory with [`Self::LOCAL_WRITE`] can give.
    pub const REMOTE_CHANGE: Self = Self::REMOTE_WRITE.union(Self::REMOTE_ATOMIC);

    pub fn check_for_region(self) -> Result<Self, crate::Error> {
        if self.contains(Self::FLUSH_PERSISTENT) {
            return Err(crate::Error::Unsupported("no memory is persistent"));
        }
        crate::Error::check(
            self.contains(Self::LOCAL_WRITE) || !self.intersects(Self::REMOTE_CHANGE),
            "remote write and remote atomic access need local write access",
        )?;
        Ok(self)
    }
}

/// What a key opens: memory, the address by which requests name its start, and the rights.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Region {
    pub pd: ProtectionDomain,
    pub iova: u64,
    pub memory: Registered,
    pub access: Access,
}

impl Region {
    /// The memory at these addresses, if it lies inside.
    #[inline]
    pub fn slice(&self, address: u64, len: u64) -> Option<Memory<'static>> {
        let offset = usize::try_from(address.checked_sub(self.iova)?).ok()?;
        self.memory.memory().get(offset, usize::try_from(len).ok()?)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum WindowType {
    /// Bound by `ibv_bind_mw`, for all queue pairs of the domain.
    One,
    /// Bound by a work request, for that queue pair alone, until it is invalidated.
    Two,
}

/// A request to bind a window to part of a region.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Bind {
    /// Any key that the window has had.
    pub window: u32,
    /// The low eight bits of its new key.
    pub tag: u8,
    /// The type of window that the verb in use binds.
    pub kind: WindowType,
    pub lkey: u32,
    pub address: u64,
    pub len: u64,
    pub access: Access,
}
