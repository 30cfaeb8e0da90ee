//! Accesses that take place only while a word holds a value, even if their thread is stopped midway.
//!
//! Each is a restartable sequence: when the kernel has taken the thread off its CPU inside one, the
//! thread goes on with a fresh look at the word. So whoever has changed the word need not wait for a
//! thread that is stopped. This needs x86-64, and glibc 2.35 to register each thread.

use std::sync::atomic::{AtomicIsize, AtomicU64, Ordering};

/// Where a thread's `struct rseq` lies, from its thread pointer. It is never 0.
static AREA: AtomicIsize = AtomicIsize::new(0);

/// Finds out whether there are such sequences. This takes the dynamic linker's lock.
pub fn prepare() -> bool {
    // SAFETY: glibc defines both as constants of these types.
    unsafe {
        let [size, offset] = [c"__rseq_size", c"__rseq_offset"]
            .map(|it| libc::dlsym(libc::RTLD_DEFAULT, it.as_ptr()));
        if size.is_null() || offset.is_null() {
            libc::dlerror();
        } else if cfg!(target_arch = "x86_64") && *size.cast::<u32>() != 0 {
            AREA.store(*offset.cast::<isize>(), Ordering::Relaxed);
        }
    }
    is_available()
}

#[inline]
pub fn is_available() -> bool {
    AREA.load(Ordering::Relaxed) != 0
}

/// Accesses go ahead while `word` holds `expected`.
#[derive(Clone, Copy)]
pub struct Condition<'a> {
    pub word: &'a AtomicU64,
    pub expected: u64,
}

/// Runs one instruction if the condition holds, and says whether it did. Label 9 is the sequence's
/// `struct rseq_cs`, 3 to 4 are the sequence, and the kernel jumps to 5, which glibc's signature marks.
#[cfg(target_arch = "x86_64")]
macro_rules! sequence {
    ($condition:expr, $instruction:literal, $($operands:tt)*) => {{
        let area = AREA.load(Ordering::Relaxed);
        let mut is_done = 0u64;
        if area != 0 {
            std::arch::asm!(
                ".pushsection .data.rel.ro.uhca_rseq,\"aw\"",
                ".balign 32",
                "9: .quad 0, 3f, 4f - 3f, 5f",
                ".popsection",
                "2: lea {scratch}, [rip + 9b]",
                "mov qword ptr fs:[{area} + 8], {scratch}",
                "3: cmp qword ptr [{word}], {expected}",
                "jne 6f",
                $instruction,
                "4: mov {is_done}, 1",
                "jmp 6f",
                ".byte 0x0f, 0xb9, 0x3d",
                ".long 0x53053053",
                "5: jmp 2b",
                "6: mov qword ptr fs:[{area} + 8], 0",
                area = in(reg) area,
                word = in(reg) $condition.word.as_ptr(),
                expected = in(reg) $condition.expected,
                is_done = inout(reg) is_done,
                scratch = out(reg) _,
                $($operands)*
            );
        }
        is_done != 0
    }};
}

#[cfg(not(target_arch = "x86_64"))]
macro_rules! sequence {
    ($($ignored:tt)*) => {
        false
    };
}

#[cfg_attr(not(target_arch = "x86_64"), allow(unused))]
impl Condition<'_> {
    /// Copies upwards, and may have copied a part if it fails. The registers keep the progress.
    ///
    /// # Safety
    /// Both ranges must be mapped with the rights needed, and hold no Rust value that is in use.
    #[inline(never)]
    pub(crate) unsafe fn copy(self, to: usize, from: usize, len: usize) -> bool {
        // SAFETY: the caller promises both ranges.
        unsafe {
            sequence!(self, "rep movsb", inout("rdi") to => _, inout("rsi") from => _, inout("rcx") len => _)
        }
    }

    /// # Safety
    /// The eight bytes at `address` must be readable.
    #[inline(never)]
    pub(crate) unsafe fn load(self, address: usize) -> Option<u64> {
        let mut value = 0;
        // SAFETY: the caller promises the bytes.
        unsafe { sequence!(self, "mov rax, [rdi]", in("rdi") address, inout("rax") value) }
            .then_some(value)
    }

    /// # Safety
    /// The eight bytes at `address` must be writable, and hold no Rust value.
    #[inline(never)]
    pub(crate) unsafe fn store(self, address: usize, value: u64) -> bool {
        // SAFETY: the caller promises the bytes.
        unsafe { sequence!(self, "mov [rdi], rax", in("rdi") address, in("rax") value) }
    }

    /// # Safety
    /// As for [`Self::store`], and the address must be aligned.
    #[inline(never)]
    pub(crate) unsafe fn fetch_add(self, address: usize, mut value: u64) -> Option<u64> {
        // SAFETY: the caller promises the bytes.
        unsafe { sequence!(self, "lock xadd [rdi], rax", in("rdi") address, inout("rax") value) }
            .then_some(value)
    }

    /// # Safety
    /// As for [`Self::fetch_add`].
    #[inline(never)]
    pub(crate) unsafe fn compare_swap(
        self,
        address: usize,
        mut value: u64,
        new: u64,
    ) -> Option<u64> {
        // SAFETY: the caller promises the bytes.
        unsafe {
            sequence!(self, "lock cmpxchg [rdi], rsi", in("rdi") address, in("rsi") new, inout("rax") value)
        }
        .then_some(value)
    }
}
