//! Limits the wait of librdmacm for the events of an id to be acknowledged.
//!
//! It counts acknowledgements by itself, so only its call of `pthread_cond_wait` shows that one is
//! missing. It makes that call right after the command that ends or moves an id, or leaves a group.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::c_int;

use libc::{pthread_cond_t, pthread_mutex_t, timespec};

use super::objects::{ACK_LIMIT, UNACKNOWLEDGED};
use super::report::{Misuse, Subject};
use super::site::Site;

thread_local! {
    /// The kind and the handle of the object of this thread's latest such command.
    static AWAITED: Cell<Option<(&'static str, u32)>> = const { Cell::new(None) };
}

/// librdmacm is about to wait for the events of this object, if any are unacknowledged.
pub fn expect_wait(kind: &'static str, handle: u32) {
    AWAITED.set(Some((kind, handle)));
}

// A thread may be cancelled in these, which unwinds it.
unsafe extern "C-unwind" {
    fn pthread_cond_wait(cond: *mut pthread_cond_t, mutex: *mut pthread_mutex_t) -> c_int;
    fn pthread_cond_timedwait(
        cond: *mut pthread_cond_t,
        mutex: *mut pthread_mutex_t,
        end: *const timespec,
    ) -> c_int;
}

/// Stands in for `pthread_cond_wait` in librdmacm.
pub unsafe extern "C-unwind" fn cond_wait(
    cond: *mut pthread_cond_t,
    mutex: *mut pthread_mutex_t,
) -> c_int {
    let Some((kind, handle)) = AWAITED.get() else {
        // SAFETY: the arguments are those of a call to `pthread_cond_wait`.
        return unsafe { pthread_cond_wait(cond, mutex) };
    };
    // SAFETY: the arguments are those of a call to `pthread_cond_wait`.
    match unsafe { pthread_cond_timedwait(cond, mutex, ACK_LIMIT.end().as_ref()) } {
        libc::ETIMEDOUT => report(kind, handle),
        status => status,
    }
}

#[inline(never)]
fn report(kind: &str, handle: u32) -> ! {
    let detail = format!(": rdma_ack_cm_event is still awaited after {:?}", ACK_LIMIT.wait);
    Misuse::new(UNACKNOWLEDGED, &Subject::of_rdma_cm(format!("{kind} {handle}")), detail)
        .at("destroyed", Site::here())
        .end_program()
}
