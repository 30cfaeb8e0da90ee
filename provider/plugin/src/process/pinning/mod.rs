//! Sees what a program does to its address space, so that regions keep their pages.
//!
//! [`exports`] stands before libc for the program and its libraries, allocators included.
//! [`libc_calls`] catches what glibc does within itself, as when `free` unmaps a chunk or trims a
//! heap. [`sanitizer`] covers the allocators that make raw system calls. All end in [`calls`].

mod calls;
mod exports;
mod libc_calls;
mod sanitizer;

use std::sync::Once;
use std::sync::atomic::{AtomicU8, Ordering};

use nix::errno::Errno;
use uhca_hal::memory::memcheck;
use uhca_hal::memory::pin::{self, Pin, page_size};
use uhca_hal::{Memory, Registered};

use crate::process::elf;
use crate::process::fork::Global;
use crate::process::mappings::{self, Backing};

/// Sets the hooks up at the first registration. Returns whether they see all that libc does.
fn watch() -> bool {
    const BLIND: u8 = 1;
    const WATCHING: u8 = 2;
    static STATE: AtomicU8 = AtomicU8::new(0);
    static INSTALLING: Global<()> = Global::new(());
    if STATE.load(Ordering::Acquire) == 0 {
        // These take the dynamic linker's lock, so they come before any of ours.
        let is_preloaded = elf::is_preloaded();
        let hooks = sanitizer::Hooks::find();
        // Valgrind replaces glibc's allocator.
        let sites = (is_preloaded && !memcheck::is_watching()).then(libc_calls::CallSites::find);
        INSTALLING.with(|()| {
            if STATE.load(Ordering::Relaxed) != 0 {
                return;
            }
            if let Some(hooks) = hooks {
                hooks.install();
            }
            let redirected = sites.map_or(Ok(()), |sites| sites?.redirect());
            if let Err(errno) = redirected {
                log::warn!("cannot follow registered memory through `free` and `realloc`: {errno}");
            }
            let state = if is_preloaded && redirected.is_ok() { WATCHING } else { BLIND };
            STATE.store(state, Ordering::Release);
        });
    }
    STATE.load(Ordering::Acquire) == WATCHING
}

/// Pins the program's memory, if it has the rights.
#[allow(unsafe_code)]
pub fn pin(address: usize, len: usize, writable: bool) -> Result<(Registered, Pin), Errno> {
    let backing = mappings::check(address..address + len, writable)?;
    let is_watched = watch() && backing == Backing::Memory;
    let pin = Pin::new(address, len).map_err(|_| Errno::ENOMEM)?;
    // SAFETY: the range is the program's, and has these rights now. Either the hooks see what
    // becomes of it, or it is reached only through the kernel.
    let memory = unsafe { Registered::new(address, len, writable) }.pinned(&pin);
    Ok((if is_watched { memory } else { memory.guarded() }, pin))
}

/// Lets peers map the private pages that lie wholly inside a region which has just been pinned. The
/// pages at its ends may hold other data, so they stay.
#[allow(unsafe_code)]
pub fn share(memory: Memory) {
    /// Moving pages takes half a millisecond for each MiB, and for a moment twice their memory.
    const MOST_SHARED: usize = 1 << 30;
    static WARNING: Once = Once::new();
    let end = memory.address() + memory.len();
    let pages = memory.address().next_multiple_of(page_size())..end - end % page_size();
    if memory.is_guarded() || memory.pin_id().is_none() || pages.len() > MOST_SHARED {
        return log::info!("peers cannot map {memory:?}: it is too long, or may change unseen");
    }
    for part in mappings::movable_parts(pages) {
        // SAFETY: the part is private memory of that kind, and pinned. It would be guarded unless
        // the hooks saw what becomes of it.
        match unsafe { pin::share(part.clone()) } {
            Ok(true) => {}
            Ok(false) => WARNING.call_once(|| {
                log::warn!("without userfaultfd, no thread may write to memory while it is registered or deregistered");
            }),
            Err(errno) => log::warn!("peers cannot map {part:#x?}: {errno}"),
        }
    }
}
