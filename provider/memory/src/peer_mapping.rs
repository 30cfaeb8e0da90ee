//! This process's mapping of memory that a peer shares.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;

use uhca_sys::cancel::uncancellable;

use crate::pin::{SharedFile, SharedRange};
use crate::restartable::Condition;
use crate::{FileMapping, Memory};

/// What is done to the peer's memory. An atomic puts the value that it found into the local memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Operation {
    Read,
    Write,
    FetchAdd(u64),
    CompareSwap { compare: u64, swap: u64 },
}

pub struct PeerMapping(FileMapping);

impl PeerMapping {
    /// That needs the right to list the peer's files, which Yama does not restrict.
    pub fn open(pid: u64, range: &SharedRange) -> Option<Self> {
        let path = format!("/proc/{pid}/fd/{}", range.file.fd);
        // The number may mean another file by now, and to open a device can change it.
        let is_it = |it: fs::Metadata| it.is_file() && it.ino() == range.file.inode;
        uncancellable(|| {
            fs::metadata(&path).is_ok_and(is_it).then_some(())?;
            let file = File::options().read(true).write(true).open(&path).ok()?;
            SharedFile::of(file.as_fd()).ok().filter(|it| it.inode == range.file.inode)?;
            let mapping = FileMapping::new(file.as_fd(), range.offset, range.len, true).ok()?;
            Some(Self(mapping)).filter(|it| !it.memory().guarded)
        })
    }

    #[inline(always)]
    fn memory(&self) -> Memory<'_> {
        // SAFETY: the result borrows the mapping.
        unsafe { self.0.registered() }.memory()
    }

    /// Works on as many bytes from `offset` on as `local` has, and says whether it has done all.
    /// If `local` is pinned, the caller keeps it [in place](crate::pin::while_in_place).
    #[inline]
    pub fn access(
        &self,
        condition: Condition,
        offset: usize,
        operation: Operation,
        local: Memory,
    ) -> bool {
        let Some(remote) = self.memory().get(offset, local.len) else { return false };
        if local.guarded || !local.writable && operation != Operation::Write {
            return false;
        }
        let (there, len) = (remote.address, local.len);
        let here = std::ptr::with_exposed_provenance_mut::<u64>(local.address);
        let is_word = len == 8 && there.is_multiple_of(8);
        // SAFETY: both ranges have `len` bytes and the rights needed, and need no guard.
        unsafe {
            let found = match operation {
                Operation::Write if len >= 8 => {
                    let body = remote.in_landing_order()[0].len;
                    let tail = here.byte_add(body).read_unaligned();
                    return (body == 0 || condition.copy(there, local.address, body))
                        && condition.store(there + body, tail);
                }
                Operation::Write => return condition.copy(there, local.address, len),
                Operation::Read if len == 8 => condition.load(there),
                Operation::Read => return condition.copy(local.address, there, len),
                Operation::FetchAdd(addend) if is_word => condition.fetch_add(there, addend),
                Operation::CompareSwap { compare, swap } if is_word => {
                    condition.compare_swap(there, compare, swap)
                }
                Operation::FetchAdd(_) | Operation::CompareSwap { .. } => None,
            };
            found.map(|value| here.write_unaligned(value)).is_some()
        }
    }
}
