//! A lock that many threads take to read without sharing a cache line.

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

const STRIPE_BITS: u32 = 5;
const STRIPES: usize = 1 << STRIPE_BITS;

#[derive(Default)]
#[repr(align(128))]
struct Stripe(RwLock<()>);

/// A reader locks one stripe, and a writer all.
#[derive(Default)]
pub struct StripedLock<T> {
    stripes: [Stripe; STRIPES],
    value: UnsafeCell<T>,
}

// SAFETY: the guards give the value to many readers or to one writer, as those of `RwLock` do.
unsafe impl<T: Send + Sync> Sync for StripedLock<T> {}

pub struct ReadGuard<'a, T> {
    _stripe: RwLockReadGuard<'a, ()>,
    value: &'a UnsafeCell<T>,
}

pub struct WriteGuard<'a, T> {
    _stripes: [RwLockWriteGuard<'a, ()>; STRIPES],
    value: &'a UnsafeCell<T>,
}

impl<T> StripedLock<T> {
    #[inline]
    pub fn read(&self) -> ReadGuard<'_, T> {
        // A thread-local variable will not do: glibc may call `malloc` to find it.
        // SAFETY: the call only reads the thread pointer.
        let thread = unsafe { libc::pthread_self() } as u64;
        let index = thread.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - STRIPE_BITS);
        let stripe = self.stripes[index as usize].0.read().unwrap_or_else(PoisonError::into_inner);
        ReadGuard { _stripe: stripe, value: &self.value }
    }

    pub fn write(&self) -> WriteGuard<'_, T> {
        let stripes = self.stripes.each_ref();
        let stripes = stripes.map(|it| it.0.write().unwrap_or_else(PoisonError::into_inner));
        WriteGuard { _stripes: stripes, value: &self.value }
    }
}

impl<T> Deref for ReadGuard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: a writer would need the stripe that this guard holds.
        unsafe { &*self.value.get() }
    }
}

impl<T> Deref for WriteGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: this guard holds every stripe.
        unsafe { &*self.value.get() }
    }
}

impl<T> DerefMut for WriteGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this guard holds every stripe, and is borrowed exclusively.
        unsafe { &mut *self.value.get() }
    }
}
