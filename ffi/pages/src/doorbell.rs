//! The page through which peers wake a process, and see that it has ended.
//!
//! It is a futex and not a socket, so that a process needs no file descriptor for a peer.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use crate::futex;
use crate::shared::{Page, Rights};

const RUNG: usize = 1;
/// A robust futex: it holds the id of the thread in [`Doorbell::run_as_owner`], which the kernel replaces
/// with `OWNER_DIED`.
const LIFE: usize = 16;
const OWNER_DIED: u64 = 1 << 30;
const WORDS: usize = LIFE + 1;

/// The kernel's `struct robust_list_head`.
#[repr(C)]
struct RobustList {
    first: *const *const RobustList,
    futex_offset: isize,
    pending: usize,
}

#[derive(Debug)]
pub struct Doorbell(Page);

impl Doorbell {
    /// The bit that says that a peer has closed a link. The lowest bits stand for endpoints.
    pub const HANG_UP: u32 = 1 << 31;

    /// Makes a doorbell, and the file descriptor for the peers.
    pub fn create() -> io::Result<(Self, OwnedFd)> {
        Page::create("uhca-doorbell", WORDS, Rights::ReadWrite).map(|(page, fd)| (Self(page), fd))
    }

    pub fn open(fd: BorrowedFd) -> io::Result<Self> {
        Page::open(fd, WORDS, Rights::ReadWrite).map(Self)
    }

    /// Sets the bits. It wakes the owner even if some were set: whoever did that may be stopped.
    pub fn ring(&self, bits: u32) {
        self.0[RUNG].fetch_or(bits.into(), Ordering::Release);
        futex::wake_all(&self.0[RUNG]);
    }

    /// Takes the bits that have been rung. There are none if the time is up.
    pub fn wait(&self, longest: Duration) -> u32 {
        if !longest.is_zero() && self.0[RUNG].load(Ordering::Relaxed) == 0 {
            futex::wait(&self.0[RUNG], 0, Some(longest));
        }
        self.0[RUNG].swap(0, Ordering::Acquire) as u32
    }

    /// Shows the process as alive while `body` runs. The kernel ends that at an exit, a kill or an
    /// `exec`, whatever a forked child holds. `body` must take no robust mutex, and not panic.
    pub fn run_as_owner(&self, body: impl FnOnce()) {
        let life: &AtomicU64 = &self.0[LIFE];
        let mut entry: *const RobustList = null();
        let futex_offset = life.as_ptr().addr().wrapping_sub((&raw const entry).addr()) as isize;
        let entry = &raw mut entry;
        let list = RobustList { first: entry, futex_offset, pending: 0 };
        let mut former = null_mut::<RobustList>();
        let mut size = 0usize;
        // SAFETY: the list is a ring of one entry, and the thread has its former list back before
        // this one leaves the stack.
        unsafe {
            entry.write(&raw const list);
            let is_watched = libc::syscall(libc::SYS_get_robust_list, 0, &mut former, &mut size)
                == 0
                && libc::syscall(libc::SYS_set_robust_list, &list, size_of_val(&list)) == 0;
            if is_watched {
                life.store(libc::gettid() as u64, Ordering::Release);
            }
            body();
            life.store(OWNER_DIED, Ordering::Release);
            if is_watched {
                libc::syscall(libc::SYS_set_robust_list, former, size);
            }
        }
    }

    /// Whether the owner is alive, if its kernel tells. Any peer could make this lie.
    #[inline]
    pub fn is_owner_alive(&self) -> Option<bool> {
        Some(self.0[LIFE].load(Ordering::Acquire))
            .filter(|&it| it != 0)
            .map(|it| it & OWNER_DIED == 0)
    }
}
