//! The calls that glibc makes to its own `munmap` and the like.
//!
//! They reach no export. A hook on `free` would not do instead: any `free` may trim a heap and take
//! the pages of chunks that were freed long before, while a registration cache counts on all pages
//! that are not trimmed. So the call instructions in glibc are pointed at hooks, as if they went
//! through the PLT. The functions themselves stay as they are, for UCX, libfabric and Open MPI to
//! patch, before or after.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_int, c_void};
use std::fs::File;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicPtr, Ordering};

use nix::errno::Errno;
use nix::sys::mman::{self, MapFlags, ProtFlags};
use uhca_hal::memory::pin::{changes, page_size};

use super::calls;
use crate::process::elf::SharedObject;

/// A function of libc, and what is to be called in its place.
struct Hook {
    name: &'static CStr,
    real: &'static AtomicPtr<c_void>,
    address: usize,
}

macro_rules! hook {
    ($name:literal => $call:ident, $type:ident ($($a:ident: $A:ty),*) -> $result:ty) => {{
        static REAL: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());
        unsafe extern "C" fn hook($($a: $A),*) -> $result {
            // SAFETY: `REAL` was set to libc's function before any call was pointed here.
            unsafe {
                let real = REAL.load(Ordering::Acquire);
                let real = std::mem::transmute::<*mut c_void, calls::$type>(real);
                if changes::is_needed() { calls::$call(real, $($a),*) } else { real($($a),*) }
            }
        }
        Hook { name: $name, real: &REAL, address: hook as *const () as usize }
    }};
}

fn hooks() -> [Hook; 5] {
    [
        hook!(c"mmap" => mmap, Mmap (
            address: usize, len: usize, protection: c_int, flags: c_int, fd: c_int, offset: i64
        ) -> usize),
        hook!(c"munmap" => munmap, Munmap (address: usize, len: usize) -> c_int),
        hook!(c"mremap" => mremap, Mremap (
            address: usize, old_len: usize, new_len: usize, flags: c_int, target: usize
        ) -> usize),
        hook!(c"madvise" => madvise, Madvise (address: usize, len: usize, advice: c_int) -> c_int),
        hook!(c"sbrk" => sbrk, Sbrk (increment: isize) -> usize),
    ]
}

/// `call` and `jmp` with a 32-bit displacement. Instructions are not decoded: other bytes would
/// have to spell one of the two opcodes and the exact distance to one of five functions.
#[cfg(target_arch = "x86_64")]
mod branch {
    pub const LEN: usize = 5;
    pub const ALIGN: usize = 1;

    #[inline(always)]
    pub fn target(bytes: &[u8; LEN], at: usize) -> Option<usize> {
        let [0xe8 | 0xe9, displacement @ ..] = bytes else { return None };
        Some((at + LEN).wrapping_add_signed(i32::from_le_bytes(*displacement) as isize))
    }

    pub fn retarget(mut bytes: [u8; LEN], at: usize, to: usize) -> Option<[u8; LEN]> {
        let displacement = i32::try_from(to.wrapping_sub(at + LEN).cast_signed()).ok()?;
        bytes[1..].copy_from_slice(&displacement.to_le_bytes());
        Some(bytes)
    }
}

/// `bl` and `b`, whose low 26 bits count words.
#[cfg(target_arch = "aarch64")]
mod branch {
    pub const LEN: usize = 4;
    pub const ALIGN: usize = 4;
    const WORDS: u32 = (1 << 26) - 1;

    #[inline(always)]
    pub fn target(bytes: &[u8; LEN], at: usize) -> Option<usize> {
        let word = u32::from_le_bytes(*bytes);
        let displacement = ((word << 6).cast_signed() >> 4) as isize;
        (word >> 26 & 0x1f == 0b00101).then(|| at.wrapping_add_signed(displacement))
    }

    pub fn retarget(bytes: [u8; LEN], at: usize, to: usize) -> Option<[u8; LEN]> {
        let words = (to.wrapping_sub(at) >> 2) as u32 & WORDS;
        let bytes = (u32::from_le_bytes(bytes) & !WORDS | words).to_le_bytes();
        (target(&bytes, at) == Some(to)).then_some(bytes)
    }
}

