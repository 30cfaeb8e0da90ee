//! A way past a lock, without any atomic read-modify-write, for the one thread that keeps taking it.
//!
//! That thread, the *favourite*, marks itself inside and then checks that it is still the favourite.
//! Any other takes the real lock, ends the bias, and then waits until the mark is gone. With a fence
//! inside each, one sees the other; and the other pays for both fences.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicUsize};

use crate::membarrier::{self, this_thread};

/// So many threads can be the favourite, one after another. Each keeps a mark of its own, since one
/// that is held up may set and clear its mark long after its time.
const SEATS: usize = 4;

/// A thread becomes the favourite when it has taken the lock `STREAK` times in a row. The default
/// repays the microseconds that it takes to end a bias.
#[derive(Default)]
pub struct Bias<const STREAK: u32 = 1024> {
    /// The favourite plus the index of its seat, or zero.
    favourite: AtomicUsize,
    marks: [AtomicU32; SEATS],
    seats: [AtomicUsize; SEATS],
    last_thread: AtomicUsize,
    streak: AtomicU32,
}

/// While this lasts, [`Bias::revoke`] waits.
pub struct Inside<'a> {
    favourite: &'a AtomicUsize,
    mark: &'a AtomicU32,
}

impl Drop for Inside<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.mark.store(0, Release);
        membarrier::light();
        if self.favourite.load(Relaxed) == 0 {
            membarrier::wake(self.mark);
        }
    }
}

impl<const STREAK: u32> Bias<STREAK> {
    /// Lets the favourite in, unless it is inside already.
    #[inline(always)]
    pub fn try_enter(&self) -> Option<Inside<'_>> {
        let favourite = self.favourite.load(Relaxed);
        // For any other thread this is far beyond the seats.
        let mark = self.marks.get(favourite ^ this_thread())?;
        if mark.load(Relaxed) != 0 {
            return None;
        }
        mark.store(1, Relaxed);
        membarrier::light();
        let inside = Inside { favourite: &self.favourite, mark };
        (self.favourite.load(Relaxed) == favourite).then_some(inside)
    }

    /// Counts towards the streak of a thread that holds the real lock, be it only to read.
    #[inline]
    pub fn on_locked(&self) {
        let thread = this_thread();
        let is_same = self.last_thread.load(Relaxed) == thread;
        let streak = if is_same { self.streak.load(Relaxed) + 1 } else { 1 };
        self.last_thread.store(thread, Relaxed);
        self.streak.store(streak % STREAK, Relaxed);
        if streak == STREAK && membarrier::is_available() {
            self.favour(thread);
        }
    }

    #[cold]
    fn favour(&self, thread: usize) {
        let take = |seat: &AtomicUsize| {
            let taken = seat.compare_exchange(0, thread, Relaxed, Relaxed);
            taken.is_ok() || taken == Err(thread)
        };
        if let Some(seat) = self.seats.iter().position(take) {
            let _ = self.favourite.compare_exchange(0, thread + seat, Relaxed, Relaxed);
        }
    }

    /// Ends the bias, and waits until the favourite is outside. The caller holds the real lock alone.
    #[inline]
    pub fn revoke(&self) {
        let favourite = self.favourite.load(Relaxed);
        if favourite != 0 {
            self.evict(&self.marks[favourite % SEATS]);
        }
    }

    #[cold]
    fn evict(&self, mark: &AtomicU32) {
        self.favourite.store(0, Relaxed);
        self.streak.store(0, Relaxed);
        membarrier::heavy();
        while mark.load(Acquire) != 0 {
            membarrier::wait(mark, 1);
        }
    }
}
