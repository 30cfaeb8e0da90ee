//! Memory shared between processes.
//!
//! It is always a memfd whose size is sealed, so it leaves no file behind, and a peer cannot
//! truncate it to make this process fault.

#![allow(unsafe_code)]

use std::io;
use std::num::NonZeroUsize;
use std::ops::Deref;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use crate::version;
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::mman::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::stat::fstat;
use nix::sys::statfs::{TMPFS_MAGIC, fstatfs};

/// What the side that did not create a page may do with it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Rights {
    /// A store through such a mapping faults.
    Read,
    ReadWrite,
}

/// A mapping of shared memory, seen as atomic words. The first one is the version stamp.
#[derive(Debug)]
pub struct Page {
    base: NonNull<AtomicU64>,
    words: usize,
}

// SAFETY: the mapping belongs to no thread, and is reached only as atomics.
unsafe impl Send for Page {}
// SAFETY: the mapping is reached only as atomics, which threads may share.
unsafe impl Sync for Page {}

/// Whether a descriptor is shared memory on which no access can fault. Huge pages are not: their
/// owner can punch a hole that the kernel has no page to fill. The seals are checked first, since
/// that never reaches the file's own file system, which its sender may serve and never answer.
pub fn is_sealed_memory(fd: BorrowedFd) -> bool {
    fcntl(fd, FcntlArg::F_GET_SEALS).is_ok_and(|seals| seals & libc::F_SEAL_SHRINK != 0)
        && fstatfs(fd).is_ok_and(|system| system.filesystem_type() == TMPFS_MAGIC)
}

impl Page {
    /// Fails if the process may not make a page of this size. The kernel would end it by SIGXFSZ.
    pub fn check_size_limit(words: usize) -> io::Result<()> {
        if words as u64 * 8 <= getrlimit(Resource::RLIMIT_FSIZE)?.0 {
            return Ok(());
        }
        let reason = format!("`ulimit -f` forbids a shared page of {} KiB", words.div_ceil(128));
        Err(io::Error::new(io::ErrorKind::FileTooLarge, reason))
    }

    /// Whether the address space has room for so many words now.
    pub fn has_room(words: usize) -> bool {
        let Some(len) = NonZeroUsize::new(words * 8) else { return true };
        // SAFETY: the kernel chooses the address, and nothing uses it before it is unmapped.
        unsafe {
            let room = mmap_anonymous(None, len, ProtFlags::PROT_NONE, MapFlags::MAP_PRIVATE);
            room.and_then(|room| munmap(room, len.get())).is_ok()
        }
    }

    /// Makes a stamped page, otherwise zero, and the file descriptor to hand to `others`.
    pub fn create(name: &str, words: usize, others: Rights) -> io::Result<(Self, OwnedFd)> {
        Self::check_size_limit(words)?;
        let fd = memfd_create(name, MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING)?;
        nix::unistd::ftruncate(&fd, (words * 8) as libc::off_t)?;
        let page = Self::map(fd.as_fd(), words, Rights::ReadWrite)?;
        let mut seals = SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SEAL;
        if others == Rights::Read {
            seals |= SealFlag::from_bits_retain(libc::F_SEAL_FUTURE_WRITE);
        }
        fcntl(&fd, FcntlArg::F_ADD_SEALS(seals))?;
        version::stamp_page(&page);
        Ok((page, fd))
    }

