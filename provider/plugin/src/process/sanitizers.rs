//! Keeps AddressSanitizer and ThreadSanitizer from taking the library for a fault of the program's.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::OnceLock;

use crate::process::elf::{global_function, next_function};

type Annotation = unsafe extern "C" fn(*const c_char, c_int);
type Synchronisation = unsafe extern "C" fn(*const c_void);

/// TSan sees the library's calls of `memcpy`, `free` and `read`, but not the locks between them.
struct Tsan {
    begin_ignoring: Annotation,
    end_ignoring: Annotation,
    release: Synchronisation,
    acquire: Synchronisation,
}

static TSAN: OnceLock<Tsan> = OnceLock::new();

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = find_tsan;

extern "C" fn find_tsan() {
    // SAFETY: the types are those of `sanitizer/tsan_interface.h` and of the dynamic annotations.
    let find = || unsafe {
        Some(Tsan {
            release: global_function(c"__tsan_release")?,
            acquire: global_function(c"__tsan_acquire")?,
            begin_ignoring: global_function(c"AnnotateIgnoreReadsBegin")?,
            end_ignoring: global_function(c"AnnotateIgnoreReadsEnd")?,
        })
    };
    if let Some(tsan) = find() {
        TSAN.get_or_init(|| tsan);
    }
}

/// Runs `body`, which must not unwind, with its accesses hidden from TSan as a device's are.
#[inline(always)]
pub fn unobserved<T>(body: impl FnOnce() -> T) -> T {
    let tsan = TSAN.get();
    if let Some(tsan) = tsan {
        // SAFETY: it takes the name of a source file and a line.
        unsafe { (tsan.begin_ignoring)(c"uhca".as_ptr(), 0) };
    }
    let result = body();
    if let Some(tsan) = tsan {
        // SAFETY: it takes the name of a source file and a line.
        unsafe { (tsan.end_ignoring)(c"uhca".as_ptr(), 0) };
    }
    result
}

/// Tells TSan that what a thread has done before it posts comes before any later completion.
#[inline(always)]
pub fn before_posting() {
    if let Some(tsan) = TSAN.get() {
        // SAFETY: the address only names the relation.
        unsafe { (tsan.release)((&raw const TSAN).cast()) };
    }
}

/// The other half of [`before_posting`].
#[inline(always)]
pub fn after_completion() {
    if let Some(tsan) = TSAN.get() {
        // SAFETY: the address only names the relation.
        unsafe { (tsan.acquire)((&raw const TSAN).cast()) };
    }
}

/// GCC's ASan refuses to start behind a preloaded library, which might hide its `malloc`. This one
/// does not. `uhca run` says so in `ASAN_OPTIONS`; this serves a script that has set that anew.
#[cfg_attr(not(test), unsafe(no_mangle))]
#[cfg_attr(test, allow(dead_code))]
extern "C" fn __asan_default_options() -> *const c_char {
    // SAFETY: that is the function's type, and it returns a C string.
    let theirs = unsafe {
        next_function::<extern "C" fn() -> *const c_char>(c"__asan_default_options")
            .map(|function| function())
            .filter(|options| !options.is_null() && !CStr::from_ptr(*options).is_empty())
    };
    theirs.unwrap_or(c"verify_asan_link_order=0".as_ptr())
}
