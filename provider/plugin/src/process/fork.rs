//! Keeps a forked child apart from its parent.
//!
//! A child has copies of its parent's objects, with whatever locks other threads held, and shares
//! its sockets and pipes. So each object remembers its [`Origin`], and the few process-wide tables
//! are [`Global`]s, which are never locked during a fork.
//!
//! A program that closes descriptors which are not its own is in the same position as a child: the
//! numbers that the old objects remember may be its own files by now.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard};

pub use uhca_engine::lock;

/// The generation counts up in each forked child, and with [`disown_all`].
static GENERATION: AtomicU32 = AtomicU32::new(0);
static GATE: Mutex<()> = Mutex::new(());

thread_local! {
    // This has no destructor, so that it also works in a thread that is ending.
    static HELD: Cell<Option<ManuallyDrop<MutexGuard<'static, ()>>>> = const { Cell::new(None) };
}

/// The process in which an object was made.
#[derive(Debug, Clone, Copy)]
pub struct Origin(u32);

impl Origin {
    pub fn here() -> Self {
        watch();
        Self(GENERATION.load(Ordering::Relaxed))
    }

    #[inline]
    pub fn is_inherited(self) -> bool {
        self.0 != GENERATION.load(Ordering::Relaxed)
    }
}

/// Has all objects that exist now count as inherited.
pub fn disown_all() {
    GENERATION.fetch_add(1, Ordering::Relaxed);
}

/// Keeps something inherited for good, so that its descriptors are never closed. Unlike
/// `mem::forget`, this leaves nothing for a leak checker to report.
pub fn abandon(value: impl Send + 'static) {
    static ABANDONED: Global<Vec<Box<dyn Send>>> = Global::new(Vec::new());
    ABANDONED.with(|all| all.push(Box::new(value)));
}

/// Tells an open pipe or socket from all others: its device and inode.
pub type Identity = (u64, u64);

pub fn identity(fd: RawFd) -> Option<Identity> {
    // SAFETY: the structure holds only integers, and the call takes any number.
    unsafe {
        let mut status: libc::stat = std::mem::zeroed();
        (libc::fstat(fd, &mut status) == 0).then_some((status.st_dev, status.st_ino))
    }
}

/// The sockets that a child must let go of, since they would keep RoCE's port bound.
static WITHHELD: Global<Vec<(RawFd, Identity)>> = Global::new(Vec::new());

pub fn withhold_from_children(socket: BorrowedFd) {
    let fd = socket.as_raw_fd();
    WITHHELD.with(|all| {
        all.retain(|&(other, was)| other != fd && identity(other) == Some(was));
        all.extend(identity(fd).map(|it| (fd, it)));
    });
}

/// Replaces the withheld sockets in a child. Each number stays taken, because an inherited object
/// still names it.
fn replace_withheld() {
    for (fd, _) in lock(&WITHHELD.0).drain(..).filter(|&(fd, was)| identity(fd) == Some(was)) {
        // SAFETY: the descriptor is still the library's, and the calls are allowed in a child.
        unsafe {
            let blank = libc::eventfd(0, libc::EFD_CLOEXEC);
            libc::dup3(blank, fd, libc::O_CLOEXEC);
            libc::close(blank);
        }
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
    GENERATION.fetch_add(1, Ordering::Relaxed);
    replace_withheld();
    after();
}
