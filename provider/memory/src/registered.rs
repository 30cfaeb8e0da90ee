//! The memory of a region, which all threads of the data path reach.

use crate::pin::Pin;
use crate::{Backing, Memory};

/// A range that the application owns. It holds no Rust value, and may change at any time, as a
/// buffer does under DMA.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Registered(pub(super) Memory<'static>);

// SAFETY: it has no lender. Either `new` has been promised that the range holds no Rust value, or
// `leak` has left all copies to the kernel, or it is `null`.
unsafe impl Send for Registered {}
// SAFETY: it is a plain value, and a reference gives no more than a copy does.
unsafe impl Sync for Registered {}

impl Registered {
    /// # Safety
    ///
    /// The range must not wrap or hold any Rust value. Whenever it is accessed other than through
    /// [`Self::guarded`], it must be mapped readable, and writable if `writable` is set. If it is
    /// [`Self::pinned`], that must hold only at first, provided that
    /// [`pin::changes`](crate::pin::changes) sees all that happens to it.
    pub unsafe fn new(address: usize, len: usize, writable: bool) -> Self {
        Self(Memory { registered: true, ..Memory::new(address, len, writable) })
    }

    /// Zeroed, guarded memory that is never freed, for simulations.
    pub fn leak(len: usize) -> Self {
        Self(Memory { registered: true, ..Memory::leak(len).guarded() })
    }

    /// The longest range there is, which reads as zeros and discards what is written.
    pub fn null() -> Self {
        // The guard keeps it from every path that copies by address.
        let all = Memory::new(0, usize::MAX, true).guarded();
        Self(Memory { registered: true, backing: Backing::Null, ..all })
    }

    /// The same bytes, followed wherever their pages go. `pin` covers them, and outlives their use.
    pub fn pinned(self, pin: &Pin) -> Self {
        Self(Memory { pin: Some(pin.id), ..self.0 })
    }

    /// See [`Memory::guarded`].
    pub fn guarded(self) -> Self {
        Self(self.0.guarded())
    }

    #[inline(always)]
    pub fn memory(&self) -> Memory<'static> {
        self.0
    }
}

impl Memory<'_> {
    /// These bytes for any thread and for later, if they are part of a region.
    pub fn as_registered(&self) -> Option<Registered> {
        let plain = Memory::new(self.address, self.len, self.writable);
        let Self { guarded, backing, pin, .. } = *self;
        let memory = Memory { guarded, backing, pin, registered: true, ..plain };
        self.registered.then_some(Registered(memory))
    }
}
