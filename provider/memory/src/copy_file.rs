//! Guarded copies through a memfd, which need only calls that no sandbox forbids.

use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Mutex;

use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::resource::{Resource, getrlimit};
use nix::unistd::ftruncate;

use super::pin::{self, kernel};
use super::{Fault, Memory, copy_plain, iovecs, pairs, total};

/// So much of a file is mapped, which spares the system call on a side that needs no guard.
const MAPPED: usize = 128 * 1024;

/// These are not thread-local, because glibc aborts if it has no memory to register a destructor.
static FILES: [Mutex<Option<CopyFile>>; 32] = [const { Mutex::new(None) }; 32];

struct CopyFile {
    file: OwnedFd,
    mapping: Option<Range<usize>>,
    maker: u32,
}

impl CopyFile {
    fn new() -> nix::Result<Self> {
        let file = memfd_create("uhca-copy", MFdFlags::MFD_CLOEXEC)?;
        // Past the limit, the kernel would end the process by SIGXFSZ.
        let is_sized = getrlimit(Resource::RLIMIT_FSIZE)?.0 >= MAPPED as u64
            && ftruncate(&file, MAPPED as libc::off_t).is_ok();
        let mapping =
            is_sized.then(|| kernel::map_file(file.as_raw_fd(), 0, MAPPED).ok()).flatten();
        Ok(Self { file, mapping, maker: pin::process_id() })
    }

    /// A forked child neither uses nor closes its parent's file: the number may be the program's by
    /// now.
    fn take_own(slot: &mut Option<Self>) -> Option<Self> {
        let kept = slot.take()?;
        if kept.maker != pin::process_id() {
            std::mem::forget(kept);
            return None;
        }
        Some(kept)
    }

    /// Fills the file from `pieces`, or `pieces` from the file, and says whether all `len` bytes went.
    fn transfer(&self, pieces: &[Memory], len: usize, is_source: bool) -> bool {
        if let Some(pages) = &self.mapping
            && len <= pages.len()
            && !pieces.iter().any(Memory::is_guarded)
        {
            for (file, piece) in pairs(&[Memory::new(pages.start, len, true)], pieces) {
                if is_source {
                    copy_plain(&file, &piece)
                } else {
                    copy_plain(&piece, &file)
                };
            }
            return true;
        }
        let call = if is_source { libc::pwritev } else { libc::preadv };
        let pieces = iovecs(pieces);
        // SAFETY: the kernel writes only inside a target, which is ours to write, and checks each page.
        let moved = unsafe { call(self.file.as_raw_fd(), pieces.as_ptr(), pieces.len() as i32, 0) };
        moved == len as isize
    }
}

impl Drop for CopyFile {
    fn drop(&mut self) {
        if let Some(pages) = self.mapping.take() {
            // SAFETY: only this value knows the mapping.
            unsafe { kernel::unmap(pages) };
        }
    }
}

/// Closes the files that are kept for copies, but for those in use.
pub fn close_spare_files() {
    for mut it in FILES.iter().filter_map(|slot| slot.try_lock().ok()) {
        drop(CopyFile::take_own(&mut it));
    }
}

/// Both lists have the same length, and every piece of `to` is writable.
pub(super) fn copy(to: &[Memory], from: &[Memory]) -> Result<(), Fault> {
    let mut kept = FILES.iter().find_map(|slot| slot.try_lock().ok());
    let file = match kept.as_deref_mut().and_then(CopyFile::take_own) {
        Some(file) => file,
        None => CopyFile::new().map_err(|_| Fault::Unmapped)?,
    };
    let len = total(from);
    let is_whole = file.transfer(from, len, true) && file.transfer(to, len, false);
    if let Some(slot) = &mut kept {
        **slot = Some(file);
    }
    is_whole.then_some(()).ok_or(Fault::Unmapped)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_copies_any_length_with_either_side_guarded() {
        let guards: [fn(Memory) -> Memory; 2] = [|it| it, |it| it.guarded()];
        for (round, len) in [4, MAPPED, MAPPED + 1].into_iter().cycle().take(12).enumerate() {
            let bytes: Vec<u8> = (0..=250).cycle().skip(round).take(len).collect();
            let target = guards[round / 3 % 2](Memory::leak(len));
            let source: [Memory; 2] = guards[round / 6](Memory::of(&bytes)).split(3).into();
            copy(&[target], &source).unwrap();
            assert_eq!(crate::to_vec(&[target]).unwrap(), bytes);
        }
    }

    #[test]
    fn a_hole_is_a_fault() {
        // The first page is never mapped.
        let hole = Memory::new(8, 4, true).guarded();
        assert_eq!(copy(&[hole], &[Memory::leak(4)]), Err(Fault::Unmapped));
        assert_eq!(copy(&[Memory::leak(4)], &[hole]), Err(Fault::Unmapped));
    }
}
