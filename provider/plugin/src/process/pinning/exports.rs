//! libc's functions that change the address space.
//!
//! They stand before libc in every process under `uhca run`. Without a region, each costs a load
//! and a jump. Neither `malloc` nor `free` is among them.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};

use nix::errno::Errno;
use uhca_hal::memory::pin::changes;

use super::calls::{self, ReturnValue};
use crate::process::next::{self, Next};

/// Each line is `export => its function in calls, its type (arguments) -> result`. The system call
/// at the end serves while `dlsym` cannot be asked, since it has itself led here.
macro_rules! interpose {
    ($($name:ident => $call:ident, $type:ident ($($a:ident: $A:ty),*) -> $result:ty
        $(, $number:ident)?;)*) => {
        $(mod $name {
            use super::*;

            pub static NEXT: Next = Next::new(concat!(stringify!($name), "\0"));

            unsafe extern "C" fn raw($($a: $A),*) -> $result {
                let arguments = [$($a as usize),*];
                // SAFETY: the arguments are those of the program's call.
                unsafe { system_call(None$(.or(Some(libc::$number)))?, &arguments) as $result }
            }

            // In the unit tests' executable these would hide nothing worth testing.
            #[cfg_attr(not(test), unsafe(no_mangle))]
            #[cfg_attr(test, allow(dead_code))]
            unsafe extern "C" fn $name($($a: $A),*) -> $result {
                // SAFETY: the address is null, or that of this function's namesake, which gets the
                // program's arguments.
                unsafe {
                    let next = NEXT.get_unless_nested();
                    let real = std::mem::transmute::<*mut c_void, Option<calls::$type>>(next);
                    let real = real.unwrap_or(raw);
                    if changes::is_needed() { calls::$call(real, $($a),*) } else { real($($a),*) }
                }
            }
        })*

        extern "C" fn find_all() {
            next::find_all(&[$(&$name::NEXT),*]);
        }
    };
}

/// Makes a raw system call. With no number it fails, and an allocator takes its memory from `mmap`
/// instead.
///
/// # Safety
/// The arguments must suit the call.
unsafe fn system_call(number: Option<libc::c_long>, arguments: &[usize]) -> usize {
    let Some(number) = number else {
        Errno::ENOMEM.set();
        return usize::FAILED;
    };
    let [a, b, c, d, e, f] = std::array::from_fn(|at| arguments.get(at).copied().unwrap_or(0));
    // SAFETY: the caller promises that the arguments suit the call.
    unsafe { libc::syscall(number, a, b, c, d, e, f) as usize }
}

interpose! {
    mmap => mmap, Mmap (
        address: usize, len: usize, protection: c_int, flags: c_int, fd: c_int, offset: libc::off_t
    ) -> usize, SYS_mmap;
    mmap64 => mmap, Mmap (
        address: usize, len: usize, protection: c_int, flags: c_int, fd: c_int, offset: libc::off_t
    ) -> usize, SYS_mmap;
    munmap => munmap, Munmap (address: usize, len: usize) -> c_int, SYS_munmap;
    mremap => mremap, Mremap (
        address: usize, old_len: usize, new_len: usize, flags: c_int, target: usize
    ) -> usize, SYS_mremap;
    madvise => madvise, Madvise (address: usize, len: usize, advice: c_int) -> c_int, SYS_madvise;
    mprotect => mprotect, Mprotect (
        address: usize, len: usize, protection: c_int
    ) -> c_int, SYS_mprotect;
    pkey_mprotect => pkey_mprotect, PkeyMprotect (
        address: usize, len: usize, protection: c_int, key: c_int
    ) -> c_int, SYS_pkey_mprotect;
    shmat => shmat, Shmat (id: c_int, address: usize, flags: c_int) -> usize, SYS_shmat;
    shmdt => shmdt, Shmdt (address: usize) -> c_int, SYS_shmdt;
    brk => brk, Brk (end: usize) -> c_int;
    sbrk => sbrk, Sbrk (increment: isize) -> usize;
}

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = find_all;
