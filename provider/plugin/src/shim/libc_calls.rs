//! What the hooks in libibverbs, librdmacm and libibumad have in common.
//!
//! A hook passes on whatever is not ours. A thread may be cancelled inside the real function, which
//! unwinds its stack. So those are called as `C-unwind`, outside [`boundary::guard`], with no lock
//! held and no value alive that has a destructor. The guarded parts are never inlined, which keeps
//! landing pads out of the frames that are unwound.

#![allow(unsafe_code)]

use std::ffi::{c_char, c_int, c_void};

use nix::errno::Errno;

use crate::process::boundary::{self, uncancellable};

pub mod real {
    use super::*;

    unsafe extern "C-unwind" {
        pub fn open(path: *const c_char, flags: c_int, ...) -> c_int;
        pub fn read(fd: c_int, buffer: *mut c_void, count: usize) -> isize;
        pub fn write(fd: c_int, buffer: *const c_void, count: usize) -> isize;
        pub fn close(fd: c_int) -> c_int;
        pub fn pthread_cond_wait(
            condition: *mut libc::pthread_cond_t,
            mutex: *mut libc::pthread_mutex_t,
        ) -> c_int;
        pub safe fn pause() -> c_int;
    }
}

/// Runs what must neither fail the caller's own call nor change its `errno`.
#[inline(never)]
pub fn aside<T>(body: impl FnOnce() -> T) -> Option<T> {
    let errno = Errno::last();
    let result = boundary::guard(|| Ok(uncancellable(body)));
    errno.set();
    result.ok()
}
