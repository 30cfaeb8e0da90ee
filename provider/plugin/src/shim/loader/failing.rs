//! Fails the verbs that libibverbs carries out without a provider. Only a process that asks for
//! failures has these hooks.
//!
//! They keep to the rules in [`libc_calls`](crate::shim::libc_calls).

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;

use uhca_control::failure::Call;
use uhca_verbs::ib_uverbs_async_event_desc;

use super::hooks;
use crate::client::events::EventQueue;
use crate::process::callers;
use crate::process::elf::SharedObject;
use crate::shim::libc_calls::aside;
use crate::verbs::failing;

/// This follows [`hooks::install`], whose `read` it wraps.
pub fn install(libibverbs: &SharedObject) -> Result<(), String> {
    if !failing::is_enabled() {
        return Ok(());
    }
    let hooks = [
        (c"calloc", calloc as *const ()),
        (c"openat", openat as *const ()),
        (c"openat64", openat as *const ()),
        (c"read", read as *const ()),
    ];
    // SAFETY: each hook has its namesake's signature. On the supported architectures, variadic
    // integer arguments are passed as fixed ones are.
    unsafe { libibverbs.rebind(&hooks.map(|(name, hook)| (name, hook as usize))) }
        .map(drop)
        .map_err(|errno| format!("its imports cannot be rebound: {errno}"))
}

/// `ibv_get_device_list` ends by allocating the list, which is its only array of pointers.
unsafe extern "C" fn calloc(count: usize, size: usize) -> *mut c_void {
    let is_list = size == size_of::<*const ()>() && callers::include(c"ibv_get_device_list");
    if is_list && failing::check_alone(Call::GetDeviceList).is_err() {
        return null_mut();
    }
    // SAFETY: any numbers may be passed.
    unsafe { libc::calloc(count, size) }
}

/// `ibv_query_pkey` reads a file of sysfs.
unsafe extern "C-unwind" fn openat(
    dir: c_int,
    path: *const c_char,
    flags: c_int,
    mode: libc::mode_t,
) -> c_int {
    unsafe extern "C-unwind" {
        fn openat(dir: c_int, path: *const c_char, flags: c_int, ...) -> c_int;
    }
    // SAFETY: the arguments are those of a call to `openat`.
    unsafe {
        let mut parts = CStr::from_ptr(path).to_bytes().rsplit(|&byte| byte == b'/');
        if parts.nth(1) == Some(b"pkeys") && failing::check_alone(Call::QueryPkey).is_err() {
            return -1;
        }
        openat(dir, path, flags, mode)
    }
}

unsafe extern "C-unwind" fn read(fd: c_int, buffer: *mut c_void, count: usize) -> isize {
    let is_async = count == size_of::<ib_uverbs_async_event_desc>();
    let call = if is_async { Call::GetAsyncEvent } else { Call::GetCqEvent };
    let is_event = aside(|| EventQueue::behind(fd).is_some()) == Some(true);
    if is_event && failing::check_alone(call).is_err() {
        return -1;
    }
    // SAFETY: the arguments are those of a call to `read`.
    unsafe { hooks::read(fd, buffer, count) }
}
