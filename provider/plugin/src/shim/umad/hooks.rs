//! The libc functions through which libibumad reaches the kernel, rebound in libibumad alone.
//!
//! The rules for cancellation are those of [`libc_calls`](crate::shim::libc_calls). opensm cancels its receiver,
//! which then is in `poll`, and that is left alone.

#![allow(unsafe_code)]

use std::ffi::{c_char, c_int, c_ulong, c_void};
use std::os::fd::BorrowedFd;

use nix::errno::Errno;

use super::File;
use crate::process::boundary::{self, uncancellable};
use crate::process::elf::SharedObject;
use crate::process::logging;
use crate::shim::libc_calls::{aside, real};

unsafe extern "C-unwind" {
    fn __chk_fail() -> !;
    fn poll(fds: *mut libc::pollfd, count: libc::nfds_t, timeout: c_int) -> c_int;
}

/// Does nothing while libibumad is not loaded, and may be called again. Says whether it is.
pub fn install() -> bool {
    let libraries = SharedObject::defining(c"umad_open_port");
    libraries.iter().for_each(install_in);
    !libraries.is_empty()
}

fn install_in(library: &SharedObject) {
    let hooks = [
        (c"close", close as *const ()),
        (c"ioctl", ioctl as *const ()),
        (c"open", open as *const ()),
        (c"open64", open as *const ()),
        (c"__open_2", open as *const ()),
        (c"__open64_2", open as *const ()),
        (c"read", read as *const ()),
        (c"__read_chk", read_chk as *const ()),
        (c"write", write as *const ()),
    ];
    // SAFETY: each hook has its namesake's signature.
    // The `_2` forms create no file, so their mode is not looked at.
    if let Err(errno) = unsafe { library.rebind(&hooks.map(|(name, hook)| (name, hook as usize))) }
    {
        let path = library.path();
        logging::complain(format_args!(
            "cannot use {path}: its imports cannot be rebound: {errno}"
        ));
    }
}

/// Runs `body` with a descriptor that the caller has open, unless that is plainly none.
fn with_fd<T>(fd: c_int, body: impl FnOnce(BorrowedFd) -> T) -> Option<T> {
    // SAFETY: it is borrowed for the caller's own call. If it is not open, system calls say so.
    (fd >= 0).then(|| body(unsafe { BorrowedFd::borrow_raw(fd) }))
}

/// Runs `body` on the file behind `fd`. Gives `None` if `fd` is not a umad file of ours.
#[inline(never)]
fn on_file(
    fd: c_int,
    body: impl FnOnce(&File, BorrowedFd) -> Result<usize, Errno>,
) -> Option<isize> {
    let errno = Errno::last_raw();
    let run = || with_fd(fd, |fd| File::behind(fd).map(|file| body(&file, fd))).flatten();
    let Ok(done) = boundary::guard(|| uncancellable(run).transpose()) else { return Some(-1) };
    Errno::set_raw(errno);
    done.map(|count| count as isize)
}

unsafe extern "C-unwind" fn open(path: *const c_char, flags: c_int, mode: libc::mode_t) -> c_int {
    // SAFETY: the arguments are those of a call to `open`. That is our export, which knows the files.
    let fd = unsafe { real::open(path, flags, mode) };
    aside(|| with_fd(fd, File::forget_if_stale));
    fd
}

unsafe extern "C-unwind" fn close(fd: c_int) -> c_int {
    aside(|| with_fd(fd, File::forget));
    // SAFETY: the descriptor is the caller's to close.
    unsafe { real::close(fd) }
}

unsafe extern "C" fn ioctl(fd: c_int, request: c_ulong, argument: *mut c_void) -> c_int {
    // SAFETY: the arguments are those of a call to `ioctl`.
    unsafe {
        let serve = || on_file(fd, |file, _| file.ioctl(request as u32, argument).map(|()| 0));
        match File::knows(request as u32).then(serve).flatten() {
            Some(result) => result as c_int,
            None => libc::ioctl(fd, request, argument),
        }
    }
}

unsafe extern "C-unwind" fn write(fd: c_int, buffer: *const c_void, count: usize) -> isize {
    // SAFETY: the arguments are those of a call to `write`, so the buffer has `count` bytes.
    unsafe {
        let done = on_file(fd, |file, fd| {
            file.write(fd, &*std::ptr::slice_from_raw_parts(checked(buffer, count)?, count))
        });
        match done {
            Some(result) => result,
            None => real::write(fd, buffer, count),
        }
    }
}

unsafe extern "C-unwind" fn read(fd: c_int, buffer: *mut c_void, count: usize) -> isize {
    // SAFETY: the arguments are those of a call to `read`, so the buffer has room for `count` bytes.
    unsafe {
        loop {
            let done = on_file(fd, |file, fd| {
                file.read(fd, std::slice::from_raw_parts_mut(checked(buffer, count)?, count))
            });
            let Some(result) = done else { return real::read(fd, buffer, count) };
            let is_empty = result < 0 && Errno::last() == Errno::EAGAIN;
            if !is_empty || libc::fcntl(fd, libc::F_GETFL) & libc::O_NONBLOCK != 0 {
                return result;
            }
            if poll(&mut libc::pollfd { fd, events: libc::POLLIN, revents: 0 }, 1, -1) < 0 {
                return -1;
            }
        }
    }
}

unsafe extern "C-unwind" fn read_chk(
    fd: c_int,
    out: *mut c_void,
    count: usize,
    room: usize,
) -> isize {
    // SAFETY: the arguments are those of a call to `__read_chk`, and `count` is checked as libc
    // does.
    unsafe { if count > room { __chk_fail() } else { read(fd, out, count) } }
}

/// A negative length of libibumad's caller arrives as a huge count.
fn checked(buffer: *const c_void, count: usize) -> Result<*mut u8, Errno> {
    let is_buffer = !buffer.is_null() && count <= isize::MAX as usize;
    is_buffer.then_some(buffer.cast_mut().cast()).ok_or(Errno::EFAULT)
}
