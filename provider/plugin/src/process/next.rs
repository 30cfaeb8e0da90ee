//! Finds the function that one of our exports hides.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};

use nix::errno::Errno;

/// glibc's first version on x86-64.
const FIRST: &CStr = c"GLIBC_2.2.5";
/// The versions that the `__xstat` family has on x86-64 and AArch64. Since glibc 2.33 it is there
/// only for old programs, and `dlsym` does not find it.
const RETIRED: [&CStr; 3] = [FIRST, c"GLIBC_2.4", c"GLIBC_2.17"];

pub struct Next {
    name: &'static CStr,
    address: AtomicPtr<c_void>,
}

impl Next {
    /// `name` ends with a NUL.
    pub const fn new(name: &'static str) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else { panic!("no C string") };
        Self { name, address: AtomicPtr::new(null_mut()) }
    }

    /// Null if this libc has no such function.
    #[inline(always)]
    pub fn get(&self) -> *mut c_void {
        let address = self.address.load(Ordering::Relaxed);
        if address.is_null() { self.find() } else { address }
    }

    /// As [`Self::get`], for a function that `dlsym` itself may reach through `malloc`. It is null
    /// while any such look-up is going on.
    #[inline(always)]
    pub fn get_unless_nested(&self) -> *mut c_void {
        static IS_FINDING: AtomicBool = AtomicBool::new(false);
        let mut address = self.address.load(Ordering::Relaxed);
        if address.is_null() && !IS_FINDING.swap(true, Ordering::Acquire) {
            address = self.find();
            IS_FINDING.store(false, Ordering::Release);
        }
        address
    }

    #[cold]
    fn find(&self) -> *mut c_void {
        let errno = Errno::last_raw();
        let versioned = |version: &CStr| {
            // SAFETY: both are C strings.
            let found =
                unsafe { libc::dlvsym(libc::RTLD_NEXT, self.name.as_ptr(), version.as_ptr()) };
            (!found.is_null()).then_some(found)
        };
        // SAFETY: the name is a C string.
        let mut address = unsafe { libc::dlsym(libc::RTLD_NEXT, self.name.as_ptr()) };
        // Before glibc 2.36, RTLD_NEXT gives the oldest of several versions.
        let newer = match self.name.to_bytes() {
            b"realpath" => Some(c"GLIBC_2.3"),
            b"glob" | b"glob64" => Some(c"GLIBC_2.27"),
            _ => None,
        };
        if address.is_null() {
            address = RETIRED.into_iter().find_map(versioned).unwrap_or(address);
        } else if let Some(newer) = newer.filter(|_| versioned(FIRST) == Some(address)) {
            address = versioned(newer).unwrap_or(address);
        }
        self.address.store(address, Ordering::Relaxed);
        Errno::set_raw(errno);
        address
    }
}

/// Looks all up ahead of their use, since `dlsym` is not safe in a signal handler or after a fork.
pub fn find_all(all: &[&Next]) {
    for next in all {
        next.get();
    }
    // SAFETY: it only takes the message of a failed look-up, which the program must not get.
    unsafe { libc::dlerror() };
}
