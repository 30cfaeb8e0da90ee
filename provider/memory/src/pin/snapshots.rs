//! A forked child gets its own copy of the [shared](super::sharing) pages, as of any private ones.
//!
//! The kernel leaves those pages out of a child. So the parent copies them just before the fork, and
//! the child moves the copies into the holes.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use super::Pins;
use super::kernel::{self, MappedVec};
use super::page_copy::copy_pages;
use super::shared_file::SharedFile;

#[derive(Clone, Copy)]
struct Snapshot {
    home: usize,
    copy: usize,
    len: usize,
}

struct Fork {
    snapshots: MappedVec<Snapshot>,
    file: Option<SharedFile>,
    _gate: MutexGuard<'static, ()>,
}

static GATE: Mutex<()> = Mutex::new(());

thread_local! {
    static FORK: Cell<Option<ManuallyDrop<Fork>>> = const { Cell::new(None) };
}

/// Pages that were shared between the copying and the fork would be missing in the child.
pub fn hold_up_forks() -> MutexGuard<'static, ()> {
    static WATCH: Once = Once::new();
    WATCH.call_once(|| {
        // SAFETY: the handlers stay mapped, and the child's makes only system calls.
        unsafe { libc::pthread_atfork(Some(take), Some(release), Some(install)) };
    });
    GATE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// It gives the table's lock up again: glibc next waits for threads that may be waiting for that.
extern "C" fn take() {
    let gate = GATE.lock().unwrap_or_else(PoisonError::into_inner);
    let mut fork = Fork { snapshots: MappedVec::default(), file: None, _gate: gate };
    if let Some(table) = Pins::get().map(|pins| pins.table.read()) {
        fork.file = table.sharing.file();
        for pages in table.sharing.moved_pages().filter(kernel::is_mapped) {
            let Ok(copy) = fork.snapshots.reserve(1).and_then(|()| kernel::map_like(&pages)) else {
                continue;
            };
            // SAFETY: shared pages are readable while the lock is held, and the mapping is new.
            unsafe { copy_pages(&pages, copy) };
            let _ = fork.snapshots.push(Snapshot { home: pages.start, copy, len: pages.len() });
        }
    }
    FORK.set(Some(ManuallyDrop::new(fork)));
}

extern "C" fn release() {
    let Some(fork) = FORK.take().map(ManuallyDrop::into_inner) else { return };
    for &Snapshot { copy, len, .. } in fork.snapshots.iter() {
        // SAFETY: the copy is ours, and nothing else knows it.
        unsafe { kernel::unmap(copy..copy + len) };
    }
}

extern "C" fn install() {
    let Some(fork) = FORK.take().map(ManuallyDrop::into_inner) else { return };
    for &Snapshot { home, copy, len } in fork.snapshots.iter() {
        // Another thread may have made the pages private in time, and then the child has them.
        let is_hole = kernel::fill_hole(&(home..home + len));
        // SAFETY: the copy is ours, and replaces only the mapping that was just made.
        unsafe {
            if !is_hole || kernel::move_over(&(copy..copy + len), home).is_err() {
                kernel::unmap(copy..copy + len);
            }
        }
    }
    if let Some(file) = fork.file {
        file.close();
    }
}
