//! The memory of another process of the same user.

use std::ffi::CStr;
use std::io::Write;
use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicU64, Ordering};

use nix::errno::Errno;
use nix::fcntl::{OFlag, open};
use nix::sys::mman::{MapFlags, MmapAdvise, ProtFlags, madvise, mmap_anonymous};
use nix::sys::signal::kill;
use nix::sys::stat::Mode;
use nix::unistd::{Pid, read};
use uhca_sys::cancel::uncancellable;

use super::{Memory, OnStack, iovec};

/// A process, identified in a way that survives the reuse of its id.
///
/// A process id may pass to another process at any moment. So each process has a *cookie*: a page at
/// a random address, which neither a child nor a program that it executes inherits. Every transfer
/// starts at the cookie, and the kernel ends a transfer at the first range that is not mapped.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Process {
    /// The id of any of its threads. The main thread's id is of no use once that thread has exited.
    pub pid: u64,
    pub cookie: u64,
}

/// What a cookie starts with. The word after it may be overwritten.
fn signature(process: Process) -> u64 {
    !process.cookie
}

impl Process {
    /// This process, named by one of its threads.
    pub fn own(thread: Pid) -> Option<Self> {
        // The cookie's page number, and below it the low bits of the process id that it was made in.
        static COOKIE: AtomicU64 = AtomicU64::new(0);
        const PID_BITS: u32 = 24;
        let maker = u64::from(std::process::id());
        let pid = thread.as_raw() as u64;
        let known = COOKIE.load(Ordering::Acquire);
        if known != 0 && known % (1 << PID_BITS) == maker {
            return Some(Self { pid, cookie: known >> PID_BITS << 12 });
        }
        let hint = ((1 << 44) + uhca_sys::random() % (1 << 46)) & !0xffff;
        let len = NonZeroUsize::new(16)?;
        let rights = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: without MAP_FIXED the address is only a hint, so no existing memory is affected.
        // The new page is this function's alone, and is never unmapped.
        unsafe {
            let page = mmap_anonymous(
                NonZeroUsize::new(hint as usize),
                len,
                rights,
                MapFlags::MAP_PRIVATE,
            )
            .ok()?;
            madvise(page, len.get(), MmapAdvise::MADV_DONTFORK).ok()?;
            let own = Self { pid, cookie: page.as_ptr().expose_provenance() as u64 };
            page.cast::<u64>().write(signature(own));
            COOKIE.store(own.cookie >> 12 << PID_BITS | maker, Ordering::Release);
            Some(own)
        }
    }

    /// Names this process's PID namespace, or is 0 without `/proc`.
    pub fn pid_namespace() -> u64 {
        nix::sys::stat::stat(c"/proc/thread-self/ns/pid").map_or(0, |status| status.st_ino)
    }

    /// Whether the kernel lets this process access that one, and that one is who it claims to be:
    /// in another PID namespace the number means someone else.
    pub fn is_within_reach(self) -> bool {
        self.read_cookie().is_ok()
    }

    /// Whether a process of this PID namespace has neither ended nor executed another program.
    fn is_alive(self) -> bool {
        match self.read_cookie() {
            // It may be unreachable, or the id may be another user's now.
            Err(Errno::EPERM | Errno::ENOSYS | Errno::EACCES) => {
                kill(Pid::from_raw(self.pid as libc::pid_t), None).is_ok()
            }
            outcome => outcome.is_ok(),
        }
    }

    fn read_cookie(self) -> nix::Result<()> {
        self.try_transfer(&self.cookie_range(false).map(AtomicU64::new), false, &[]).map(drop)
    }

    /// The `iovec` that each transfer starts with.
    pub fn cookie_range(self, write: bool) -> [u64; 2] {
        [self.cookie + if write { 8 } else { 0 }, 8]
    }

    /// Copies between `local` and the `iovec`s after the first in `ranges`, and says how many bytes
    /// went. The kernel reads them as the call starts, so spoiling the first calls a transfer off.
    pub fn transfer(self, ranges: &[AtomicU64], write: bool, local: &[Memory]) -> usize {
        self.try_transfer(ranges, write, local).unwrap_or(0)
    }

