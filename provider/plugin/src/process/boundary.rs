//! What every function that C calls is wrapped in.

use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind};

use nix::errno::Errno;
pub use uhca_sys::cancel::uncancellable;

use crate::process::sanitizers::unobserved;

/// Runs `body`. On failure sets `errno`; a panic counts as EIO.
#[inline(always)]
pub fn guard<T>(body: impl FnOnce() -> Result<T, Errno>) -> Result<T, Errno> {
    unobserved(|| catch_unwind(AssertUnwindSafe(body)).unwrap_or(Err(Errno::EIO)))
        .inspect_err(|errno| errno.set())
}

/// For a verb that returns 0 or an error number.
#[inline(always)]
pub fn status(body: impl FnOnce() -> Result<(), Errno>) -> c_int {
    guard(body).map_or_else(|errno| errno as c_int, |()| 0)
}

/// For a verb that returns an object or null.
#[inline(always)]
pub fn pointer<T>(body: impl FnOnce() -> Result<*mut T, Errno>) -> *mut T {
    guard(body).unwrap_or(std::ptr::null_mut())
}

/// The error number of an I/O error, or EIO if it has none.
pub fn errno_of(error: &std::io::Error) -> Errno {
    error.raw_os_error().map_or(Errno::EIO, Errno::from_raw)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn errors_and_panics_come_out_as_error_numbers() {
        assert_eq!(status(|| Ok(())), 0);
        assert_eq!((status(|| Err(Errno::EBUSY)), Errno::last()), (libc::EBUSY, Errno::EBUSY));
        assert!(pointer::<u8>(|| panic!("a bug")).is_null());
        assert_eq!(Errno::last(), Errno::EIO);
    }
}
