//! What the product's files find in place of `std`, the shared page and the kernel.

use real::boxed::Box;
use real::cell::Cell;

thread_local! {
    // All of a model's threads run on the thread of its test.
    static UNFENCED: Cell<Option<&'static str>> = const { Cell::new(None) };
}

loom::thread_local! {
    static ROLE: Cell<&'static str> = Cell::new("");
}

/// Checks `model` with no fences in the thread whose [`role`] is `unfenced`.
pub fn check(unfenced: Option<&'static str>, model: impl Fn() + Send + Sync + 'static) {
    UNFENCED.set(unfenced);
    let mut builder = loom::model::Builder::new();
    // Unbounded, the models take too long. LOOM_MAX_PREEMPTIONS asks for more.
    builder.preemption_bound.get_or_insert(3);
    builder.check(model);
}

pub fn role(name: &'static str) {
    ROLE.with(|role| role.set(name));
}

/// An `Arc` would add its own orderings, and its own schedules.
pub fn share<T>(value: T) -> &'static T {
    Box::leak(Box::new(value))
}

/// Ordinary memory: loom fails the model if two uses are not ordered. It does not see the lock.
#[derive(Default)]
pub struct Plain(real::sync::Mutex<loom::cell::Cell<u64>>);

impl Plain {
    pub fn replace(&self, value: u64) -> u64 {
        self.0.lock().unwrap().replace(value)
    }
}

pub mod sync {
    pub mod atomic {
        pub use loom::sync::atomic::Ordering;

        use crate::stand_ins::{ROLE, UNFENCED};

        /// Loom leaves two threads' stores to one word unordered, and so finds outcomes that
        /// coherence forbids. It does order swaps, so a store here is a swap that acquires nothing.
        #[derive(Default)]
        pub struct AtomicU64(loom::sync::atomic::AtomicU64);

        impl AtomicU64 {
            pub fn new(value: u64) -> Self {
                Self(value.into())
            }

            pub fn store(&self, value: u64, order: Ordering) {
                self.0
                    .swap(value, if order == Ordering::SeqCst { Ordering::Release } else { order });
            }
        }

        impl real::ops::Deref for AtomicU64 {
            type Target = loom::sync::atomic::AtomicU64;

            fn deref(&self) -> &Self::Target {
                &self.0
            }
        }

        pub fn fence(order: Ordering) {
            if UNFENCED.get() != Some(ROLE.with(|role| role.get())) {
                loom::sync::atomic::fence(order);
            }
        }
    }
}

pub mod thread {
    pub use loom::thread::yield_now;

    pub fn sleep(_: real::time::Duration) {
        yield_now();
    }
}

pub mod time {
    pub use real::time::Duration;

    /// Every wait has always been very long.
    pub struct Instant;

    impl Instant {
        pub fn now() -> Self {
            Self
        }

        pub fn elapsed(&self) -> Duration {
            Duration::from_secs(3600)
        }
    }
}

pub mod link {
    use crate::sync::atomic::AtomicU64;

    #[derive(Default)]
    pub struct Words {
        ranges: [AtomicU64; 4],
        shared_copy: [AtomicU64; 4],
        busy: AtomicU64,
        pid: AtomicU64,
        cookie: AtomicU64,
        borrows: AtomicU64,
    }

    #[derive(Clone, Copy)]
    pub struct ControlBlock<'a>(pub &'a Words);

    macro_rules! fields {
        ($($name:ident: $kind:ty),+) => {
            impl<'a> ControlBlock<'a> {$(
                pub fn $name(self) -> &'a $kind {
                    &self.0.$name
                }
            )+}
        };
    }

    fields!(ranges: [AtomicU64; 4], shared_copy: [AtomicU64; 4], busy: AtomicU64, pid: AtomicU64, cookie: AtomicU64, borrows: AtomicU64);
}

pub mod memory {
    use crate::sync::atomic::AtomicU64;
    use loom::sync::atomic::Ordering::{AcqRel, Relaxed};
    use real::cell::Cell;
    pub use real_hal::memory::{Fault, Memory, total};

    use super::Plain;

    /// Loans are not modelled. This lets their code compile, which calls a private method.
    #[allow(dead_code)]
    pub trait Lender {
        fn fetch(&self, _to: &[Memory], _address: usize) -> Result<(), Fault> {
            unreachable!()
        }

        fn store_after(&self, _written: &Memory, _source: Memory) -> bool {
            unreachable!()
        }
    }

    impl Lender for Memory<'_> {}

    #[derive(Default)]
    pub struct Kernel {
        /// The owner's memory. An address is an index.
        pub memory: [Plain; 2],
        /// Whether the accessor shows as stopped wherever it could be: outside the system call.
        pub stops: bool,
        pub in_call: AtomicU64,
    }

    thread_local! {
        pub static KERNEL: Cell<Option<&'static Kernel>> = const { Cell::new(None) };
    }

    #[derive(Clone, Copy)]
    pub struct Process {
        pub pid: u64,
        pub cookie: u64,
    }

    impl Process {
        pub fn cookie_range(self, _write: bool) -> [u64; 2] {
            [self.cookie, 8]
        }

        pub fn transfer(self, ranges: &[AtomicU64], _write: bool, local: &[Memory]) -> usize {
            let kernel = KERNEL.get().unwrap();
            // Stopping and going on pass through the scheduler's locks, which order memory.
            let enter = |inside| kernel.stops.then(|| kernel.in_call.swap(inside, AcqRel));
            enter(1);
            let goes = ranges[0].load(Relaxed) == self.cookie;
            if goes {
                kernel.memory[ranges[2].load(Relaxed) as usize].replace(1);
            }
            enter(0);
            if goes { total(local) } else { 0 }
        }

        pub fn is_running(self, _thread: u64) -> bool {
            let kernel = KERNEL.get().unwrap();
            !kernel.stops || kernel.in_call.fetch_add(0, AcqRel) != 0
        }
    }
}
