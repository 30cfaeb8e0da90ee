//! What every function that C calls is wrapped in.

use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::signal::{SigSet, SigmaskHow};
pub use uhca_ipc::cancel::uncancellable;

use crate::fork::lock;

/// Stated, so that `RUST_MIN_STACK` has no say.
const STACK: usize = 2 << 20;
/// A thread cannot start while its maker holds the loader's lock, as a library's constructor does.
const LONGEST_START: Duration = Duration::from_millis(500);

/// Runs `body`. On failure sets `errno`; a panic counts as EIO.
#[inline(always)]
pub fn guard<T>(body: impl FnOnce() -> Result<T, Errno>) -> Result<T, Errno> {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or(Err(Errno::EIO)).inspect_err(|errno| errno.set())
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

/// Starts a thread on which none of the program's signals is ever handled.
pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> std::io::Result<JoinHandle<()>> {
    // glibc ends the process if a new thread finds no memory for its thread-local variables. So
    // there must be room, and the program must not get to use it up before the thread has them.
    if !uhca_hal::heap::has_room(2 * STACK) {
        return Err(Errno::ENOMEM.into());
    }
    let started = Arc::new((Mutex::new(false), Condvar::new()));
    let report = started.clone();
    let body = move || {
        *lock(&report.0) = true;
        report.1.notify_one();
        body();
    };
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let thread = std::thread::Builder::new().name(name.into()).stack_size(STACK).spawn(body);
    mask.thread_set_mask()?;
    let thread = thread?;
    drop(started.1.wait_timeout_while(lock(&started.0), LONGEST_START, |started| !*started));
    Ok(thread)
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
