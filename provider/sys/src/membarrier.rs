//! A fence in two unequal halves, and the other calls that a [`Bias`](crate::bias::Bias) needs.
//!
//! [`light`] in one thread and [`heavy`] in another order memory as two full fences would.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering, compiler_fence};
use std::time::Duration;

use crate::cancel::uncancellable;

const PRIVATE_EXPEDITED: c_int = 1 << 3;
const REGISTER_PRIVATE_EXPEDITED: c_int = 1 << 4;

static IS_REGISTERED: AtomicBool = AtomicBool::new(false);

fn membarrier(command: c_int) -> bool {
    // SAFETY: the call touches no memory.
    unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) == 0 }
}

/// Makes [`heavy`] available if the kernel allows it. That takes milliseconds once the process has
/// a second thread.
pub fn register() {
    if !is_available() {
        IS_REGISTERED.store(membarrier(REGISTER_PRIVATE_EXPEDITED), Ordering::Relaxed);
    }
}

#[inline]
pub fn is_available() -> bool {
    IS_REGISTERED.load(Ordering::Relaxed)
}

#[inline(always)]
pub fn light() {
    compiler_fence(Ordering::SeqCst);
}

/// Has every running thread of the process pass a full fence.
pub fn heavy() {
    if !membarrier(PRIVATE_EXPEDITED) {
        // A seccomp filter has come since. Each busy CPU takes a timer interrupt within this time.
        IS_REGISTERED.store(false, Ordering::Relaxed);
        uncancellable(|| std::thread::sleep(Duration::from_millis(20)));
    }
}

/// Names the calling thread by an aligned address. A thread-local variable will not do: glibc may
/// call `malloc` to find it.
#[inline(always)]
pub fn this_thread() -> usize {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: by the ABI, the thread pointer's first word is its own address.
    unsafe {
        let thread;
        std::arch::asm!("mov {}, fs:0", out(reg) thread, options(pure, nomem, nostack, preserves_flags));
        thread
    }
    #[cfg(not(target_arch = "x86_64"))]
    // SAFETY: the call only reads the thread pointer.
    unsafe {
        libc::pthread_self() as usize
    }
}

/// Sleeps while `word` holds `value`. It may return early.
pub fn wait(word: &AtomicU32, value: u32) {
    futex(word, libc::FUTEX_WAIT, value);
}

#[cold]
pub fn wake(word: &AtomicU32) {
    futex(word, libc::FUTEX_WAKE, 1);
}

fn futex(word: &AtomicU32, operation: c_int, value: u32) {
    let operation = operation | libc::FUTEX_PRIVATE_FLAG;
    // SAFETY: the kernel only reads the word.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), operation, value, 0usize) };
}
