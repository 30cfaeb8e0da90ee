//! The lock of the data path's objects, which are mostly used by one thread.

#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};

use crate::bias::{Bias, Inside};

/// A mutex with a [`Bias`]. A panic does not poison it.
#[derive(Default)]
pub struct BiasedMutex<T> {
    bias: Bias,
    lock: Mutex<()>,
    value: UnsafeCell<T>,
}

// SAFETY: the guards give the value to one thread at a time.
unsafe impl<T: Send> Sync for BiasedMutex<T> {}

enum Hold<'a> {
    Favourite { _inside: Inside<'a> },
    Locked { _guard: MutexGuard<'a, ()> },
}

pub struct BiasedGuard<'a, T> {
    _hold: Hold<'a>,
    value: &'a UnsafeCell<T>,
    exclusive: PhantomData<&'a mut T>,
}

impl<T> BiasedMutex<T> {
    pub fn new(value: T) -> Self {
        Self { bias: Bias::default(), lock: Mutex::new(()), value: UnsafeCell::new(value) }
    }

    #[inline(always)]
    pub fn lock(&self) -> BiasedGuard<'_, T> {
        self.guard(match self.bias.try_enter() {
            Some(inside) => Hold::Favourite { _inside: inside },
            None => Hold::Locked { _guard: self.lock_slowly() },
        })
    }

    /// Fails if another thread holds the real lock. It does wait for a favourite.
    #[inline(always)]
    pub fn try_lock(&self) -> Option<BiasedGuard<'_, T>> {
        Some(self.guard(match self.bias.try_enter() {
            Some(inside) => Hold::Favourite { _inside: inside },
            None => Hold::Locked { _guard: self.try_lock_slowly()? },
        }))
    }

    #[inline(never)]
    fn lock_slowly(&self) -> MutexGuard<'_, ()> {
        self.take_over(self.lock.lock().unwrap_or_else(PoisonError::into_inner))
    }

    #[inline(never)]
    fn try_lock_slowly(&self) -> Option<MutexGuard<'_, ()>> {
        match self.lock.try_lock() {
            Ok(guard) => Some(self.take_over(guard)),
            Err(TryLockError::Poisoned(poisoned)) => Some(self.take_over(poisoned.into_inner())),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    #[inline(always)]
    fn take_over<'a>(&self, guard: MutexGuard<'a, ()>) -> MutexGuard<'a, ()> {
        self.bias.revoke();
        self.bias.on_locked();
        guard
    }

    #[inline(always)]
    fn guard<'a>(&'a self, hold: Hold<'a>) -> BiasedGuard<'a, T> {
        BiasedGuard { _hold: hold, value: &self.value, exclusive: PhantomData }
    }
}

impl<T> Deref for BiasedGuard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: any other thread would wait for the hold.
        unsafe { &*self.value.get() }
    }
}

impl<T> DerefMut for BiasedGuard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: any other thread would wait for the hold, and the guard is borrowed exclusively.
        unsafe { &mut *self.value.get() }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering};

    use super::*;

    #[test]
    fn a_thread_that_breaks_in_on_the_favourite_loses_no_update() {
        crate::membarrier::register();
        let count = BiasedMutex::new(0u64);
        let is_biased = AtomicBool::new(false);
        let add = || {
            let mut count = count.lock();
            *count = std::hint::black_box(*count) + 1;
            matches!(count._hold, Hold::Favourite { .. })
        };
        let mut added = 0;
        std::thread::scope(|scope| {
            let intruder = scope.spawn(|| {
                for _ in 0..100 {
                    while !is_biased.swap(false, Ordering::Relaxed) {
                        std::thread::yield_now();
                    }
                    add();
                }
            });
            while !intruder.is_finished() {
                is_biased.fetch_or(add() || !crate::membarrier::is_available(), Ordering::Relaxed);
                added += 1;
            }
        });
        assert_eq!(*count.lock(), added + 100);
    }
}
