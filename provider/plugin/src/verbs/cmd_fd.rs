//! What a context's `cmd_fd` tells whoever gets a copy of it.
//!
//! The file is only `/dev/full`. But a lock of the kind `F_OFD_SETLK` belongs to the open file, so it
//! travels with `dup`, `fork` and `SCM_RIGHTS`, and ends with the last descriptor, as the kernel's own
//! context does. Each [`Mark`] is a read lock on one byte, whose offset is the message.

#![allow(unsafe_code)]

use std::os::fd::{BorrowedFd, RawFd};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::stat::fstat;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mark {
    /// This number, below [`Mark::VALUES`], tells the open file from all others.
    Token(u64),
    /// The file is of the device with this hash of its daemon, name and GUID.
    Device(u32),
    /// More than one process has used the file.
    Shared,
    /// This process has had some of the file's device memory open.
    Holder(u32),
    /// The device memory with this handle is allocated.
    Dm(u32),
    /// The region whose key has this index lies in that device memory.
    DmRegion { dm: u32, index: u32 },
}

impl Mark {
    pub const VALUES: u64 = 1 << 56;

    /// The offsets are even, since the kernel would join adjacent locks.
    fn offset(self) -> u64 {
        let (kind, value) = match self {
            Self::Token(token) => (1, token),
            Self::Device(tag) => (2, tag.into()),
            Self::Shared => (3, 0),
            Self::Holder(pid) => (4, pid.into()),
            Self::Dm(handle) => (5, handle.into()),
            Self::DmRegion { dm, index } => (6, u64::from(index) << 32 | u64::from(dm)),
        };
        2 * (kind * Self::VALUES + value)
    }

    fn at(offset: u64) -> Option<Self> {
        let value = offset / 2 % Self::VALUES;
        Some(match offset / 2 / Self::VALUES {
            1 => Self::Token(value),
            2 => Self::Device(value as u32),
            3 => Self::Shared,
            4 => Self::Holder(value as u32),
            5 => Self::Dm(value as u32),
            6 => Self::DmRegion { dm: value as u32, index: (value >> 32) as u32 },
            _ => return None,
        })
    }
}

#[derive(Debug, Clone, Copy)]
pub struct CmdFd(pub RawFd);

impl CmdFd {
    pub fn mark(self, mark: Mark) -> Result<(), Errno> {
        self.lock(mark, libc::F_RDLCK)
    }

    pub fn unmark(self, mark: Mark) {
        let _ = self.lock(mark, libc::F_UNLCK);
    }

    fn lock(self, mark: Mark, kind: i32) -> Result<(), Errno> {
        // SAFETY: the number is not -1, and both calls only fail if it is not open.
        let fd = unsafe { BorrowedFd::borrow_raw(self.0) };
        // In a child that has closed all descriptors, the number may be a file of the program's.
        if fstat(fd)?.st_mode & libc::S_IFMT != libc::S_IFCHR {
            return Err(Errno::EBADF);
        }
        let lock = libc::flock {
            l_type: kind as _,
            l_whence: libc::SEEK_SET as _,
            l_start: mark.offset() as _,
            l_len: 1,
            l_pid: 0,
        };
        fcntl(fd, FcntlArg::F_OFD_SETLK(&lock)).map(drop)
    }

    /// All marks of the open file, whichever process has made them. This needs /proc.
    pub fn marks(self) -> std::io::Result<Vec<Mark>> {
        let info = std::fs::read_to_string(format!("/proc/thread-self/fdinfo/{}", self.0))?;
        // The line of a lock ends with its last byte.
        let locks = info.lines().filter(|line| line.starts_with("lock:"));
        Ok(locks.filter_map(|line| Mark::at(line.rsplit(' ').next()?.parse().ok()?)).collect())
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::os::fd::AsRawFd;

    use super::*;

    #[test]
    fn marks_go_with_the_open_file_and_no_further() {
        let [file, other] = [(); 2].map(|()| File::open("/dev/null").unwrap());
        let copy = file.try_clone().unwrap();
        let region = Mark::DmRegion { dm: u32::MAX, index: 0xff_ffff };
        let kept =
            [Mark::Token(Mark::VALUES - 1), Mark::Device(0), Mark::Dm(1), Mark::Dm(2), region];
        for mark in kept.into_iter().chain([Mark::Shared]) {
            CmdFd(file.as_raw_fd()).mark(mark).unwrap();
        }
        drop(file);
        CmdFd(copy.as_raw_fd()).unmark(Mark::Shared);
        let mut found = CmdFd(copy.as_raw_fd()).marks().unwrap();
        found.sort_by_key(|mark| mark.offset());
        assert_eq!(found, kept);
        assert_eq!(CmdFd(other.as_raw_fd()).marks().unwrap(), []);
    }
}
