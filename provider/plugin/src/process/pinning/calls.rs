//! What each call that changes the address space means for pinned pages.
//!
//! These functions run inside allocators, so they must not allocate. Each takes the real function
//! first. Its other arguments are those of the program's call, which is all that its safety needs.
//! Addresses are passed as the integers that they are to the kernel.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ops::Range;

use nix::errno::Errno;
use uhca_hal::memory::pin::changes::{self, Preserve, pages};
use uhca_hal::memory::pin::page_size;

use crate::process::boundary::uncancellable;
use crate::process::mappings;

/// Linux 5.18 and 6.13 have added these.
const MADV_DONTNEED_LOCKED: c_int = 24;
const MADV_GUARD_INSTALL: c_int = 102;

/// What stands for failure in the result of a call.
pub trait ReturnValue: Copy + PartialEq {
    const FAILED: Self;
}

impl ReturnValue for c_int {
    const FAILED: Self = -1;
}

impl ReturnValue for usize {
    const FAILED: Self = Self::MAX;
}

/// Runs `work` around `real`, and leaves `errno` as `real` alone would have.
fn around<T: ReturnValue>(
    real: impl FnOnce() -> T,
    work: impl FnOnce(&mut dyn FnMut() -> nix::Result<T>) -> nix::Result<T>,
) -> T {
    let errno = Errno::last_raw();
    let mut real = Some(real);
    let mut call = || match real.take().map(|real| real()) {
        Some(result) if result != T::FAILED => Ok(result),
        _ => Err(Errno::last()),
    };
    let result = work(&mut call);
    Errno::set_raw(result.err().map_or(errno, |failure| failure as c_int));
    result.unwrap_or(T::FAILED)
}

/// # Safety
/// `real` must be a call of the program's that gives up the contents of `pages`.
unsafe fn discard<T: ReturnValue>(
    pages: Range<usize>,
    how: Preserve,
    real: impl FnOnce() -> T,
) -> T {
    // SAFETY: the caller promises that the program gives up the contents of `pages`.
    around(real, |call| unsafe { changes::discard(pages, how, call) })
}

pub type Mmap = unsafe extern "C" fn(usize, usize, c_int, c_int, c_int, libc::off_t) -> usize;

pub unsafe fn mmap(
    real: Mmap,
    address: usize,
    len: usize,
    protection: c_int,
    flags: c_int,
    fd: c_int,
    offset: libc::off_t,
) -> usize {
    let replaces = flags & (libc::MAP_FIXED | libc::MAP_FIXED_NOREPLACE) == libc::MAP_FIXED;
    let replaced = if replaces { pages(address, len) } else { 0..0 };
    // SAFETY: the program maps something else over those pages.
    unsafe {
        discard(replaced, Preserve::Move, || real(address, len, protection, flags, fd, offset))
    }
}

pub type Munmap = unsafe extern "C" fn(usize, usize) -> c_int;

pub unsafe fn munmap(real: Munmap, address: usize, len: usize) -> c_int {
    // SAFETY: the program unmaps those pages.
    unsafe { discard(pages(address, len), Preserve::Move, || real(address, len)) }
}

/// On the supported architectures, the variadic argument is passed as a fixed one is.
pub type Mremap = unsafe extern "C" fn(usize, usize, usize, c_int, usize) -> usize;

pub unsafe fn mremap(
    real: Mremap,
    address: usize,
    old_len: usize,
    new_len: usize,
    flags: c_int,
    target: usize,
) -> usize {
    let old = pages(address, old_len);
    let kept = pages(address, old_len.min(new_len));
    let replaced = if flags & libc::MREMAP_FIXED == 0 { 0..0 } else { pages(target, new_len) };
    // SAFETY: the program cuts off the end, and moves the rest over whatever lies at the target.
    unsafe {
        let call = || real(address, old_len, new_len, flags, target);
        let moved = || match flags & libc::MREMAP_MAYMOVE {
            0 => call(),
            _ => around(call, |call| changes::relocate(kept.clone(), call)),
        };
        discard(replaced, Preserve::Move, || discard(kept.end..old.end, Preserve::Move, moved))
    }
}

pub type Madvise = unsafe extern "C" fn(usize, usize, c_int) -> c_int;

