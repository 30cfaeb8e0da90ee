//! Sees what a program does to its address space, so that regions keep their pages.
//!
//! [`exports`] stands before libc for the program and its libraries, allocators included.
//! [`libc_calls`] catches what glibc does within itself, as when `free` unmaps a chunk or trims a
//! heap. [`sanitizer`] covers the allocators that make raw system calls. All end in [`calls`].

mod calls;
mod exports;
mod libc_calls;
mod sanitizer;

use std::sync::atomic::{AtomicU8, Ordering};

use nix::errno::Errno;
use uhca_hal::Registered;
use uhca_hal::memory::memcheck;
use uhca_hal::memory::pin::Pin;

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
