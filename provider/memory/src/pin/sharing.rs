//! Pinned pages that peers can map.
//!
//! [`share`] replaces private pages by those of a [`SharedFile`]. They become private again before
//! anything else happens to them, so no other code meets a shared mapping that the program did not make.

use std::ops::Range;
use std::os::fd::BorrowedFd;

use nix::errno::Errno;

use super::kernel::{self, MappedVec};
use super::page_copy::copy_pages;
use super::shared_file::SharedFile;
use super::write_hold::WriteHold;
use super::{Pins, Table, snapshots};
use crate::Memory;

/// Each run costs up to two of the 65,530 mappings that Linux allows a process.
const MAX_RUNS: usize = 4096;

/// Memory of this process that is a part of a file.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct SharedRange {
    pub file: SharedFile,
    pub offset: u64,
    pub address: usize,
    pub len: usize,
}

impl SharedRange {
    pub(super) fn addresses(&self) -> Range<usize> {
        self.address..self.address + self.len
    }
}

#[derive(Default)]
pub(super) struct Sharing {
    /// These are sorted, and do not overlap. Those in `file` have been moved there.
    runs: MappedVec<SharedRange>,
    /// It is open while it holds a run.
    file: Option<SharedFile>,
    moved: usize,
    /// Pages could not be taken out of the file, so it no longer matches `runs`.
    is_broken: bool,
}

impl Sharing {
    /// The indices of the runs that overlap `addresses`.
    fn overlapping(&self, addresses: &Range<usize>) -> Range<usize> {
        let first = self.runs.partition_point(|run| run.addresses().end <= addresses.start);
        first..self.runs.partition_point(|run| run.address < addresses.end).max(first)
    }

    /// The first part of `memory` that is contiguous in one file.
    pub fn range_of(&self, memory: &Memory) -> Option<SharedRange> {
        let wanted = memory.address..memory.address + memory.len;
        let runs = &self.runs[self.overlapping(&wanted)];
        let mut joined = runs.chunk_by(|a, b| a.file == b.file && a.addresses().end == b.address);
        let runs = joined.next()?;
        let address = runs[0].address.max(wanted.start);
        let len = runs[runs.len() - 1].addresses().end.min(wanted.end) - address;
        let offset = runs[0].offset + (address - runs[0].address) as u64;
        Some(SharedRange { file: runs[0].file, offset, address, len })
    }

    pub fn file(&self) -> Option<SharedFile> {
        self.file
    }

    pub fn moved_pages(&self) -> impl Iterator<Item = Range<usize>> {
        self.runs.iter().filter(|run| Some(run.file) == self.file).map(SharedRange::addresses)
    }

    fn insert(&mut self, run: SharedRange) -> nix::Result<()> {
        let index = self.overlapping(&run.addresses()).start;
        self.runs.push(run)?;
        self.runs[index..].rotate_right(1);
        Ok(())
    }

    fn remove(&mut self, index: usize) {
        self.runs[index..].rotate_left(1);
        self.runs.pop();
    }

    fn close_if_empty(&mut self) {
        if let Some(file) = self.file.take_if(|_| self.moved == 0) {
            file.close();
        }
    }
}

/// Fills the fresh mapping at `copy` from `pages`, and puts it in their place, or else unmaps it.
/// Returns whether other threads were kept from writing meanwhile.
///
/// # Safety
/// As for [`copy_pages`].
unsafe fn replace(pages: &Range<usize>, copy: usize) -> nix::Result<bool> {
    let hold = WriteHold::new(pages);
    let copy = copy..copy + pages.len();
    // SAFETY: the pages are replaced at once by others with the same contents.
    unsafe {
        copy_pages(pages, copy.start);
        kernel::move_over(&copy, pages.start).inspect_err(|_| kernel::unmap(copy.clone()))?;
    }
    Ok(hold.is_ok())
}

/// Moves pinned pages to where peers can map them. Returns whether the writes of other threads were
/// held up meanwhile; if not, those may be lost.
///
/// # Safety
/// The pages must be private, anonymous, readable and writable, and no part of this thread's stack.
/// They must lie within one [`Pin`](super::Pin), and [`changes`](super::changes) must see all that
/// happens to them.
pub unsafe fn share(pages: Range<usize>) -> nix::Result<bool> {
    let _forks = snapshots::hold_up_forks();
    let mut table = Pins::get().ok_or(Errno::EINVAL)?.table.write();
    let is_changing = table.extents.any(pages.clone(), |extent| !extent.is_in_place());
    // The copy would not be locked.
    if is_changing || !table.sharing.overlapping(&pages).is_empty() || kernel::is_locked(&pages) {
        return Err(Errno::EBUSY);
    }
    if table.sharing.moved == MAX_RUNS || table.sharing.is_broken {
        return Err(Errno::ENOMEM);
    }
    table.revoke(&pages);
    let sharing = &mut table.sharing;
    sharing.runs.reserve(1)?;
    let file = *sharing.file.insert(sharing.file.map_or_else(SharedFile::create, Ok)?);
    // SAFETY: the caller promises that the pages are readable, and the mapping is new.
    let replaced = file.map(&pages).and_then(|copy| unsafe { replace(&pages, copy) });
    if replaced.is_ok() {
        let (address, len) = (pages.start, pages.len());
        sharing.insert(SharedRange { file, offset: address as u64, address, len })?;
        sharing.moved += 1;
    } else {
        sharing.is_broken = file.punch(&pages).is_err();
        sharing.close_if_empty();
    }
    replaced
}

impl Table {
    /// Makes the runs private again that overlap `pages`, but for those that `stays` names.
    pub(super) fn unshare(
        &mut self,
        pages: &Range<usize>,
        stays: impl Fn(&Self, &Range<usize>) -> bool,
    ) {
        for index in self.sharing.overlapping(pages).rev() {
            let SharedRange { file, .. } = self.sharing.runs[index];
            let run = self.sharing.runs[index].addresses();
            if Some(file) != self.sharing.file || stays(self, &run) {
                continue;
            }
            self.revoke(&run);
            // A raw system call may have unmapped the pages.
            let is_out = !kernel::is_mapped(&run) || {
                // SAFETY: the pages have the rights that `share` gave them, and the mapping is new.
                kernel::map_like(&run).and_then(|copy| unsafe { replace(&run, copy) }).is_ok()
            };
            let sharing = &mut self.sharing;
            sharing.is_broken |= !is_out || file.punch(&run).is_err();
            sharing.remove(index);
            sharing.moved -= 1;
            sharing.close_if_empty();
        }
    }
}

/// Until this is dropped, peers can map memory that the library has mapped from a file itself.
pub struct Shareable {
    addresses: Range<usize>,
    pins: &'static Pins,
}

impl Shareable {
    /// `memory` is all of `file`, which cannot shrink. Both outlive the result.
    pub fn new(memory: Memory, file: BorrowedFd) -> nix::Result<Self> {
        let (address, len) = (memory.address, memory.len);
        let run = SharedRange { file: SharedFile::of(file)?, offset: 0, address, len };
        let pins = Pins::get_or_create();
        pins.table.write().sharing.insert(run)?;
        Ok(Self { addresses: run.addresses(), pins })
    }
}

impl Drop for Shareable {
    fn drop(&mut self) {
        if !self.pins.is_inherited() {
            let sharing = &mut self.pins.table.write().sharing;
            sharing.overlapping(&self.addresses).rev().for_each(|index| sharing.remove(index));
        }
    }
}
