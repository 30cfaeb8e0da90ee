//! The allocators of ASan, TSan, LSan and MSan, which unmap by raw system call.
//!
//! They give each large chunk a mapping of its own, and unmap that at the `free` or some time
//! later. Its addresses serve nothing else until then, so its pages can go aside at once.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;

use nix::errno::Errno;
use uhca_hal::memory::pin::changes::{self, Preserve};
use uhca_hal::memory::pin::page_size;

use crate::process::elf::global_function;

/// Chunks of up to this size share their pages with others.
const LARGEST_SHARING: usize = 128 * 1024;

type OnMalloc = extern "C" fn(*const c_void, usize);
type OnFree = unsafe extern "C" fn(*const c_void);

/// From `sanitizer/allocator_interface.h`.
#[derive(Clone, Copy)]
pub struct Hooks {
    install: unsafe extern "C" fn(OnMalloc, OnFree) -> c_int,
    is_allocated: unsafe extern "C" fn(*const c_void) -> c_int,
    size_of: unsafe extern "C" fn(*const c_void) -> usize,
}

static INSTALLED: OnceLock<Hooks> = OnceLock::new();

impl Hooks {
    pub fn find() -> Option<Self> {
        // SAFETY: the types are those of the header.
        unsafe {
            Some(Self {
                install: global_function(c"__sanitizer_install_malloc_and_free_hooks")?,
                is_allocated: global_function(c"__sanitizer_get_ownership")?,
                size_of: global_function(c"__sanitizer_get_allocated_size")?,
            })
        }
    }

    pub fn install(self) {
        extern "C" fn on_malloc(_: *const c_void, _: usize) {}
        INSTALLED.get_or_init(|| self);
        // SAFETY: both functions stay mapped.
        unsafe { (self.install)(on_malloc, on_free) };
    }
}

unsafe extern "C" fn on_free(chunk: *const c_void) {
    let Some(hooks) = INSTALLED.get().filter(|_| changes::is_needed()) else { return };
    // LSan passes on `free(NULL)`, and claims to own that.
    if chunk.is_null() {
        return;
    }
    // SAFETY: `is_allocated` takes any address but null, and `size_of` one that it has accepted.
    let len = unsafe { if (hooks.is_allocated)(chunk) == 0 { 0 } else { (hooks.size_of)(chunk) } };
    if len <= LARGEST_SHARING {
        return;
    }
    let errno = Errno::last_raw();
    let page = page_size();
    let pages = changes::pages(chunk.addr() - chunk.addr() % page, chunk.addr() % page + len);
    // SAFETY: the program frees the chunk. Its header may lie in the first page, which stays.
    unsafe {
        let _ = changes::discard(pages.start..pages.start + page, Preserve::Copy, || Ok(()));
        let _ = changes::discard(pages.start + page..pages.end, Preserve::Move, || Ok(()));
    }
    Errno::set_raw(errno);
}
