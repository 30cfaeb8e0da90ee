//! Tells on whose behalf the library has been called.

#![allow(unsafe_code)]

use super::elf;

/// An unoptimised build has some thirty frames of its own above the caller's.
const DEPTH: usize = 64;

/// Whether a function of librdmacm is on this thread's stack. That library never calls back.
pub fn include_librdmacm() -> bool {
    let mut frames = [std::ptr::null_mut(); DEPTH];
    // SAFETY: the array has that many entries.
    let count = unsafe { libc::backtrace(frames.as_mut_ptr(), DEPTH as _) };
    let mut files = frames.iter().take(count as usize).filter_map(|&it| elf::file_name_at(it));
    files.any(|name| name.starts_with("librdmacm"))
}