/// A branch in libc, and what it is to become.
struct CallSite {
    address: usize,
    bytes: [u8; branch::LEN],
    offset_in_file: u64,
}

pub struct CallSites {
    /// In the order of their addresses.
    sites: Vec<CallSite>,
    file: Option<File>,
}

impl CallSites {
    pub fn find() -> nix::Result<Self> {
        let libc = SharedObject::defining(c"gnu_get_libc_version").pop().ok_or(Errno::ENOENT)?;
        let mut targets = Vec::new();
        for Hook { name, real, address } in hooks() {
            // SAFETY: the result is only an address.
            let function: *mut c_void = unsafe { libc.function(name) }.ok_or(Errno::ENOENT)?;
            real.store(function, Ordering::Release);
            targets.push((function.addr(), address));
        }
        let mut sites = Vec::new();
        for (code, offset) in libc.code() {
            let start = std::ptr::with_exposed_provenance::<[u8; branch::LEN]>(code.start);
            for at in (0..=code.len() - branch::LEN).step_by(branch::ALIGN) {
                // SAFETY: the bytes lie in a segment that stays mapped, and can be read.
                let (bytes, address) = (unsafe { &*start.byte_add(at) }, code.start + at);
                let Some(target) = branch::target(bytes, address) else { continue };
                if let Some(&(_, hook)) = targets.iter().find(|(real, _)| *real == target) {
                    let bytes = branch::retarget(*bytes, address, hook).ok_or(Errno::ERANGE)?;
                    sites.push(CallSite { address, bytes, offset_in_file: offset + at as u64 });
                }
            }
        }
        Ok(Self { sites, file: File::open(&*libc.path()).ok() })
    }

    pub fn redirect(self) -> nix::Result<()> {
        let page = page_size();
        let pages_of = |site: &CallSite| {
            site.address - site.address % page..(site.address + branch::LEN).next_multiple_of(page)
        };
        for group in self.sites.chunk_by(|a, b| pages_of(b).start <= pages_of(a).end) {
            let pages = pages_of(&group[0]).start..pages_of(&group[group.len() - 1]).end;
            self.replace(pages, group)?;
        }
        Ok(())
    }

    /// Puts a changed copy in the place of `pages`. Other threads may be running there, and a page
    /// changes at once for all of them, which the bytes of an instruction would not. The copy maps
    /// libc's file if it can, so that profilers still find the symbols.
    fn replace(&self, pages: Range<usize>, sites: &[CallSite]) -> nix::Result<()> {
        let len = NonZeroUsize::new(pages.len()).ok_or(Errno::EINVAL)?;
        let offset = sites[0].offset_in_file - (sites[0].address - pages.start) as u64;
        let holds_pages =
            |file: &&File| file.metadata().is_ok_and(|it| it.len() >= offset + pages.len() as u64);
        let place = NonNull::new(std::ptr::with_exposed_provenance_mut(pages.start));
        let place = place.ok_or(Errno::EINVAL)?;
        let rights = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        let private = MapFlags::MAP_PRIVATE;
        // SAFETY: the copy is ours until it is moved. It then differs from the code that it
        // replaces only in branches to functions that do as the old targets did.
        unsafe {
            let copy = match self.file.as_ref().filter(holds_pages) {
                Some(file) => mman::mmap(None, len, rights, private, file, offset as i64),
                None => mman::mmap_anonymous(None, len, rights, private),
            }?;
            copy.copy_from_nonoverlapping(place, pages.len());
            for site in sites {
                copy.byte_add(site.address - pages.start).cast().write(site.bytes);
            }
            // UCX may have patched `mremap`, and its stand-in drops the target address.
            let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
            let move_over =
                || libc::syscall(libc::SYS_mremap, copy, len.get(), len.get(), flags, place);
            mman::mprotect(copy, pages.len(), ProtFlags::PROT_READ | ProtFlags::PROT_EXEC)
                .and_then(|()| Errno::result(move_over()))
                .map(drop)
                .inspect_err(|_| _ = mman::munmap(copy, pages.len()))
        }
    }
}
