//! The system calls behind pinning.
//!
//! All are made raw. The library's own hooks stand before libc's functions, and so do those of
//! registration caches, which would take a move for the program's.

use std::ffi::c_int;
use std::ops::{Deref, DerefMut, Range};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering};

use nix::errno::Errno;

pub const READ_WRITE: c_int = libc::PROT_READ | libc::PROT_WRITE;

/// Our mappings are asked for in a part of the address space that the kernel reaches last. So they
/// fill no hole that the program is about to map again, or to unmap a second time.
const FAR: Range<usize> = 1 << 45..3 << 44;
/// The kernel moves whole page tables if source and target agree modulo this.
const PAGE_TABLE_SPAN: usize = 2 << 20;
/// The room that a [`MappedVec`] leaves itself to grow in place.
const ROOM_TO_GROW: usize = 1 << 30;

pub fn page_size() -> usize {
    // SAFETY: the call reads a value that the kernel gave at the start of the process.
    unsafe { libc::getauxval(libc::AT_PAGESZ) as usize }
}

/// An address hint for `len` bytes that now lie at `source`.
pub fn far_address(source: usize, len: usize) -> usize {
    static USED: AtomicUsize = AtomicUsize::new(0);
    let room = len.next_multiple_of(PAGE_TABLE_SPAN) + PAGE_TABLE_SPAN;
    FAR.start + USED.fetch_add(room, Ordering::Relaxed) % FAR.len() + source % PAGE_TABLE_SPAN
}

/// # Safety
/// The call must not invalidate any Rust value.
pub unsafe fn call(number: libc::c_long, [a, b, c, d, e]: [usize; 5]) -> nix::Result<usize> {
    // SAFETY: the caller promises that the call invalidates no Rust value.
    Errno::result(unsafe { libc::syscall(number, a, b, c, d, e, 0usize) }).map(|it| it as usize)
}

fn map_at(hint: usize, len: usize) -> nix::Result<usize> {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    // SAFETY: without MAP_FIXED, no existing memory is affected.
    unsafe { call(libc::SYS_mmap, [hint, len, READ_WRITE as usize, flags as usize, usize::MAX]) }
}

/// Makes fresh pages to stand in for `pages`.
pub fn map_like(pages: &Range<usize>) -> nix::Result<usize> {
    map_at(far_address(pages.start, pages.len()), pages.len())
}

/// Maps part of a file, shared, where no child inherits it.
pub fn map_file(fd: c_int, offset: usize, len: usize) -> nix::Result<Range<usize>> {
    let (rights, flags) = (READ_WRITE as usize, libc::MAP_SHARED as usize);
    let hint = far_address(offset, len);
    // SAFETY: without MAP_FIXED no existing memory is affected, and the new mapping is ours.
    unsafe {
        let start = libc::syscall(libc::SYS_mmap, hint, len, rights, flags, fd as usize, offset);
        let pages = Errno::result(start).map(|start| start as usize..start as usize + len)?;
        advise(&pages, libc::MADV_DONTFORK).inspect_err(|_| unmap(pages.clone()))?;
        Ok(pages)
    }
}

/// # Safety
/// Nothing may use the pages any more.
pub unsafe fn unmap(pages: Range<usize>) {
    // SAFETY: the caller promises that nothing uses the pages any more.
    let _ = unsafe { call(libc::SYS_munmap, [pages.start, pages.len(), 0, 0, 0]) };
}

/// Moves `pages` to a new address, and leaves an empty mapping behind. It fails with EFAULT unless
/// they lie in one mapping, and with EINVAL before Linux 5.7, or 5.13 if a file is behind them.
///
/// # Safety
/// The owner of the pages must have given up their contents.
pub unsafe fn move_away(pages: &Range<usize>) -> nix::Result<usize> {
    let flags = (libc::MREMAP_MAYMOVE | libc::MREMAP_DONTUNMAP) as usize;
    let hint = far_address(pages.start, pages.len());
    // SAFETY: the caller promises that the owner has given up the contents. Without MREMAP_FIXED,
    // the target is only a hint.
    unsafe { call(libc::SYS_mremap, [pages.start, pages.len(), pages.len(), flags, hint]) }
}

/// Puts `pages` in the place of what lies at `home`, in one step for all threads.
///
/// # Safety
/// Nothing may be lost with what lies there.
pub unsafe fn move_over(pages: &Range<usize>, home: usize) -> nix::Result<usize> {
    let flags = (libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED) as usize;
    // SAFETY: the caller promises that nothing is lost at `home`.
    unsafe { call(libc::SYS_mremap, [pages.start, pages.len(), pages.len(), flags, home]) }
}

/// Maps fresh pages there if none of the addresses is in use, and says whether it did.
pub fn fill_hole(pages: &Range<usize>) -> bool {
    let Ok(start) = map_at(pages.start, pages.len()) else { return false };
    if start != pages.start {
        // SAFETY: the mapping is new.
        unsafe { unmap(start..start + pages.len()) };
    }
    start == pages.start
}

pub fn is_mapped(pages: &Range<usize>) -> bool {
    // SAFETY: on Linux, this flag only makes the kernel look at the mappings.
    unsafe { call(libc::SYS_msync, [pages.start, pages.len(), libc::MS_ASYNC as usize, 0, 0]) }
        .is_ok()
}

