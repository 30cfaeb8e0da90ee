//! Memory that behaves as if it were pinned.
//!
//! A [`Pin`] notes a range of pages. Each call that would take pages from the program, move them or
//! protect them goes through [`changes`], which keeps the pinned ones within reach. Copies look up
//! where the pages are now.
//!
//! Those calls come from inside `malloc` and `free`, which hold their own locks. So **whoever holds
//! the table's lock must not allocate, free, log, or wait for a thread that does**, and never takes
//! the lock a second time.

mod access;
pub mod changes;
mod extents;
mod intervals;
pub(super) mod kernel;
mod lock;
mod page_copy;
mod shared_file;
mod sharing;
mod snapshots;
mod write_hold;

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};
use std::sync::{Arc, Mutex};

pub(super) use self::access::{copy, first_given_up, if_all_in_place, update_word};
pub use self::access::{while_exposing, while_in_place};
pub use self::extents::PinId;
use self::extents::{Extent, Extents};
use self::kernel::MappedVec;
pub use self::kernel::page_size;
use self::lock::StripedLock;
pub use self::shared_file::{NAME as SHARED_FILE_NAME, SharedFile};
use self::sharing::Sharing;
pub use self::sharing::{Shareable, SharedRange, share};
use uhca_sys::heap::OutOfMemory;

/// Something through which another process reaches this one's memory by its addresses.
pub trait Exposure: Send + Sync {
    /// Ends all access to `addresses`. It is called under the table's lock.
    fn revoke(&self, addresses: &Range<usize>);
}

#[derive(Clone, Copy)]
struct ExposureRef(NonNull<dyn Exposure>);

// SAFETY: it stands for a shared reference to a value that is `Sync`.
unsafe impl Send for ExposureRef {}
// SAFETY: it stands for a shared reference to a value that is `Sync`.
unsafe impl Sync for ExposureRef {}

#[derive(Default)]
struct Table {
    extents: Extents,
    exposures: MappedVec<ExposureRef>,
    sharing: Sharing,
}

impl Table {
    fn revoke(&self, addresses: &Range<usize>) {
        for exposure in self.exposures.iter() {
            // SAFETY: its `Exposed` keeps it alive, and takes it off the list under the lock.
            unsafe { exposure.0.as_ref() }.revoke(addresses);
        }
    }
}

/// The pins of this process.
#[derive(Default)]
struct Pins {
    table: StripedLock<Table>,
    /// Lets a program without regions pass by the lock.
    is_in_use: AtomicBool,
    /// Held during an access to protected pages.
    forcing: Mutex<()>,
    /// In a forked child, this chains the tables of all ancestors, for a leak checker to find.
    earlier: AtomicPtr<Pins>,
    process_id: u32,
}

static PINS: AtomicPtr<Pins> = AtomicPtr::new(std::ptr::null_mut());

impl Pins {
    #[inline]
    fn get() -> Option<&'static Self> {
        // SAFETY: the pointer is null, or that of a value that is never freed.
        unsafe { PINS.load(Ordering::Acquire).as_ref() }
    }

    fn get_or_create() -> &'static Self {
        /// A child has none of its parent's regions, and the lock may have been held.
        extern "C" fn forget() {
            /// It keeps the parent's table where a leak checker finds it.
            static INHERITED: AtomicPtr<Pins> = AtomicPtr::new(std::ptr::null_mut());
            let pins = PINS.swap(std::ptr::null_mut(), Ordering::Relaxed);
            // SAFETY: the pointer is null, or that of a value that is never freed.
            if let Some(table) = unsafe { pins.as_ref() } {
                table.earlier.store(INHERITED.swap(pins, Ordering::Relaxed), Ordering::Relaxed);
            }
        }
        loop {
            if let Some(pins) = Self::get() {
                return pins;
            }
            // SAFETY: the handler stays mapped, and only stores words.
            unsafe { libc::pthread_atfork(None, None, Some(forget)) };
            // A thread that loses the race leaks its few KiB.
            let fresh = Box::new(Self { process_id: std::process::id(), ..Self::default() });
            let fresh = Box::into_raw(fresh);
            let null = std::ptr::null_mut();
            let _ = PINS.compare_exchange(null, fresh, Ordering::AcqRel, Ordering::Acquire);
        }
    }

    fn is_inherited(&self) -> bool {
        !std::ptr::eq(PINS.load(Ordering::Relaxed), self)
    }
}

/// Gives the id of this process, without a system call once that has a pin.
#[inline]
pub(super) fn process_id() -> u32 {
    Pins::get().map_or_else(std::process::id, |pins| pins.process_id)
}

/// The pages that hold any of the `len` bytes at `address`.
fn pages_of(address: usize, len: usize) -> Option<Range<usize>> {
    let page = page_size();
    Some(address - address % page..address.checked_add(len)?.checked_next_multiple_of(page)?)
}

/// Keeps pages for a region until it is dropped.
pub struct Pin {
    pub(super) id: PinId,
    pages: Range<usize>,
    pins: &'static Pins,
}

impl Pin {
    /// Touches no page, so the time does not grow with `len`.
    pub fn new(address: usize, len: usize) -> Result<Self, OutOfMemory> {
        let pages = pages_of(address, len).ok_or(OutOfMemory)?;
        let pins = Pins::get_or_create();
        let mut table = pins.table.write();
        let id = table.extents.pin(pages.clone()).map_err(|_| OutOfMemory)?;
        pins.is_in_use.store(true, Ordering::Relaxed);
        Ok(Self { id, pages, pins })
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        if self.pins.is_inherited() {
            return;
        }
        let mut table = self.pins.table.write();
        // SAFETY: the mappings are ours, and no extent leads there any more.
        table.extents.unpin(self.id, |pages| unsafe { kernel::unmap(pages) });
        table.unshare(&self.pages, |table, run| {
            let holds_run = |it: &Extent| it.place <= run.start && run.end <= it.places().end;
            table.extents.any(run.clone(), |extent| extent.is_in_place() && holds_run(extent))
        });
        self.pins.is_in_use.store(!table.extents.is_empty(), Ordering::Relaxed);
    }
}

/// An [`Exposure`] that hears of every change to pinned pages until this is dropped.
pub struct Exposed<T> {
    exposure: Arc<T>,
    pins: &'static Pins,
}

impl<T: Exposure + 'static> Exposed<T> {
    pub fn new(exposure: T) -> Result<Self, OutOfMemory> {
        let exposure = Arc::new(exposure);
        let pins = Pins::get_or_create();
        let entry = ExposureRef(NonNull::from(&*exposure as &dyn Exposure));
        let listed = pins.table.write().exposures.push(entry);
        listed.map(|()| Self { exposure, pins }).map_err(|_| OutOfMemory)
    }
}

impl<T> std::ops::Deref for Exposed<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.exposure
    }
}

impl<T> Drop for Exposed<T> {
    fn drop(&mut self) {
        if self.pins.is_inherited() {
            return;
        }
        let exposures = &mut self.pins.table.write().exposures;
        let is_own = |it: &ExposureRef| std::ptr::addr_eq(it.0.as_ptr(), &*self.exposure);
        if let Some(index) = exposures.iter().position(is_own) {
            let last = exposures.len() - 1;
            exposures.swap(index, last);
            exposures.pop();
        }
    }
}
