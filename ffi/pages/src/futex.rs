//! Sleeping on a word of shared memory. A futex has 32 bits, which here are the word's low half.
#![allow(unsafe_code)]

use std::ptr::null;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use nix::sys::time::TimeSpec;

const _: () = assert!(cfg!(target_endian = "little"));

pub fn wake_all(word: &AtomicU64) {
    futex(word, libc::FUTEX_WAKE, i32::MAX.cast_unsigned(), null());
}

/// Sleeps while the word holds `value`. It may return early.
pub fn wait(word: &AtomicU64, value: u32, longest: Option<Duration>) {
    let timeout = longest.map(TimeSpec::from);
    futex(word, libc::FUTEX_WAIT, value, timeout.as_ref().map_or(null(), |it| it.as_ref()));
}

fn futex(word: &AtomicU64, operation: i32, value: u32, timeout: *const libc::timespec) {
    // SAFETY: the kernel only reads the word, which is mapped, and the caller's timeout.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), operation, value, timeout) };
}
