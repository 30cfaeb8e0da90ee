//! The libc functions that libibverbs calls instead of a provider, rebound in libibverbs alone.
//!
//! They keep to the rules in [`libc_calls`](crate::shim::libc_calls).

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_ulong, c_void};

use nix::errno::Errno;
use uhca_control::event::EventRecord;
use uhca_verbs::{RDMA_VERBS_IOCTL, ib_uverbs_async_event_desc, ib_uverbs_ioctl_hdr};
use zerocopy::FromZeros;

use super::{devices, ioctl};
use crate::client::events::{Event, EventQueue, QueueId};
use crate::process::boundary::{self, uncancellable};
use crate::process::elf::SharedObject;
use crate::shim::adopted::{self, commands};
use crate::shim::libc_calls::{aside, real};
use crate::verbs::channel;
use crate::verbs::context::Context;
use crate::verbs::library::DRIVER_ID;

const ASYNC_EVENT_SIZE: usize = size_of::<ib_uverbs_async_event_desc>();
const COMPLETION_EVENT_SIZE: usize = size_of::<u64>();

pub fn install(libibverbs: &SharedObject) -> Result<(), String> {
    // Which name a function is imported by depends on the glibc that libibverbs was built for.
    let hooks = [
        (c"close", close as *const ()),
        (c"ioctl", ioctl as *const ()),
        (c"open", open as *const ()),
        (c"open64", open as *const ()),
        (c"pthread_cond_wait", cond_wait as *const ()),
        (c"read", read as *const ()),
        (c"stat", stat as *const ()),
        (c"stat64", stat as *const ()),
        (c"write", write as *const ()),
        (c"__xstat", xstat as *const ()),
        (c"__xstat64", xstat as *const ()),
    ];
    // SAFETY: each hook has its namesake's signature. On the supported architectures, variadic
    // integer arguments are passed as fixed ones are.
    let rebound = unsafe { libibverbs.rebind(&hooks.map(|(name, hook)| (name, hook as usize))) }
        .map_err(|errno| format!("its imports cannot be rebound: {errno}"))?;
    let is_rebound = |stem: &&str| rebound.iter().any(|name| name.to_string_lossy().contains(stem));
    match ["close", "ioctl", "open", "read", "stat"].into_iter().find(|stem| !is_rebound(stem)) {
        Some(missing) => Err(format!("it does not import `{missing}` by a known name")),
        None => Ok(()),
    }
}

/// Swaps the node of one of our devices for a character device that every system has.
///
/// # Safety
/// `path` must be a C string.
#[inline(never)]
unsafe fn redirect(path: *const c_char) -> *const c_char {
    // SAFETY: the caller promises that `path` is a C string.
    if boundary::guard(|| Ok(devices::is_node(unsafe { CStr::from_ptr(path) }))) != Ok(true) {
        return path;
    }
    devices::stand_in_node().as_ptr()
}

unsafe extern "C-unwind" fn open(path: *const c_char, flags: c_int, mode: libc::mode_t) -> c_int {
    // SAFETY: the arguments are those of a call to `open`.
    unsafe { real::open(redirect(path), flags, mode) }
}

unsafe extern "C" fn stat(path: *const c_char, out: *mut libc::stat) -> c_int {
    // SAFETY: the arguments are those of a call to `stat`.
    unsafe { libc::stat(redirect(path), out) }
}

unsafe extern "C" fn xstat(_version: c_int, path: *const c_char, out: *mut libc::stat) -> c_int {
    // SAFETY: 64-bit systems have only one version of the structure.
    unsafe { stat(path, out) }
}

pub unsafe extern "C-unwind" fn close(fd: c_int) -> c_int {
    aside(|| {
        adopted::close(fd);
        EventQueue::withdraw(fd);
    });
    // SAFETY: the descriptor is the caller's to close.
    unsafe { real::close(fd) }
}

