//! The memfd that holds the pages which peers may map. Each lies at the offset that is its address.

use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, IntoRawFd, RawFd};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::stat::fstat;
use nix::unistd::ftruncate;

use super::kernel::{self, call};

/// `/proc` shows this name for the pages.
pub const NAME: &str = "uhca-registered";
/// Linux gives a process no higher address unless it asks for one. Only pages with data take room.
const SIZE: u64 = 1 << 47;

/// A descriptor of this process, with the inode that tells whether the number still means it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct SharedFile {
    pub fd: RawFd,
    pub inode: u64,
}

impl SharedFile {
    pub fn of(fd: BorrowedFd) -> nix::Result<Self> {
        Ok(Self { fd: std::os::fd::AsRawFd::as_raw_fd(&fd), inode: fstat(fd)?.st_ino })
    }

    pub(super) fn create() -> nix::Result<Self> {
        // The kernel would end the process by SIGXFSZ.
        if getrlimit(Resource::RLIMIT_FSIZE)?.0 < SIZE {
            return Err(Errno::EFBIG);
        }
        let file = memfd_create(NAME, MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING)?;
        ftruncate(&file, SIZE as libc::off_t)?;
        fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_SEAL))?;
        Self::of(file.as_fd()).inspect(|_| _ = file.into_raw_fd())
    }

    /// The descriptor, unless the program has closed it.
    fn checked(self) -> nix::Result<usize> {
        // SAFETY: `fstat` takes any number.
        let now = Self::of(unsafe { BorrowedFd::borrow_raw(self.fd) })?;
        if now == self { Ok(self.fd as usize) } else { Err(Errno::EBADF) }
    }

    /// Maps the part of the file that belongs to `pages` somewhere else, where no child inherits it.
    pub(super) fn map(self, pages: &Range<usize>) -> nix::Result<usize> {
        if pages.end as u64 > SIZE {
            return Err(Errno::ERANGE);
        }
        kernel::map_file(self.checked()? as RawFd, pages.start, pages.len()).map(|it| it.start)
    }

    /// Frees the part of the file that belongs to `pages`. It reads as zeros afterwards.
    pub(super) fn punch(self, pages: &Range<usize>) -> nix::Result<()> {
        let mode = (libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE) as usize;
        // SAFETY: the file holds no Rust value.
        unsafe { call(libc::SYS_fallocate, [self.checked()?, mode, pages.start, pages.len(), 0]) }
            .map(drop)
    }

    pub(super) fn close(self) {
        if let Ok(fd) = self.checked() {
            // SAFETY: the descriptor is still the one that `create` made.
            unsafe { kernel::close(fd) };
        }
    }
}
