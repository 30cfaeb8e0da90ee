//! Makes the paths that programs probe in /sys and /dev lead to the daemon's stand-in tree.
//!
//! [`exports`] stands before libc in every process under `uhca run`, this library's own calls
//! included. So until a path is known to lie in an RDMA directory, nothing here may allocate, lock,
//! change `errno` or use much stack. A thread may be cancelled inside the real function, so no
//! value with a destructor is alive while that runs.

mod exports;
mod nodes;
mod prefix;
mod tree;

use std::ffi::{CStr, c_char};

use nix::errno::Errno;

use crate::process::boundary::{guard, uncancellable};

type Buffer = [u8; libc::PATH_MAX as usize];

/// # Safety
/// `path` must be null or a C string.
#[allow(unsafe_code)]
#[inline(always)]
unsafe fn classify(path: *const c_char) -> Option<(&'static str, usize)> {
    if path.is_null() {
        return None;
    }
    // SAFETY: `directory` asks for no byte behind a NUL.
    prefix::directory(|index| unsafe { *path.cast::<u8>().add(index) })
}

/// Calls `real` with `path`, or with its stand-in.
///
/// # Safety
/// `path` must be null or a C string.
#[allow(unsafe_code)]
#[inline(always)]
unsafe fn with_path<T>(path: *const c_char, real: impl Fn(*const c_char) -> T + Copy) -> T {
    // SAFETY: the caller promises that `path` is null or a C string.
    match unsafe { classify(path) } {
        None => real(path),
        Some((directory, length)) => {
            // SAFETY: the string has that many bytes before its NUL.
            let rest = unsafe { CStr::from_ptr(path.add(length)) };
            with_stand_in(directory, rest, &|stand_in| real(stand_in.unwrap_or(path)))
        }
    }
}

/// This is not inlined, so that only these paths pay for the buffer.
#[cold]
#[inline(never)]
fn with_stand_in<T>(directory: &str, rest: &CStr, real: &dyn Fn(Option<*const c_char>) -> T) -> T {
    let mut buffer: Buffer = [0; size_of::<Buffer>()];
    real(write_stand_in(directory, rest, &mut buffer).then_some(buffer.as_ptr().cast()))
}

/// This is not inlined, which keeps its landing pads out of the frames that a cancellation unwinds.
#[inline(never)]
fn write_stand_in(directory: &str, rest: &CStr, zeroed: &mut Buffer) -> bool {
    let errno = Errno::last_raw();
    let written = guard(|| {
        let path = uncancellable(|| tree::stand_in(directory, rest.to_bytes()));
        let path = path.ok_or(Errno::ENOENT)?;
        let room = zeroed.get_mut(..=path.len()).ok_or(Errno::ENAMETOOLONG)?;
        room[..path.len()].copy_from_slice(path.as_encoded_bytes());
        Ok(())
    });
    Errno::set_raw(errno);
    written.is_ok()
}
