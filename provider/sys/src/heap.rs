//! Running out of memory without ending the process.
//!
//! Rust aborts when an allocation fails. So the tables whose size the program chooses grow through
//! [`grow`], and the small allocations fall back on a reserve, which lets the call under way end.
//! From then on [`is_short`] refuses new objects, until `malloc` has room again.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::UnsafeCell;
use std::collections::TryReserveError;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// Memory is no longer short once `malloc` can give this many bytes.
const AMPLE: usize = 256 * 1024;
const ALIGN: usize = 256;
/// glibc may give a block of this size a mapping of its own, once it has added its header.
const LEAST_MAPPED: usize = 127 * 1024;

static HAS_FAILED: AtomicBool = AtomicBool::new(false);
static SMALL: Slots<256, 1024> = Slots::new();
static MEDIUM: Slots<4096, 128> = Slots::new();
static LARGE: Slots<{ 128 * 1024 }, 8> = Slots::new();

/// Part of the reserve. It has no lock for a fork to copy, and costs no memory until it is used.
#[repr(C, align(256))]
struct Slots<const SIZE: usize, const COUNT: usize> {
    bytes: UnsafeCell<[[u8; SIZE]; COUNT]>,
    taken: [AtomicBool; COUNT],
}

// SAFETY: a slot's bytes belong to whoever has set its flag.
unsafe impl<const SIZE: usize, const COUNT: usize> Sync for Slots<SIZE, COUNT> {}

impl<const SIZE: usize, const COUNT: usize> Slots<SIZE, COUNT> {
    const fn new() -> Self {
        let taken = [const { AtomicBool::new(false) }; COUNT];
        Self { bytes: UnsafeCell::new([[0; SIZE]; COUNT]), taken }
    }

    fn take(&self, layout: Layout) -> Option<*mut u8> {
        let mut flags =
            (layout.size() <= SIZE && layout.align() <= ALIGN).then(|| self.taken.iter())?;
        let index = flags.position(|taken| !taken.swap(true, Acquire))?;
        Some(self.bytes.get().cast::<u8>().wrapping_add(index * SIZE))
    }

    #[inline]
    fn flag_of(&self, block: *mut u8) -> Option<&AtomicBool> {
        self.taken.get(block.addr().wrapping_sub(self.bytes.get().addr()) / SIZE)
    }
}

#[cold]
fn from_reserve(layout: Layout) -> *mut u8 {
    HAS_FAILED.store(true, Relaxed);
    let slot = SMALL.take(layout).or_else(|| MEDIUM.take(layout)).or_else(|| LARGE.take(layout));
    slot.unwrap_or(std::ptr::null_mut())
}

#[inline]
fn flag_of(block: *mut u8) -> Option<&'static AtomicBool> {
    SMALL.flag_of(block).or_else(|| MEDIUM.flag_of(block)).or_else(|| LARGE.flag_of(block))
}

/// The program's `malloc`, with the reserve behind it.
pub struct Heap;

// SAFETY: each block is the system's or a slot of the reserve, which has the size and alignment
// asked for and one holder. Its address tells which.
unsafe impl GlobalAlloc for Heap {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller keeps `GlobalAlloc`'s rule that the layout is not empty.
        let block = unsafe { System.alloc(layout) };
        if block.is_null() { from_reserve(layout) } else { block }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller gives a layout that is not empty, and a slot has room for the layout.
        unsafe {
            let mut block = System.alloc_zeroed(layout);
            if block.is_null() {
                block = from_reserve(layout);
                if !block.is_null() {
                    block.write_bytes(0, layout.size());
                }
            }
            block
        }
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        match flag_of(block) {
            Some(taken) => taken.store(false, Release),
            // SAFETY: the block is the system's, which has it from `malloc` or one of its kin.
            None if layout.size() >= LEAST_MAPPED => unsafe { free_large(block.cast()) },
            // SAFETY: the block is the system's.
            None => unsafe { System.dealloc(block, layout) },
        }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller gives a block of this allocator with its layout, and a valid size. A
        // failed `realloc` leaves the block as it was.
        unsafe {
            if flag_of(block).is_none() {
                let grown = System.realloc(block, layout, size);
                if !grown.is_null() {
                    return grown;
                }
            }
            let moved = self.alloc(Layout::from_size_align_unchecked(size, layout.align()));
            if !moved.is_null() {
                moved.copy_from_nonoverlapping(block, size.min(layout.size()));
                self.dealloc(block, layout);
            }
            moved
        }
    }
}

/// When glibc frees a mapped block, it takes all smaller ones from the heap from then on. `free` would
/// then no longer unmap the program's buffers, which hides a stale registration. So it is shrunk first.
///
/// # Safety
/// `block` must be from `malloc`, and not be used again.
#[cold]
unsafe fn free_large(block: *mut libc::c_void) {
    // SAFETY: the caller gives the block up. A failed `realloc` leaves it as it was.
    unsafe {
        let shrunk = std::hint::black_box(libc::realloc(block, 1));
        libc::free(if shrunk.is_null() { block } else { shrunk });
    }
}

/// Whether an allocation has failed, and there is still little to be had.
#[inline]
pub fn is_short() -> bool {
    HAS_FAILED.load(Relaxed) && !has_recovered()
}

#[cold]
fn has_recovered() -> bool {
    let is_ample = has_room(AMPLE);
    HAS_FAILED.store(!is_ample, Relaxed);
    is_ample
}

/// Whether `malloc` has that many bytes now.
pub fn has_room(len: usize) -> bool {
    // SAFETY: the block is freed unused.
    unsafe {
        let block = std::hint::black_box(libc::malloc(len));
        if !block.is_null() {
            free_large(block);
        }
        !block.is_null()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("out of memory")]
pub struct OutOfMemory;

/// Runs a collection's `try_reserve`, unless that would eat into the reserve.
#[cold]
pub fn grow(reserve: impl FnOnce() -> Result<(), TryReserveError>) -> Result<(), OutOfMemory> {
    if is_short() { Err(OutOfMemory) } else { reserve().map_err(|_| OutOfMemory) }
}

/// A buffer whose pages cost no memory until they are written.
pub fn zeroed(len: usize) -> Result<Vec<u8>, OutOfMemory> {
    let layout = Layout::array::<u8>(len.max(1)).map_err(|_| OutOfMemory)?;
    // SAFETY: the layout is not empty, and is that of a vector of this capacity.
    unsafe {
        let block = std::ptr::NonNull::new(std::alloc::alloc_zeroed(layout)).ok_or(OutOfMemory)?;
        Ok(Vec::from_raw_parts(block.as_ptr(), len, layout.size()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slot_has_one_holder_and_keeps_its_bytes_when_it_grows() {
        let layout = Layout::new::<[u8; 100_000]>();
        let slots: Vec<_> = (0..8).map(|_| from_reserve(layout)).collect();
        assert!(slots.windows(2).all(|pair| pair[1].addr() - pair[0].addr() >= layout.size()));
        assert!(from_reserve(layout).is_null());
        // SAFETY: the slots are this test's, and have that layout.
        unsafe {
            slots[3].write_bytes(7, layout.size());
            let grown = Heap.realloc(slots[3], layout, 200_000);
            assert!(flag_of(grown).is_none() && grown.add(99_999).read() == 7);
            Heap.dealloc(grown, Layout::new::<[u8; 200_000]>());
        }
        assert_eq!(from_reserve(layout), slots[3]);
        assert!(!is_short());
    }
}
