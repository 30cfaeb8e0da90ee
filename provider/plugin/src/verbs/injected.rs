//! How a status that is injected travels through the ops table: in the request's flags.
//!
//! The default path meets it only where it refuses unknown flags.

use std::ffi::c_uint;

use uhca_engine::Status;

/// The top byte of such flags. The next is the status.
const MARK: c_uint = 0x75;

/// Gives the flags to add to the program's own.
pub fn mark(status: Status) -> c_uint {
    MARK << 24 | (status as c_uint) << 16
}

/// Gives the status, if `flags` are a mark and nothing else.
#[cold]
pub fn unmark(flags: c_uint) -> Option<Status> {
    status((flags >> 16) as u8).filter(|status| flags == mark(*status))
}

pub fn status(number: u8) -> Option<Status> {
    use Status::*;
    let local = [LocalLength, LocalQpOperation, LocalProtection, RetryExceeded, RnrRetryExceeded];
    let remote = [RemoteInvalidRequest, RemoteAccess, RemoteOperation];
    local.into_iter().chain(remote).find(|status| *status as u8 == number)
}
