//! What the product's file finds in place of `std` and its neighbours.

pub mod sync {
    pub use loom::sync::{Mutex, MutexGuard, atomic};
}

/// The bias has its own tests in `uhca-sys`.
pub struct BiasedMutex<T>(sync::Mutex<T>);
pub type BiasedGuard<'a, T> = sync::MutexGuard<'a, T>;

impl<T> BiasedMutex<T> {
    pub fn new(value: T) -> Self {
        Self(sync::Mutex::new(value))
    }

    pub fn lock(&self) -> BiasedGuard<'_, T> {
        fork::lock(&self.0)
    }

    pub fn try_lock(&self) -> Option<BiasedGuard<'_, T>> {
        self.0.try_lock().ok()
    }
}

pub mod thread {
    pub use loom::thread::yield_now;
}

pub mod process {
    pub use super::fork;
}

pub mod fork {
    use super::sync::{Mutex, MutexGuard};

    pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
        mutex.lock().unwrap()
    }

    #[derive(Clone, Copy)]
    pub struct Origin;

    impl Origin {
        pub fn here() -> Self {
            Self
        }

        pub fn is_inherited(self) -> bool {
            false
        }
    }
}

/// The clock stands still, so only its event ends a spin. No model lingers, or polls long enough to yield.
pub fn now() -> real::time::Duration {
    real::time::Duration::ZERO
}
