//! The product's own `Bias`, under the schedules and reorderings that loom explores. It gets loom's
//! atomics because this crate stands in for `std`.

#![no_std]

extern crate self as std;
#[macro_use]
extern crate std as real;

#[path = "../src/bias.rs"]
mod bias;

use loom::cell::Cell;
use loom::sync::{Arc, Mutex};
pub use real::*;

use crate::bias::Bias;

pub mod sync {
    pub use loom::sync::atomic;
}

mod membarrier {
    use loom::sync::atomic::{AtomicU32, Ordering, fence};
    use real::cell::Cell;

    thread_local! {
        // All of a model's threads run on the thread of its test.
        pub static HAS_HEAVY_HALF: Cell<bool> = const { Cell::new(true) };
    }

    loom::thread_local! {
        pub static THREAD: Cell<usize> = Cell::new(64);
    }

    pub fn this_thread() -> usize {
        THREAD.with(Cell::get)
    }

    pub fn is_available() -> bool {
        true
    }

    pub fn light() {
        fence(Ordering::SeqCst);
    }

    pub fn heavy() {
        if HAS_HEAVY_HALF.get() {
            fence(Ordering::SeqCst);
        }
    }

    pub fn wait(_: &AtomicU32, _: u32) {
        loom::thread::yield_now();
    }

    pub fn wake(_: &AtomicU32) {}
}

/// Loom fails the model if two uses of `count` are not ordered.
#[derive(Default)]
struct Counter {
    bias: Bias<1>,
    lock: Mutex<()>,
    count: real::sync::Mutex<Cell<u32>>,
}

impl Counter {
    fn add(&self) -> u32 {
        let inside = self.bias.try_enter();
        let _guard = inside.is_none().then(|| {
            let guard = self.lock.lock().unwrap();
            self.bias.revoke();
            self.bias.on_locked();
            guard
        });
        let count = self.count.lock().unwrap();
        count.set(count.get() + 1);
        count.get()
    }
}

/// Each thread becomes the favourite whenever it takes the real lock.
fn contend() {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(3);
    builder.check(|| {
        let counter = Arc::new(Counter::default());
        counter.add();
        let shared = counter.clone();
        let other = loom::thread::spawn(move || {
            membarrier::THREAD.with(|thread| thread.set(128));
            shared.add();
            shared.add();
        });
        counter.add();
        counter.add();
        other.join().unwrap();
        assert_eq!(counter.add(), 6);
    });
}

#[test]
fn one_thread_at_a_time_is_inside_while_the_bias_changes_hands() {
    contend();
}

#[test]
#[should_panic(expected = "Causality violation")]
fn a_bias_cannot_end_without_the_heavy_fence() {
    membarrier::HAS_HEAVY_HALF.set(false);
    contend();
}