unsafe extern "C" fn ioctl(fd: c_int, request: c_ulong, argument: *mut c_void) -> c_int {
    let header = argument.cast::<ib_uverbs_ioctl_hdr>();
    // SAFETY: the argument of this request is a command; others go on unchanged.
    unsafe {
        if request as u32 != RDMA_VERBS_IOCTL {
            return libc::ioctl(fd, request, argument);
        }
        if (*header).driver_id == DRIVER_ID {
            return boundary::guard(|| uncancellable(|| ioctl::serve(fd, header)))
                .map_or(-1, |()| 0);
        }
        aside(|| commands::Ioctl::new(fd, header).before());
        let result = libc::ioctl(fd, request, argument);
        if result == 0 {
            aside(|| commands::Ioctl::new(fd, header).after());
        }
        result
    }
}

unsafe extern "C-unwind" fn write(fd: c_int, buffer: *const c_void, count: usize) -> isize {
    // SAFETY: the arguments are those of a call to `write`.
    unsafe {
        let result = real::write(fd, buffer, count);
        if result == count as isize {
            aside(|| commands::after_write(fd, std::slice::from_raw_parts(buffer.cast(), count)));
        }
        result
    }
}

/// libibverbs waits only to destroy an object, and looks at its counters again on each return.
unsafe extern "C-unwind" fn cond_wait(
    condition: *mut libc::pthread_cond_t,
    mutex: *mut libc::pthread_mutex_t,
) -> c_int {
    // SAFETY: the arguments are those of a call to `pthread_cond_wait`, so the mutex is held.
    unsafe {
        match aside(|| adopted::acknowledge_unread(condition)) {
            Some(true) => 0,
            _ => real::pthread_cond_wait(condition, mutex),
        }
    }
}

pub unsafe extern "C-unwind" fn read(fd: c_int, buffer: *mut c_void, count: usize) -> isize {
    let queue = match count {
        ASYNC_EVENT_SIZE | COMPLETION_EVENT_SIZE => queue_behind(fd),
        _ => Ok(None),
    };
    let queue = match queue {
        Ok(Some(queue)) => queue,
        // SAFETY: the arguments are those of a call to `read`.
        Ok(None) => return unsafe { real::read(fd, buffer, count) },
        Err(_) => return -1,
    };
    if count == COMPLETION_EVENT_SIZE {
        aside(|| channel::before_blocking(fd, queue));
    }
    loop {
        let mut record = EventRecord::new_zeroed();
        // SAFETY: any bytes make a record. They are written whole, so they are read whole.
        match unsafe { real::read(fd, (&raw mut record).cast(), size_of::<EventRecord>()) } {
            -1 => return -1,
            // Another thread has closed the context or channel. A reader of the kernel's files
            // sleeps on then, and programs count on that: they would go on to use freed memory.
            0 => return real::pause() as isize,
            _ => {}
        }
        match event_for(fd, queue, record) {
            Ok(Some(Event { element, event_type })) => {
                let event = ib_uverbs_async_event_desc { element, event_type, reserved: 0 };
                // SAFETY: the buffer has `count` bytes. A completion event is the element alone.
                unsafe { buffer.copy_from((&raw const event).cast(), count) };
                return count as isize;
            }
            Ok(None) => {}
            Err(_) => return -1,
        }
    }
}

#[inline(never)]
fn queue_behind(fd: c_int) -> Result<Option<QueueId>, Errno> {
    let find = || EventQueue::behind(fd).map(|queue| queue.id()).transpose();
    let find_again = |_| {
        Context::reopen_behind(fd);
        find()
    };
    boundary::guard(|| uncancellable(|| find().or_else(find_again)))
}

#[inline(never)]
fn event_for(fd: c_int, id: QueueId, record: EventRecord) -> Result<Option<Event>, Errno> {
    boundary::guard(|| {
        uncancellable(|| {
            let queue = EventQueue::behind(fd).filter(|queue| queue.id() == Ok(id));
            queue.ok_or(Errno::EBADF)?.event_for(record)
        })
    })
}
