//! The device nodes that are opened as sockets to the daemon.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int};

use nix::errno::Errno;

use super::classify;
use crate::process::boundary::{guard, uncancellable};
use crate::shim::umad;

/// What `open` is to return, if the path is such a node.
///
/// # Safety
/// `path` must be null or a C string.
#[inline(always)]
pub unsafe fn open(path: *const c_char, flags: c_int) -> Option<c_int> {
    // SAFETY: the caller promises that `path` is null or a C string. The string has `length` bytes
    // before its NUL.
    unsafe {
        let (_, length) =
            classify(path).filter(|(directory, _)| *directory == "/dev/infiniband")?;
        open_by_name(CStr::from_ptr(path.add(length)), flags)
    }
}

/// This is not inlined, which keeps its landing pads out of the frames that a cancellation unwinds.
#[cold]
#[inline(never)]
fn open_by_name(name: &CStr, flags: c_int) -> Option<c_int> {
    let errno = Errno::last_raw();
    let opened = guard(|| uncancellable(|| umad::open(name.to_bytes(), flags)).transpose());
    opened.inspect(|_| Errno::set_raw(errno)).unwrap_or(Some(-1))
}
