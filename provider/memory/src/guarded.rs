//! Accesses that the kernel makes for us, and that fail with EFAULT where ours would crash.

use std::sync::atomic::{AtomicBool, Ordering};

use nix::errno::Errno;
use uhca_sys::cancel::uncancellable;

use super::{Backing, Fault, Memory, OnStack, copy_file, iovecs, memcheck, parts, pin, total};

/// Set once a seccomp filter has refused `process_vm_readv`.
static REFUSED: AtomicBool = AtomicBool::new(false);

/// Copies through the kernel. The caller has checked that every piece of `to` is writable.
pub(super) fn copy(to: &[Memory], from: &[Memory]) -> Result<(), Fault> {
    let len = total(to).min(total(from));
    if len == 0 {
        return Ok(());
    }
    // The kernel pins the "remote" side piece by piece, so that role goes to the shorter list,
    // unless that has memory which may be impossible to pin.
    let can_pin = |pieces: &[Memory]| pieces.iter().all(|piece| piece.backing != Backing::Resident);
    let is_source_remote = can_pin(from) && (from.len() <= to.len() || !can_pin(to));
    if !REFUSED.load(Ordering::Relaxed) && (is_source_remote || can_pin(to)) {
        match within_process(to, from, is_source_remote) {
            Err(Errno::EPERM | Errno::ENOSYS | Errno::EACCES) => {
                REFUSED.store(true, Ordering::Relaxed)
            }
            copied if copied != Ok(len) => return Err(Fault::Unmapped),
            _ => {
                if memcheck::is_watching() {
                    memcheck::mark_defined(&parts(to, 0, len).collect::<OnStack<_>>());
                }
                return Ok(());
            }
        }
    }
    let [to, from] = [to, from].map(|it| parts(it, 0, len).collect::<OnStack<_>>());
    uncancellable(|| copy_file::copy(&to, &from))
}

fn within_process(to: &[Memory], from: &[Memory], is_source_remote: bool) -> nix::Result<usize> {
    let to = iovecs(to);
    let from = iovecs(from);
    let to_count = to.len() as libc::c_ulong;
    let from_count = from.len() as libc::c_ulong;
    // SAFETY: the kernel writes only inside `to`, which is ours to write, and checks each page.
    let copy_in = |pid| unsafe {
        Errno::result(if is_source_remote {
            libc::process_vm_readv(pid, to.as_ptr(), to_count, from.as_ptr(), from_count, 0)
        } else {
            libc::process_vm_writev(pid, from.as_ptr(), from_count, to.as_ptr(), to_count, 0)
        })
    };
    let copied = match copy_in(pin::process_id() as libc::pid_t) {
        // The process id names the main thread, which has left.
        Err(Errno::ESRCH) => copy_in(nix::unistd::gettid().as_raw()),
        copied => copied,
    };
    copied.map(|len| len as usize)
}

/// Has the kernel add zero, atomically, to the 32 bits at `address`.
pub(super) fn probe_writable(address: usize) -> Result<(), Fault> {
    let unused = 0u32;
    let operation = libc::FUTEX_WAKE_OP | libc::FUTEX_PRIVATE_FLAG;
    let add_zero = libc::FUTEX_OP(libc::FUTEX_OP_ADD, 0, libc::FUTEX_OP_CMP_EQ, 0);
    // SAFETY: no value changes. At worst a thread that waits on that word wakes spuriously, which
    // the futex contract allows.
    let result = unsafe {
        libc::syscall(
            libc::SYS_futex,
            &raw const unused,
            operation,
            0usize,
            0usize,
            address,
            add_zero,
        )
    };
    Errno::result(result).map(drop).map_err(|_| Fault::Unmapped)
}
