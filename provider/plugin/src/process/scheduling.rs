//! How the kernel schedules the threads that a program's traffic waits for.

#![allow(unsafe_code)]

/// The shortest time slice that Linux gives.
const SLICE_NS: u64 = 100_000;

/// Lets the calling thread, when it is woken, take the CPU from one that spins. Since Linux 6.12
/// the thread with the shorter time slice goes first; older kernels ignore the request. The
/// thread's share of the CPU stays the same, so this needs no privilege.
pub fn ask_for_short_slices() {
    const SIZE: usize = size_of::<libc::sched_attr>();
    // SAFETY: the structure holds only integers, and the kernel is told its size.
    unsafe {
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        if libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, SIZE, 0) == 0
            && attributes.sched_policy == libc::SCHED_OTHER as u32
        {
            attributes.sched_runtime = SLICE_NS;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}
