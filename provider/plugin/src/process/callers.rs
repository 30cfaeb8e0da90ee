//! Tells on whose behalf the library has been called.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_void};

use super::elf;

/// An unoptimised build has some thirty frames of its own above the caller's.
const DEPTH: usize = 64;

fn return_addresses() -> impl Iterator<Item = *mut c_void> {
    let mut frames = [std::ptr::null_mut(); DEPTH];
    // SAFETY: the array has that many entries.
    let count = unsafe { libc::backtrace(frames.as_mut_ptr(), DEPTH as _) };
    frames.into_iter().take(count as usize)
}

/// Whether a function of librdmacm is on this thread's stack. That library never calls back.
pub fn include_librdmacm() -> bool {
    let mut files = return_addresses().filter_map(|it| elf::file_name_at(it));
    files.any(|name| name.starts_with("librdmacm"))
}

/// Whether the exported function of this name is on this thread's stack.
pub fn include(function: &CStr) -> bool {
    // SAFETY: the structure is plain data. `dladdr` takes any address, and gives a C string or null.
    return_addresses().any(|address| unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(address, &mut info);
        !info.dli_sname.is_null() && CStr::from_ptr(info.dli_sname) == function
    })
}