    /// Maps a peer's page, once its seals, version and size have been checked.
    pub fn open(fd: BorrowedFd, words: usize, rights: Rights) -> io::Result<Self> {
        if !is_sealed_memory(fd) {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "a shared page is not sealed"));
        }
        let found = usize::try_from(fstat(fd)?.st_size / 8).unwrap_or(usize::MAX);
        let page = Self::map(fd, found.min(words), rights)?;
        version::check_page(&page, words)
            .map_err(|mismatch| io::Error::new(io::ErrorKind::InvalidData, mismatch))?;
        Ok(page)
    }

    /// Shows a peer's read-only page in the place of this one, at once for all threads.
    pub fn replace(&self, fd: BorrowedFd) -> io::Result<()> {
        drop(Self::open(fd, self.words, Rights::Read)?);
        let len = NonZeroUsize::new(self.words * 8).ok_or(io::ErrorKind::InvalidData)?;
        let flags = MapFlags::MAP_SHARED | MapFlags::MAP_FIXED;
        // SAFETY: the range is this mapping, and the file has just been found to cover it for good.
        // To a reader it is as if the peer had stored new values.
        unsafe { mmap(Some(self.base.addr()), len, ProtFlags::PROT_READ, flags, fd, 0) }?;
        Ok(())
    }

    /// As [`Self::replace`], with zeros that are this process's own to change. It needs no file.
    pub fn blank(&self) -> io::Result<()> {
        let len = NonZeroUsize::new(self.words * 8).ok_or(io::ErrorKind::InvalidData)?;
        let protection = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        let flags = MapFlags::MAP_PRIVATE | MapFlags::MAP_FIXED;
        // SAFETY: the range is this mapping. To a reader it is as if the peer had stored zeros.
        unsafe { mmap_anonymous(Some(self.base.addr()), len, protection, flags) }?;
        Ok(())
    }

    fn map(fd: BorrowedFd, words: usize, rights: Rights) -> io::Result<Self> {
        let len = NonZeroUsize::new(words * 8).ok_or(io::ErrorKind::InvalidData)?;
        let protection = match rights {
            Rights::Read => ProtFlags::PROT_READ,
            Rights::ReadWrite => ProtFlags::PROT_READ | ProtFlags::PROT_WRITE,
        };
        // SAFETY: the kernel chooses the address, so no existing memory is affected.
        let base = unsafe { mmap(None, len, protection, MapFlags::MAP_SHARED, fd, 0) }?;
        Ok(Self { base: base.cast(), words })
    }
}

/// Some words of a page, found once so that the data path reaches them with one load.
#[derive(Debug, Clone)]
pub struct Part<const N: usize> {
    page: Arc<Page>,
    words: NonNull<[AtomicU64; N]>,
}

// SAFETY: it stands for a shared reference to atomics.
unsafe impl<const N: usize> Send for Part<N> {}
// SAFETY: it stands for a shared reference to atomics.
unsafe impl<const N: usize> Sync for Part<N> {}

impl<const N: usize> Part<N> {
    pub fn new(page: Arc<Page>, find: impl FnOnce(&[AtomicU64]) -> &[AtomicU64; N]) -> Self {
        Self { words: find(&page).into(), page }
    }

    #[inline(always)]
    pub fn page(&self) -> &Page {
        &self.page
    }

    #[inline(always)]
    pub fn words(&self) -> &[AtomicU64; N] {
        // SAFETY: the words live as long as the mapping, which `page` keeps.
        unsafe { self.words.as_ref() }
    }
}

impl Deref for Page {
    type Target = [AtomicU64];

    #[inline]
    fn deref(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is page-aligned, lives as long as `self` and lies inside a file that
        // cannot shrink. Any bits make a valid atomic, and others may change one at any time.
        unsafe { std::slice::from_raw_parts(self.base.as_ptr(), self.words) }
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `map` made, and no borrow of it outlives `self`.
        let _ = unsafe { munmap(self.base.cast(), self.words * 8) };
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::Ordering::Relaxed;

    use super::*;

    #[test]
    fn a_read_only_page_cannot_be_written_or_truncated_by_its_reader() {
        let (page, fd) = Page::create("test", 4, Rights::Read).unwrap();
        page[3].store(7, Relaxed);
        assert_eq!(Page::open(fd.as_fd(), 4, Rights::Read).unwrap()[3].load(Relaxed), 7);
        assert!(Page::open(fd.as_fd(), 4, Rights::ReadWrite).is_err());
        assert!(nix::unistd::ftruncate(&fd, 0).is_err());
    }

    #[test]
    fn a_page_of_another_version_is_refused_by_name() {
        let (page, fd) = Page::create("test", 4, Rights::ReadWrite).unwrap();
        page[0].store(version::STAMP & 0xffff_ffff | 99 << 32, Relaxed);
        let error = Page::open(fd.as_fd(), 8, Rights::Read).unwrap_err();
        assert!(error.to_string().contains("protocol version 99"), "{error}");
    }
}
