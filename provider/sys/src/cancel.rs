//! Thread cancellation.

#![allow(unsafe_code)]

use std::ffi::c_int;

/// Runs `body` with thread cancellation put off.
///
/// glibc cancels a thread by unwinding it from inside `read`, `write`, `close` and the like, and
/// that aborts the process when it meets the provider's `catch_unwind`. So code that makes such
/// calls on a program's thread belongs in here.
pub fn uncancellable<T>(body: impl FnOnce() -> T) -> T {
    const PTHREAD_CANCEL_DISABLE: c_int = 1;
    unsafe extern "C" {
        safe fn pthread_setcancelstate(state: c_int, old: &mut c_int) -> c_int;
    }
    struct Restore(c_int);
    impl Drop for Restore {
        fn drop(&mut self) {
            pthread_setcancelstate(self.0, &mut 0);
        }
    }
    let mut restore = Restore(0);
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut restore.0);
    body()
}
