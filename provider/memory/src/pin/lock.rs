//! A lock that many threads take to read without sharing a cache line.

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use uhca_sys::bias::{Bias, Inside};
use uhca_sys::membarrier::this_thread;

const STRIPE_BITS: u32 = 5;
const STRIPES: usize = 1 << STRIPE_BITS;

#[derive(Default)]
#[repr(align(128))]
struct Stripe {
    /// Its favourite only reads.
    bias: Bias,
    lock: RwLock<()>,
}

impl Stripe {
    #[inline(never)]
    fn read(&self) -> RwLockReadGuard<'_, ()> {
        let guard = self.lock.read().unwrap_or_else(PoisonError::into_inner);
        self.bias.on_locked();
        guard
    }

    fn write(&self) -> RwLockWriteGuard<'_, ()> {
        let guard = self.lock.write().unwrap_or_else(PoisonError::into_inner);
        self.bias.revoke();
        guard
    }
}

/// A reader locks one stripe, and a writer all.
#[derive(Default)]
pub struct StripedLock<T> {
    stripes: [Stripe; STRIPES],
    value: UnsafeCell<T>,
}

// SAFETY: the guards give the value to many readers or to one writer, as those of `RwLock` do.
unsafe impl<T: Send + Sync> Sync for StripedLock<T> {}

pub struct ReadGuard<'a, T> {
    _hold: Result<Inside<'a>, RwLockReadGuard<'a, ()>>,
    value: &'a UnsafeCell<T>,
}

pub struct WriteGuard<'a, T> {
    _stripes: [RwLockWriteGuard<'a, ()>; STRIPES],
    value: &'a UnsafeCell<T>,
}

impl<T> StripedLock<T> {
    #[inline(always)]
    fn own_stripe(&self) -> &Stripe {
        let hash = (this_thread() as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        &self.stripes[(hash >> (u64::BITS - STRIPE_BITS)) as usize]
    }

    #[inline(always)]
    pub fn read_as_favourite<R>(&self, look: impl FnOnce(&T) -> R) -> Option<R> {
        let _inside = self.own_stripe().bias.try_enter()?;
        // SAFETY: a writer would wait until this thread is outside.
        Some(look(unsafe { &*self.value.get() }))
    }

    #[inline(always)]
    pub fn read(&self) -> ReadGuard<'_, T> {
        let stripe = self.own_stripe();
        ReadGuard {
            _hold: stripe.bias.try_enter().ok_or_else(|| stripe.read()),
            value: &self.value,
        }
    }

    pub fn write(&self) -> WriteGuard<'_, T> {
        WriteGuard { _stripes: self.stripes.each_ref().map(Stripe::write), value: &self.value }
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
