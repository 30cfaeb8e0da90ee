//! libc's functions that look a path up.

#![allow(unsafe_code)]

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::ptr::null_mut;

use nix::errno::Errno;

use super::{classify, nodes, with_path};
use crate::process::next::{self, Next};

type Text = *const c_char;
type Any = *mut c_void;

/// Each line is `[names] (arguments before the path; arguments behind it) -> result = its failure`.
/// With `via`, that function stands between the export and the real one instead of [`with_path`].
/// With `opens`, [`nodes::open`] comes first, and gets that argument.
macro_rules! interpose {
    ($([$($name:ident),+] $arguments:tt -> $result:ty = $failure:expr
        $(, $how:ident $what:ident)?;)*) => {
        $(interpose!(@each [$($name)+] $arguments $result, $failure, [$($how $what)?]);)*

        extern "C" fn find_all() {
            next::find_all(&[$($(&$name::NEXT,)+)*]);
        }
    };
    (@each [$($name:ident)+] $arguments:tt $result:ty, $failure:expr, $via:tt) => {
        $(interpose!(@one $name $arguments $result, $failure, $via);)+
    };
    (@one $name:ident ($($a:ident: $A:ty),*; $($b:ident: $B:ty),*) $result:ty, $failure:expr,
        [$($how:ident $what:ident)?]) => {
        mod $name {
            use super::*;

            pub static NEXT: Next = Next::new(concat!(stringify!($name), "\0"));

            // In the unit tests' executable these would hide nothing worth testing.
            #[cfg_attr(not(test), unsafe(no_mangle))]
            #[cfg_attr(test, allow(dead_code))]
            unsafe extern "C-unwind" fn $name($($a: $A,)* path: Text, $($b: $B),*) -> $result {
                type Real = unsafe extern "C-unwind" fn($($A,)* Text, $($B),*) -> $result;
                // SAFETY: the address is null, or that of this function's namesake.
                let real = unsafe { std::mem::transmute::<Any, Option<Real>>(NEXT.get()) };
                let Some(real) = real else {
                    Errno::ENOSYS.set();
                    return $failure;
                };
                // SAFETY: the arguments are those of a call to the real function.
                unsafe { interpose!(@call real, path, ($($a)*), ($($b)*) $(, $how $what)?) }
            }
        }
    };
    (@call $real:ident, $path:ident, ($($a:ident)*), ($($b:ident)*)) => {
        with_path($path, move |path| $real($($a,)* path, $($b),*))
    };
    (@call $real:ident, $path:ident, $before:tt, $behind:tt, opens $flags:ident) => {
        match nodes::open($path, $flags) {
            Some(fd) => fd,
            None => interpose!(@call $real, $path, $before, $behind),
        }
    };
    (@call $real:ident, $path:ident, (), ($($b:ident)*), via $via:ident) => {
        $via($real, $path, $($b),*)
    };
}

// On the supported architectures a variadic `mode` is passed as a fixed one is.
interpose! {
    [open, open64] (; flags: c_int, mode: c_uint) -> c_int = -1, opens flags;
    [openat, openat64] (dir: c_int; flags: c_int, mode: c_uint) -> c_int = -1, opens flags;
    [__open_2, __open64_2] (; flags: c_int) -> c_int = -1, opens flags;
    [__openat_2, __openat64_2] (dir: c_int; flags: c_int) -> c_int = -1, opens flags;
    [access, eaccess, euidaccess] (; mode: c_int) -> c_int = -1;
    [faccessat] (dir: c_int; mode: c_int, flags: c_int) -> c_int = -1;
    [fopen, fopen64] (; mode: Text) -> Any = null_mut();
    [freopen, freopen64] (; mode: Text, stream: Any) -> Any = null_mut();
    [opendir, canonicalize_file_name] (;) -> Any = null_mut();
    [scandir, scandir64] (; list: Any, filter: Any, compare: Any) -> c_int = -1;
    [chdir] (;) -> c_int = -1;
    [stat, stat64, lstat, lstat64, statfs, statfs64] (; out: Any) -> c_int = -1;
    [fstatat, fstatat64] (dir: c_int; out: Any, flags: c_int) -> c_int = -1;
    [statx] (dir: c_int; flags: c_int, mask: c_uint, out: Any) -> c_int = -1;
    [__xstat, __xstat64, __lxstat, __lxstat64] (version: c_int; out: Any) -> c_int = -1;
    [__fxstatat, __fxstatat64] (version: c_int, dir: c_int; out: Any, flags: c_int) -> c_int = -1;
    [readlink, listxattr, llistxattr] (; out: Any, size: usize) -> isize = -1;
    [readlinkat] (dir: c_int; out: Any, size: usize) -> isize = -1;
    [__readlink_chk] (; out: Any, size: usize, room: usize) -> isize = -1;
    [__readlinkat_chk] (dir: c_int; out: Any, size: usize, room: usize) -> isize = -1;
    [realpath] (; out: Any) -> Any = null_mut();
    [__realpath_chk] (; out: Any, room: usize) -> Any = null_mut();
    [getxattr, lgetxattr] (; name: Text, out: Any, size: usize) -> isize = -1;
    [glob, glob64] (; flags: c_int, on_error: Any, out: *mut Glob) -> c_int = libc::GLOB_ABORTED,
        via glob_through_exports;
}

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = find_all;

/// `glob_t`, with the members that the libc crate keeps private.
#[repr(C)]
struct Glob {
    results: [usize; 3],
    flags: c_int,
    /// `closedir`, `readdir`, `opendir`, `lstat` and `stat`.
    functions: [*const (); 5],
}

const _: () = assert!(size_of::<Glob>() == size_of::<libc::glob_t>());

/// libc's calls within itself reach no export, but `glob` can be given the functions to use.
///
/// # Safety
/// The arguments must be those of a call to `real`.
unsafe fn glob_through_exports(
    real: unsafe extern "C-unwind" fn(Text, c_int, Any, *mut Glob) -> c_int,
    pattern: Text,
    mut flags: c_int,
    on_error: Any,
    out: *mut Glob,
) -> c_int {
    // SAFETY: the caller promises that the arguments suit `real`. The functions are in the order of
    // `glob_t`.
    unsafe {
        if flags & libc::GLOB_ALTDIRFUNC == 0 && !out.is_null() && classify(pattern).is_some() {
            flags |= libc::GLOB_ALTDIRFUNC;
            (*out).functions = [
                libc::closedir as _,
                libc::readdir as _,
                libc::opendir as _,
                libc::lstat as _,
                libc::stat as _,
            ];
        }
        real(pattern, flags, on_error, out)
    }
}
