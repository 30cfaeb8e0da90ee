//! How one side of a ring sleeps without missing what the other side does.
//!
//! The sleeper raises a flag and then looks at the ring; the other side changes the ring and then
//! looks at the flag. With a full fence inside each, at least one of them sees the other.

use std::sync::atomic::{AtomicU64, Ordering, fence};

/// Raises the flag. The caller must check the ring once more before it sleeps.
pub fn ask(flag: &AtomicU64) {
    // Whoever lowers a flag that is still up rings the doorbell.
    if flag.load(Ordering::Relaxed) == 0 {
        flag.store(1, Ordering::Relaxed);
        fence(Ordering::SeqCst);
    }
}

pub fn withdraw(flag: &AtomicU64) {
    flag.store(0, Ordering::Relaxed);
}

/// Says whether the caller, which has changed the ring, must wake the other side. Each request is
/// answered once.
#[inline]
pub fn is_due(flag: &AtomicU64) -> bool {
    fence(Ordering::SeqCst);
    is_due_already(flag)
}

/// As [`is_due`], but it misses a request that is made this very moment. The caller owes an
/// [`is_due`] if this says no.
#[inline]
pub fn is_due_already(flag: &AtomicU64) -> bool {
    flag.load(Ordering::Relaxed) != 0 && flag.swap(0, Ordering::Relaxed) != 0
}
