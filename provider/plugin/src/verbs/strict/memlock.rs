//! The limit that Linux puts on registered memory, in `ib_umem_get`.

#![allow(unsafe_code)]

use std::os::unix::fs::MetadataExt;

use nix::sys::resource::{Resource, getrlimit};
use uhca_engine::keys::Region;
use uhca_hal::memory::pin::page_size;

/// The bytes that a region counts for: whole pages, even if another region has them too.
pub fn locked_by(region: &Region) -> u64 {
    let memory = region.memory.memory();
    // On-demand and null regions pin nothing, nor do those on a dma-buf or on device memory.
    if memory.pin_id().is_none() {
        return 0;
    }
    (memory.address() % page_size() + memory.len()).next_multiple_of(page_size()) as u64
}

/// Gives RLIMIT_MEMLOCK if it does not allow this thread so many bytes.
pub fn limit_below(locked: u64) -> Option<u64> {
    let (limit, _) = getrlimit(Resource::RLIMIT_MEMLOCK).ok()?;
    (locked > limit && !is_exempt()).then_some(limit)
}

/// The kernel asks for CAP_IPC_LOCK in the initial user namespace.
fn is_exempt() -> bool {
    const CAP_IPC_LOCK: u32 = 14;
    const VERSION_3: u32 = 0x2008_0522;
    const INITIAL_USER_NAMESPACE: u64 = 0xefff_fffd;
    let mut header = [VERSION_3, 0];
    // The effective, permitted and inheritable sets come for 32 capabilities at a time.
    let mut sets = [0u32; 6];
    // SAFETY: both arrays have the layout of that version.
    unsafe { libc::syscall(libc::SYS_capget, header.as_mut_ptr(), sets.as_mut_ptr()) };
    let namespace = std::fs::metadata("/proc/thread-self/ns/user");
    sets[0] & (1 << CAP_IPC_LOCK) != 0
        && namespace.ok().is_none_or(|it| it.ino() == INITIAL_USER_NAMESPACE)
}
