//! The libc functions through which librdmacm reaches the kernel, rebound in librdmacm alone.
//!
//! The rules for cancellation are those of [`libc_calls`](crate::shim::libc_calls).

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_void};

use nix::errno::Errno;
use uhca_verbs::ib_uverbs_async_event_desc;

use super::hooks;
use crate::process::boundary::{self, uncancellable};
use crate::process::elf::SharedObject;
use crate::process::logging;
use crate::shim::cm::{self, EventChannel, Outcome};
use crate::shim::libc_calls::real;
use crate::verbs::strict::{self, cm_events};

/// Does nothing while librdmacm is not loaded, and may be called again.
pub fn install() {
    if cm::is_ours() {
        SharedObject::defining(c"rdma_create_event_channel").iter().for_each(install_in);
    }
}

fn install_in(library: &SharedObject) {
    let mut hooks = vec![
        (c"close", close as *const ()),
        (c"open", open as *const ()),
        (c"open64", open as *const ()),
        (c"write", write as *const ()),
        (c"fstat", fstat as *const ()),
        (c"fstat64", fstat as *const ()),
        (c"__fxstat", fxstat as *const ()),
        (c"__fxstat64", fxstat as *const ()),
    ];
    if strict::start() {
        hooks.push((c"pthread_cond_wait", cm_events::cond_wait as *const ()));
    }
    let hooks: Vec<_> = hooks.into_iter().map(|(name, hook)| (name, hook as usize)).collect();
    // SAFETY: each hook has its namesake's signature. On the supported architectures, variadic
    // integer arguments are passed as fixed ones are.
    if let Err(errno) = unsafe { library.rebind(&hooks) } {
        logging::complain(format_args!(
            "cannot use {}: its imports cannot be rebound: {errno}",
            library.path()
        ));
    }
}

#[inline(never)]
fn guarded<T>(body: impl FnOnce() -> Result<T, Errno>) -> Result<T, Errno> {
    boundary::guard(|| uncancellable(body))
}

unsafe extern "C-unwind" fn open(path: *const c_char, flags: c_int, mode: libc::mode_t) -> c_int {
    // SAFETY: the arguments are those of a call to `open`.
    unsafe {
        if CStr::from_ptr(path) == cm::NODE {
            guarded(EventChannel::open).unwrap_or(-1)
        } else {
            real::open(path, flags, mode)
        }
    }
}

unsafe extern "C-unwind" fn close(fd: c_int) -> c_int {
    let _ = guarded(|| {
        EventChannel::close(fd);
        Ok(())
    });
    // SAFETY: the descriptor is the caller's to close.
    unsafe { hooks::close(fd) }
}

/// librdmacm insists on a character device, and on the kernel's number for it if there is one.
unsafe extern "C" fn fstat(fd: c_int, out: *mut libc::stat) -> c_int {
    // SAFETY: the arguments are those of a call to `fstat`.
    unsafe {
        let result = libc::fstat(fd, out);
        if result == 0 && guarded(|| Ok(EventChannel::behind(fd).is_some())) == Ok(true) {
            (*out).st_mode = libc::S_IFCHR | 0o666;
            (*out).st_rdev = nix::sys::stat::stat(cm::NODE).map_or(0, |node| node.st_rdev);
        }
        result
    }
}

unsafe extern "C" fn fxstat(_version: c_int, fd: c_int, out: *mut libc::stat) -> c_int {
    // SAFETY: 64-bit systems have only one version of the structure.
    unsafe { fstat(fd, out) }
}

unsafe extern "C-unwind" fn write(fd: c_int, buffer: *const c_void, count: usize) -> isize {
    let execute = || {
        // SAFETY: what librdmacm writes to a channel is a command.
        let run = |channel| unsafe {
            cm::execute(&channel, std::slice::from_raw_parts(buffer.cast(), count))
        };
        EventChannel::behind(fd).map(run).transpose()
    };
    let response_buffer = match guarded(execute) {
        // SAFETY: the arguments are those of a call to `write`.
        Ok(None) => return unsafe { real::write(fd, buffer, count) },
        Ok(Some(Outcome::Done)) => return count as isize,
        Ok(Some(Outcome::WantsEvent(response_buffer))) => response_buffer,
        Err(_) => return -1,
    };
    loop {
        let mut event = ib_uverbs_async_event_desc::default();
        // SAFETY: the buffer has that size. This blocks or not as the program has set the channel.
        if unsafe { hooks::read(fd, (&raw mut event).cast(), size_of_val(&event)) } < 0 {
            return -1;
        }
        // SAFETY: the buffer is from the command that this thread is executing.
        let take = |channel| unsafe { cm::take_event(&channel, event.element, response_buffer) };
        match guarded(|| EventChannel::behind(fd).map(take).ok_or(Errno::EBADF)) {
            Ok(true) => return count as isize,
            Ok(false) => {}
            Err(_) => return -1,
        }
    }
}