/// Takes only advice that changes no contents.
pub fn advise(pages: &Range<usize>, advice: c_int) -> nix::Result<()> {
    assert!(matches!(advice, libc::MADV_DONTFORK | libc::MADV_POPULATE_READ));
    // SAFETY: neither kind changes any contents.
    unsafe { call(libc::SYS_madvise, [pages.start, pages.len(), advice as usize, 0, 0]) }.map(drop)
}

/// # Safety
/// The descriptor must be the caller's.
pub unsafe fn close(fd: usize) {
    // SAFETY: the caller promises that it owns the descriptor.
    let _ = unsafe { call(libc::SYS_close, [fd, 0, 0, 0, 0]) };
}

/// Whether the program has locked any of the pages. A move would unlock their whole mapping.
pub fn is_locked(pages: &Range<usize>) -> bool {
    let flags = (libc::MS_ASYNC | libc::MS_INVALIDATE) as usize;
    // SAFETY: on Linux, these flags only make the kernel look at the mappings.
    let result = unsafe { call(libc::SYS_msync, [pages.start, pages.len(), flags, 0, 0]) };
    result == Err(Errno::EBUSY)
}

/// # Safety
/// No Rust value may lie in the pages.
pub unsafe fn protect(pages: &Range<usize>, protection: c_int) -> nix::Result<()> {
    // SAFETY: the caller promises that no Rust value lies in the pages.
    unsafe { call(libc::SYS_mprotect, [pages.start, pages.len(), protection as usize, 0, 0]) }
        .map(drop)
}

/// Reads or writes `bytes` at `address` as a debugger does, whatever the rights of the pages.
///
/// # Safety
/// No Rust value may lie at `address`.
pub unsafe fn access_as_debugger(address: usize, bytes: &mut [u8], write: bool) -> bool {
    let path = c"/proc/thread-self/mem".as_ptr().expose_provenance();
    let flags = (libc::O_RDWR | libc::O_CLOEXEC) as usize;
    let number = if write { libc::SYS_pwrite64 } else { libc::SYS_pread64 };
    // SAFETY: the kernel touches `bytes` and the caller's range. The descriptor is ours alone.
    unsafe {
        let Ok(fd) = call(libc::SYS_openat, [libc::AT_FDCWD as usize, path, flags, 0, 0]) else {
            return false;
        };
        let buffer = bytes.as_mut_ptr().expose_provenance();
        let moved = call(number, [fd, buffer, bytes.len(), address, 0]);
        close(fd);
        moved == Ok(bytes.len())
    }
}

/// A vector in a mapping of its own, for code that runs inside the program's `malloc`.
pub struct MappedVec<T: Copy> {
    start: NonNull<T>,
    len: usize,
    bytes: usize,
}

// SAFETY: it owns its elements, as `Vec` does.
unsafe impl<T: Copy + Send> Send for MappedVec<T> {}
// SAFETY: it hands out references only as a slice does.
unsafe impl<T: Copy + Sync> Sync for MappedVec<T> {}

impl<T: Copy> Default for MappedVec<T> {
    fn default() -> Self {
        Self { start: NonNull::dangling(), len: 0, bytes: 0 }
    }
}

impl<T: Copy> MappedVec<T> {
    /// Makes room for `count` more elements.
    pub fn reserve(&mut self, count: usize) -> nix::Result<()> {
        let needed = (self.len + count) * size_of::<T>();
        if needed <= self.bytes {
            return Ok(());
        }
        let bytes = needed.next_power_of_two().max(page_size());
        let address = if self.bytes == 0 {
            map_at(far_address(0, ROOM_TO_GROW), bytes)?
        } else {
            let old = self.start.as_ptr().addr();
            let flags = libc::MREMAP_MAYMOVE as usize;
            // SAFETY: the mapping is this vector's, and nothing borrows from it now.
            unsafe { call(libc::SYS_mremap, [old, self.bytes, bytes, flags, 0]) }?
        };
        self.start =
            NonNull::new(std::ptr::with_exposed_provenance_mut(address)).ok_or(Errno::ENOMEM)?;
        self.bytes = bytes;
        Ok(())
    }

    pub fn push(&mut self, value: T) -> nix::Result<()> {
        self.reserve(1)?;
        // SAFETY: there is room for one more, and a page is aligned for any type.
        unsafe { self.start.add(self.len).write(value) };
        self.len += 1;
        Ok(())
    }

    pub fn pop(&mut self) -> Option<T> {
        let last = *self.last()?;
        self.len -= 1;
        Some(last)
    }

    pub fn clear(&mut self) {
        self.len = 0;
    }
}

impl<T: Copy> Deref for MappedVec<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: so many elements have been written.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl<T: Copy> DerefMut for MappedVec<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: so many elements have been written, and the vector is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

impl<T: Copy> Drop for MappedVec<T> {
    fn drop(&mut self) {
        if self.bytes != 0 {
            let start = self.start.as_ptr().addr();
            // SAFETY: the mapping is this vector's.
            unsafe { unmap(start..start + self.bytes) };
        }
    }
}
