//! Keeps a forked child apart from its parent.
//!
//! A child has copies of its parent's objects, with whatever locks other threads held, and shares
//! its sockets and pipes. So each object remembers its [`Origin`], and the few process-wide tables
//! are [`Global`]s, which are never locked during a fork.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard};

pub use uhca_engine::lock;

/// How many forks lie between this process and the one that loaded the library.
static DEPTH: AtomicU32 = AtomicU32::new(0);
static GATE: Mutex<()> = Mutex::new(());

thread_local! {
    // Without a destructor, so that it also works in a thread that is ending.
    static HELD: Cell<Option<ManuallyDrop<MutexGuard<'static, ()>>>> = const { Cell::new(None) };
}

/// The process in which an object was made.
#[derive(Debug, Clone, Copy)]
pub struct Origin(u32);

impl Origin {
    pub fn here() -> Self {
        watch();
        Self(DEPTH.load(Ordering::Relaxed))
    }

    #[inline]
    pub fn is_inherited(self) -> bool {
        self.0 != DEPTH.load(Ordering::Relaxed)
    }
}

/// Process-wide state that a child can go on using.
pub struct Global<T>(Mutex<T>);

impl<T> Global<T> {
    pub const fn new(value: T) -> Self {
        Self(Mutex::new(value))
    }

    /// `action` holds up every fork and every other `Global`: it must be brief, and use none.
    pub fn with<R>(&self, action: impl FnOnce(&mut T) -> R) -> R {
        watch();
        let _gate = lock(&GATE);
        action(&mut lock(&self.0))
    }
}

fn watch() {
    static WATCHING: AtomicBool = AtomicBool::new(false);
    if !WATCHING.load(Ordering::Relaxed) && !WATCHING.swap(true, Ordering::Relaxed) {
        // SAFETY: the handlers stay mapped, and do only what is allowed in a child.
        unsafe { libc::pthread_atfork(Some(before), Some(after), Some(in_child)) };
    }
}

extern "C" fn before() {
    HELD.set(Some(ManuallyDrop::new(lock(&GATE))));
}

extern "C" fn after() {
    drop(HELD.take().map(ManuallyDrop::into_inner));
}

extern "C" fn in_child() {
    DEPTH.fetch_add(1, Ordering::Relaxed);
    after();
}
