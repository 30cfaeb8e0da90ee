//! Requests to valgrind's memcheck. Without valgrind they do nothing, in a few instructions.

use super::Memory;

const RUNNING_ON_VALGRIND: usize = 0x1001;
const MAKE_MEM_DEFINED_IF_ADDRESSABLE: usize = 0x4d43_000b;

/// Valgrind knows a request by rotations that add up to none, and a move that changes nothing.
fn request(code: usize, address: usize, len: usize) -> usize {
    let arguments = [code, address, len, 0, 0, 0];
    let mut answer = 0;
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every register but the answer ends as it began, and valgrind only reads `arguments`.
    unsafe {
        std::arch::asm!(
            "rol rdi, 3", "rol rdi, 13", "rol rdi, 61", "rol rdi, 51", "xchg rbx, rbx",
            in("rax") arguments.as_ptr(), inout("rdx") answer, options(nostack),
        );
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: every register but the answer ends as it began, and valgrind only reads `arguments`.
    unsafe {
        std::arch::asm!(
            "ror x12, x12, #3", "ror x12, x12, #13", "ror x12, x12, #51", "ror x12, x12, #61",
            "orr x10, x10, x10",
            in("x4") arguments.as_ptr(), inout("x3") answer, options(nostack),
        );
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = (arguments, &mut answer);
    answer
}

pub fn is_watching() -> bool {
    request(RUNNING_ON_VALGRIND, 0, 0) != 0
}

/// Tells memcheck that the bytes are defined. This is for bytes that the kernel has written unseen,
/// or that leave as they would through a device, which takes a buffer whatever is in it.
pub fn mark_defined(pieces: &[Memory]) {
    for piece in pieces {
        request(MAKE_MEM_DEFINED_IF_ADDRESSABLE, piece.address, piece.len);
    }
}
