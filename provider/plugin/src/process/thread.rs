//! The library's own threads, which the program must not notice.

#![allow(unsafe_code)]

use std::sync::atomic::{AtomicI32, AtomicU32, Ordering};
use std::sync::{Arc, Condvar, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::signal::{SigSet, SigmaskHow};
use nix::unistd::{Pid, gettid};
use uhca_pages::shared::Page;

use crate::process::fork::lock;

/// The stack size is explicit, so that `RUST_MIN_STACK` has no say.
const STACK: usize = 2 << 20;
/// A thread cannot start while its maker holds the loader's lock, as a library's constructor does.
const LONGEST_START: Duration = Duration::from_millis(500);
/// A debugger may keep a thread that has ended in the process for as long as it likes.
const LONGEST_DEPARTURE: Duration = Duration::from_millis(100);

/// glibc's count of threads: the one that takes it to zero calls `exit`. Ours are left out of it, so
/// the process ends with the program's last thread. glibc exports it from release 2.34 on.
fn glibcs_count() -> Option<&'static AtomicU32> {
    let name = c"__nptl_nthreads";
    let version = c"GLIBC_PRIVATE";
    // SAFETY: both are C strings. The variable is an `unsigned int` that glibc changes atomically.
    unsafe {
        let address = libc::dlvsym(libc::RTLD_DEFAULT, name.as_ptr(), version.as_ptr());
        if address.is_null() {
            libc::dlerror();
        }
        address.cast::<AtomicU32>().as_ref()
    }
}

#[derive(Default)]
struct Start {
    id: AtomicI32,
    lock: Mutex<()>,
    has_happened: Condvar,
}

pub struct Thread {
    handle: JoinHandle<()>,
    start: Arc<Start>,
}

impl Thread {
    /// Starts a thread on which none of the program's signals is ever handled.
    pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> std::io::Result<Self> {
        // glibc ends the process if a new thread finds no memory for its thread-local variables. So
        // there must be room, and the program must not get to use it up before the thread has them.
        // The new thread cannot use what is free in the heap, so the address space is tried too.
        if !uhca_sys::heap::has_room(2 * STACK) || !Page::has_room(2 * STACK / 8) {
            return Err(Errno::ENOMEM.into());
        }
        // This is quick only while the process has one thread.
        uhca_sys::membarrier::register();
        let start = Arc::new(Start::default());
        let count = glibcs_count();
        let report = start.clone();
        let body = move || {
            report.id.store(gettid().as_raw(), Ordering::Relaxed);
            drop(lock(&report.lock));
            report.has_happened.notify_one();
            body();
            if let Some(count) = count {
                count.fetch_add(1, Ordering::Relaxed);
            }
        };
        let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
        let handle = std::thread::Builder::new().name(name.into()).stack_size(STACK).spawn(body);
        mask.thread_set_mask()?;
        let thread = Self { handle: handle?, start };
        if let Some(count) = count {
            count.fetch_sub(1, Ordering::Relaxed);
        }
        let Start { lock: mutex, has_happened, .. } = &*thread.start;
        drop(
            has_happened.wait_timeout_while(lock(mutex), LONGEST_START, |()| thread.id().is_none()),
        );
        Ok(thread)
    }

    /// The kernel's id for it, once it has started.
    pub fn id(&self) -> Option<Pid> {
        Some(self.start.id.load(Ordering::Relaxed)).filter(|&id| id != 0).map(Pid::from_raw)
    }

    /// Ends a `std::thread::park_timeout`.
    pub fn wake(&self) {
        self.handle.thread().unpark();
    }

    /// Returns once the kernel too has forgotten the thread, so that `unshare` and `setns` work.
    pub fn join(self) {
        let _ = self.handle.join();
        let id = self.start.id.load(Ordering::Relaxed);
        let since = Instant::now();
        // SAFETY: a signal of 0 is not sent.
        while unsafe { libc::syscall(libc::SYS_tgkill, std::process::id(), id, 0) } == 0
            && since.elapsed() < LONGEST_DEPARTURE
        {
            std::thread::yield_now();
        }
    }
}