    fn try_transfer(
        self,
        ranges: &[AtomicU64],
        write: bool,
        local: &[Memory],
    ) -> nix::Result<usize> {
        if local.iter().any(|piece| piece.is_lent() || !write && !piece.writable) {
            return Err(Errno::EFAULT);
        }
        let mut seen = [0; 8];
        let mut pieces = OnStack::new();
        pieces.push(iovec(&Memory::of_mut(&mut seen)));
        local.iter().filter(|piece| !piece.is_empty()).for_each(|piece| pieces.push(iovec(piece)));
        let call = if write { libc::process_vm_writev } else { libc::process_vm_readv };
        let pid = self.pid as libc::pid_t;
        let count = pieces.len() as libc::c_ulong;
        let ranges_count = (ranges.len() / 2) as libc::c_ulong;
        // SAFETY: in this process the kernel touches only `pieces`, which are ours to read or to
        // write, and checks each page. Two words of `ranges` have the layout of an iovec.
        let moved =
            unsafe { call(pid, pieces.as_ptr(), count, ranges.as_ptr().cast(), ranges_count, 0) };
        let is_right_process = write || u64::from_ne_bytes(seen) == signature(self);
        let moved = (Errno::result(moved)? as usize).checked_sub(seen.len());
        moved.filter(|_| is_right_process).ok_or(Errno::EFAULT)
    }

    /// Whether that thread of the process may be inside a transfer: it is not known to be stopped,
    /// frozen or gone. This allocates nothing, so it can be asked from inside `free`.
    pub fn is_running(self, thread: u64) -> bool {
        /// Where a frozen thread sleeps, under cgroup v2 and v1.
        const FREEZERS: [&[u8]; 3] = [b"do_freezer_trap", b"get_signal", b"__refrigerator"];
        if !self.is_alive() {
            return false;
        }
        let mut buffer = [0; 256];
        let Some(status) = self.read_of_thread(thread, "stat", &mut buffer) else {
            // Without /proc nothing is known. With it, the thread has ended.
            return self.read_of_thread(self.pid, "stat", &mut buffer).is_none();
        };
        let name_end = status.iter().rposition(|byte| *byte == b')');
        if matches!(name_end.and_then(|end| status.get(end + 2)), Some(b'T' | b't' | b'Z' | b'X')) {
            return false;
        }
        let sleeps_in = self.read_of_thread(thread, "wchan", &mut buffer).unwrap_or_default();
        !FREEZERS.iter().any(|name| sleeps_in.starts_with(name))
    }

    /// The start of one of a thread's files in /proc.
    fn read_of_thread<'a>(self, thread: u64, file: &str, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
        let mut path = [0; 80];
        write!(&mut path[..], "/proc/{}/task/{thread}/{file}", self.pid).ok()?;
        let path = CStr::from_bytes_until_nul(&path).ok()?;
        let flags = OFlag::O_RDONLY | OFlag::O_CLOEXEC;
        let len = uncancellable(|| read(open(path, flags, Mode::empty())?, buffer)).ok()?;
        Some(&buffer[..len])
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::to_vec;

    #[test]
    fn a_process_that_has_the_id_but_not_the_mark_is_never_written_to() {
        let (own, target) = (Process::own(Pid::this()).unwrap(), Memory::leak(8));
        let write = |process: Process, byte| {
            let [cookie, len] = process.cookie_range(true);
            let ranges = [cookie, len, target.address() as u64, 8].map(AtomicU64::new);
            process.transfer(&ranges, true, &[Memory::of(&[byte; 8])]) == 8
        };
        assert!(own.is_within_reach() && write(own, 1));
        let earlier = Process { cookie: own.cookie ^ 1 << 40, ..own };
        assert!(!earlier.is_within_reach() && !write(earlier, 2));
        assert_eq!(to_vec(&[target]).unwrap(), [1; 8]);
    }
}
