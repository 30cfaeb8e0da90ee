//! A lock that one verb takes and a later one releases, as `ibv_wr_start` and `ibv_wr_complete` do.

#![allow(unsafe_code)]

use std::cell::UnsafeCell;

use uhca_sys::{BiasedGuard, BiasedMutex};

#[derive(Default)]
pub struct BatchLock<T: 'static> {
    /// Only the thread that holds `value` touches this. It comes first, so that it is dropped
    /// first.
    held: UnsafeCell<Option<BiasedGuard<'static, T>>>,
    value: BiasedMutex<T>,
}

impl<T> BatchLock<T> {
    /// Waits until no other thread is inside.
    #[inline(always)]
    pub fn enter(&'static self) {
        let guard = self.value.lock();
        // SAFETY: this thread holds the lock now.
        unsafe { *self.held.get() = Some(guard) };
    }

    /// Gives `None` to a caller that has not entered, if no other thread has.
    ///
    /// # Safety
    /// No other thread may be inside, and `action` may not use this lock.
    #[inline(always)]
    pub unsafe fn with<R>(&self, action: impl FnOnce(&mut T) -> R) -> Option<R> {
        // SAFETY: the caller promises that no other thread is inside, and `action` does not
        // reenter.
        unsafe { (*self.held.get()).as_deref_mut() }.map(action)
    }

    /// # Safety
    /// No other thread may be inside.
    #[inline(always)]
    pub unsafe fn leave(&self) -> Option<BiasedGuard<'static, T>> {
        // SAFETY: the caller promises that no other thread is inside.
        unsafe { (*self.held.get()).take() }
    }
}