pub unsafe fn madvise(real: Madvise, address: usize, len: usize, advice: c_int) -> c_int {
    let mut pages = pages(address, len);
    // SAFETY: these kinds of advice empty the pages, and less advice does no harm.
    unsafe {
        let call = || real(address, len, advice);
        match advice {
            libc::MADV_DONTNEED | MADV_DONTNEED_LOCKED | MADV_GUARD_INSTALL => {
                discard(pages, Preserve::Move, call)
            }
            libc::MADV_REMOVE => discard(pages, Preserve::Copy, call),
            // The kernel never reclaims a pinned page, so the program goes on sharing it.
            libc::MADV_FREE if !pages.is_empty() => loop {
                let pinned = changes::first_pinned(pages.clone()).unwrap_or(pages.end..pages.end);
                let result = real(pages.start, pinned.start - pages.start, advice);
                pages.start = pinned.end;
                if result != 0 || pages.is_empty() {
                    break result;
                }
            },
            _ => call(),
        }
    }
}

fn protect(address: usize, len: usize, protection: c_int, real: impl FnOnce() -> c_int) -> c_int {
    around(real, |call| changes::protect(pages(address, len), protection, call))
}

pub type Mprotect = unsafe extern "C" fn(usize, usize, c_int) -> c_int;

pub unsafe fn mprotect(real: Mprotect, address: usize, len: usize, protection: c_int) -> c_int {
    // SAFETY: it is the program's call.
    protect(address, len, protection, || unsafe { real(address, len, protection) })
}

pub type PkeyMprotect = unsafe extern "C" fn(usize, usize, c_int, c_int) -> c_int;

/// A key may deny any thread the pages, so pages that have one count as unreadable.
pub unsafe fn pkey_mprotect(
    real: PkeyMprotect,
    address: usize,
    len: usize,
    protection: c_int,
    key: c_int,
) -> c_int {
    let usable = if key > 0 { libc::PROT_NONE } else { protection };
    // SAFETY: it is the program's call.
    protect(address, len, usable, || unsafe { real(address, len, protection, key) })
}

fn program_break() -> usize {
    // SAFETY: with an address of zero, the call changes nothing.
    unsafe { libc::syscall(libc::SYS_brk, 0usize) as usize }
}

/// The pages that go if the heap is to end at `end`.
fn pages_above(end: usize) -> Range<usize> {
    let top = program_break();
    let round = |address: usize| address.next_multiple_of(page_size());
    if end == 0 || end >= top { 0..0 } else { round(end)..round(top) }
}

pub type Brk = unsafe extern "C" fn(usize) -> c_int;

pub unsafe fn brk(real: Brk, end: usize) -> c_int {
    // SAFETY: the program gives up the end of its heap.
    unsafe { discard(pages_above(end), Preserve::Move, || real(end)) }
}

pub type Sbrk = unsafe extern "C" fn(isize) -> usize;

pub unsafe fn sbrk(real: Sbrk, increment: isize) -> usize {
    let end = if increment < 0 { program_break().saturating_add_signed(increment) } else { 0 };
    let lost = if end == 0 { 0..0 } else { pages_above(end) };
    // SAFETY: the program gives up the end of its heap.
    unsafe { discard(lost, Preserve::Move, || real(increment)) }
}

pub type Shmat = unsafe extern "C" fn(c_int, usize, c_int) -> usize;

pub unsafe fn shmat(real: Shmat, id: c_int, address: usize, flags: c_int) -> usize {
    // SAFETY: the structure holds only integers. The program maps the segment over those pages.
    unsafe {
        let mut status: libc::shmid_ds = std::mem::zeroed();
        let replaces =
            flags & libc::SHM_REMAP != 0 && libc::shmctl(id, libc::IPC_STAT, &mut status) == 0;
        let start = address - if flags & libc::SHM_RND == 0 { 0 } else { address % page_size() };
        let replaced = if replaces { pages(start, status.shm_segsz) } else { 0..0 };
        discard(replaced, Preserve::Move, || real(id, address, flags))
    }
}

pub type Shmdt = unsafe extern "C" fn(usize) -> c_int;

/// No allocator calls this, so it may allocate.
pub unsafe fn shmdt(real: Shmdt, address: usize) -> c_int {
    let segment = uncancellable(|| mappings::segment_at(address)).unwrap_or_default();
    // SAFETY: the program detaches those pages.
    unsafe { discard(segment, Preserve::Move, || real(address)) }
}
