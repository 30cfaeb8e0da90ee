//! The library's own mapping of a dma-buf, or of a file that stands in for one.

use std::ffi::c_void;
use std::num::NonZeroUsize;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};
use nix::sys::stat::fstat;
use nix::sys::statfs::{FsType, HUGETLBFS_MAGIC, TMPFS_MAGIC, fstatfs};

use crate::pin::page_size;
use crate::{Backing, Memory, Registered};

const DMA_BUF_MAGIC: FsType = FsType(0x444d_4142);

/// Part of a file, which stays mapped when its descriptor is closed.
#[derive(Debug)]
pub struct FileMapping {
    base: NonNull<c_void>,
    mapped_len: usize,
    memory: Registered,
}

// SAFETY: the mapping belongs to no thread.
unsafe impl Send for FileMapping {}
// SAFETY: a reference gives only a `Registered`, which threads may share.
unsafe impl Sync for FileMapping {}

fn refuse(errno: Errno, reason: &str) -> Errno {
    log::warn!("{errno:?}: {reason}");
    errno
}

impl FileMapping {
    /// Maps `len` bytes from `offset` on, with the errors of the kernel's `ib_umem_dmabuf_get`.
    pub fn new(fd: BorrowedFd, offset: u64, len: usize, writable: bool) -> nix::Result<Self> {
        let status = fstat(fd).map_err(|errno| refuse(errno, "the descriptor is not open"))?;
        let system = fstatfs(fd)?.filesystem_type();
        // A device does not say how large it is.
        let is_device = matches!(status.st_mode & libc::S_IFMT, libc::S_IFCHR | libc::S_IFBLK);
        let size = if is_device { i64::MAX } else { status.st_size } as u64;
        if offset.checked_add(len as u64).is_none_or(|end| end > size) {
            return Err(refuse(Errno::EINVAL, "the range does not lie inside the file"));
        }
        let page = if system == HUGETLBFS_MAGIC { status.st_blksize as usize } else { page_size() };
        let skipped = offset as usize % page;
        let mapped_len = NonZeroUsize::new((skipped + len).next_multiple_of(page))
            .ok_or_else(|| refuse(Errno::EINVAL, "the range is empty"))?;
        let cannot_shrink =
            fcntl(fd, FcntlArg::F_GET_SEALS).is_ok_and(|seals| seals & libc::F_SEAL_SHRINK != 0);
        let mut rights = ProtFlags::PROT_READ;
        rights.set(ProtFlags::PROT_WRITE, writable);
        let start = (offset - skipped as u64) as libc::off_t;
        // SAFETY: the kernel chooses the address, so no existing memory is affected.
        let base = unsafe { mmap(None, mapped_len, rights, MapFlags::MAP_SHARED, fd, start) };
        let base = base.map_err(|errno| match errno {
            Errno::ENOMEM => refuse(errno, "there is no room to map the file"),
            _ if system == DMA_BUF_MAGIC => {
                refuse(Errno::EOPNOTSUPP, "the exporter does not let the CPU map this dma-buf")
            }
            Errno::EACCES | Errno::EPERM => refuse(errno, "the descriptor lacks those rights"),
            _ => refuse(Errno::EINVAL, "the descriptor cannot be mapped"),
        })?;
        let plain = Memory::new(base.as_ptr().expose_provenance() + skipped, len, writable);
        // Any other file may be truncated, or run out of space or of huge pages.
        let is_resident = system == DMA_BUF_MAGIC || system == TMPFS_MAGIC && cannot_shrink;
        let backing = if is_resident { Backing::Resident } else { Backing::Ordinary };
        let memory = Registered(Memory { backing, registered: true, ..plain }).guarded();
        Ok(Self { base, mapped_len: mapped_len.get(), memory })
    }

    /// # Safety
    /// The result must not be used once this is dropped.
    pub unsafe fn registered(&self) -> Registered {
        self.memory
    }
}

impl Drop for FileMapping {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `new` made, and its users have let go of it.
        let _ = unsafe { munmap(self.base, self.mapped_len) };
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use nix::fcntl::SealFlag;
    use nix::sys::memfd::{MFdFlags, memfd_create};
    use nix::unistd::ftruncate;

    use super::*;
    use crate::{Fault, copy, to_vec};

    #[test]
    fn only_a_file_that_can_shrink_is_guarded() {
        let [sealed, open] = [SealFlag::F_SEAL_SHRINK, SealFlag::empty()].map(|seals| {
            let file = memfd_create("test", MFdFlags::MFD_ALLOW_SEALING).unwrap();
            ftruncate(&file, 8192).unwrap();
            fcntl(&file, FcntlArg::F_ADD_SEALS(seals)).unwrap();
            (FileMapping::new(file.as_fd(), 4100, 4, true).unwrap(), file)
        });
        // SAFETY: both mappings last until the end.
        let [resident, guarded] = [&sealed, &open].map(|it| unsafe { it.0.registered() }.memory());
        assert!(!resident.guarded().is_guarded() && guarded.is_guarded());
        copy(&[resident], &[Memory::of(b"abcd")]).unwrap();
        copy(&[guarded], &[resident]).unwrap();
        let (front, back) = resident.split(2);
        copy(&[front, guarded.split(1).0], &[guarded.split(3).1, back]).unwrap();
        assert_eq!(to_vec(&[resident, guarded]).unwrap(), b"dccddbcd");
        ftruncate(&open.1, 0).unwrap();
        assert_eq!(copy(&[resident], &[guarded]), Err(Fault::Unmapped));
    }
}
