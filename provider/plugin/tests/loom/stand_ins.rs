//! What the product's file finds in place of `std` and its neighbours.

pub mod sync {
    pub use loom::sync::{Mutex, MutexGuard, atomic};
    pub use real::sync::TryLockError;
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
