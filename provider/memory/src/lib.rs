//! Memory that someone else may change at any time: registered regions and shared rings.
//!
//! These are the rules:
//!
//! - No Rust reference ever points into it. Bytes are only copied in and out.
//! - A [`Memory`] stays on the thread that made it, so two threads of safe code never copy to the
//!   same bytes. Only [`Registered`] and [`Memory::shared`] reach bytes that others reach too, and
//!   making either is unsafe.
//! - A copy is a `memmove`, unless a piece is guarded or lent. Then it is a system call.

mod copy_file;
mod file_mapping;
mod guarded;
pub mod memcheck;
mod null;
pub mod peer_mapping;
pub mod pin;
mod process;
mod registered;
pub mod restartable;

use std::marker::PhantomData;
use std::sync::atomic::{AtomicU64, Ordering};

use smallvec::SmallVec;

pub use self::copy_file::close_spare_files;
pub use self::file_mapping::FileMapping;
use self::pin::PinId;
pub use self::process::Process;
pub use self::registered::Registered;

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    #[error("the memory is not mapped with the rights needed")]
    Unmapped,
    /// The source was another process's, and is no longer to be had. The burst counts as lost.
    #[error("the sender has taken its payload back")]
    Withdrawn,
}

/// Copies from memory that another process has lent.
pub trait Lender: Sync {
    /// Fills `to` from `address` on. It may be called under the lock of [`pin`].
    fn fetch(&self, to: &[Memory], address: usize) -> Result<(), Fault>;
}

/// A scatter-gather list, resolved.
pub type Pieces<'a> = SmallVec<[Memory<'a>; 4]>;

/// No list has more pieces than this: a burst has 64 packets, and a request 32 entries. A copy
/// keeps its lists on the stack, since it may hold the lock of [`pin`].
pub const MOST_PIECES: usize = 72;
pub type OnStack<T> = SmallVec<[T; MOST_PIECES]>;

/// What lies behind the addresses of a [`Memory`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Backing {
    Ordinary,
    /// A [`FileMapping`] whose pages cannot go away. It needs no guard, and the kernel may be unable
    /// to pin it for one, as with most dma-bufs.
    Resident,
    /// Nothing lies there: it reads as zeros, and discards what is written.
    Null,
}

/// A range of bytes in this process. It cannot be sent to another thread:
///
/// ```compile_fail
/// let mut bytes = [0; 8];
/// let memory = uhca_memory::Memory::of_mut(&mut bytes);
/// std::thread::scope(|scope| _ = scope.spawn(move || memory.len()));
/// ```
#[derive(Clone, Copy)]
pub struct Memory<'a> {
    address: usize,
    len: usize,
    writable: bool,
    guarded: bool,
    backing: Backing,
    /// Whether the range is part of a [`Registered`].
    registered: bool,
    /// If there is one, the range is the pages that this pin has had at these addresses.
    pin: Option<PinId>,
    /// If there is one, the range is in that process and not in this.
    lender: Option<&'a &'a dyn Lender>,
    thread_bound: PhantomData<*const u8>,
}

impl std::fmt::Debug for Memory<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{} bytes at {:#x}", self.len, self.address)
    }
}

impl PartialEq for Memory<'_> {
    fn eq(&self, other: &Self) -> bool {
        (self.address, self.len, self.writable) == (other.address, other.len, other.writable)
    }
}

impl Eq for Memory<'_> {}

impl Memory<'static> {
    /// Zeroed memory that is never freed, for simulations.
    pub fn leak(len: usize) -> Self {
        let words = vec![0u64; len.div_ceil(8)].leak();
        Self::new(words.as_mut_ptr().expose_provenance(), len, true)
    }
}

impl<'a> Memory<'a> {
    #[inline]
    fn new(address: usize, len: usize, writable: bool) -> Self {
        Self {
            address,
            len,
            writable,
            guarded: false,
            backing: Backing::Ordinary,
            registered: false,
            pin: None,
            lender: None,
            thread_bound: PhantomData,
        }
    }

    /// Bytes to copy from.
    #[inline]
    pub fn of(bytes: &'a [u8]) -> Self {
        Self::new(bytes.as_ptr().expose_provenance(), bytes.len(), false)
    }

    /// Bytes to copy to.
    #[inline]
    pub fn of_mut(bytes: &'a mut [u8]) -> Self {
        Self::new(bytes.as_mut_ptr().expose_provenance(), bytes.len(), true)
    }

    /// Part of a writable shared page.
    ///
    /// # Safety
    ///
    /// While bytes are copied to or from it, no other thread may use them through this mapping.
    #[inline]
    pub unsafe fn shared(words: &'a [AtomicU64]) -> Self {
        Self::new(words.as_ptr().expose_provenance(), words.len() * 8, true)
    }

    /// Any range, to copy from through the kernel.
    pub fn readable(address: usize, len: usize) -> Self {
        Self::new(address, len, false).guarded()
    }

    /// A range in another process, to copy from.
    pub fn lent(lender: &'a &'a dyn Lender, address: usize, len: usize) -> Self {
        Self { lender: Some(lender), ..Self::readable(address, len.min(usize::MAX - address)) }
    }

    fn is_lent(&self) -> bool {
        self.lender.is_some()
    }

    /// Whether this is part of [`Registered::null`], whose addresses mean nothing.
    #[inline]
    pub fn is_null(&self) -> bool {
        self.backing == Backing::Null
    }

    /// Whether the bytes are at their addresses, where another process could find them.
    pub fn is_in_place(&self) -> bool {
        pin::while_in_place(&[*self], || ()).is_some()
    }

    /// The first address whose pinned page the program has unmapped, emptied or moved away.
    pub fn first_given_up(&self) -> Option<usize> {
        pin::first_given_up(self)
    }

    /// Whether only the kernel may touch the bytes, since they may be missing.
    pub fn is_guarded(&self) -> bool {
        self.guarded
    }

    /// This tells one registration of some addresses from another.
    pub fn pin_id(&self) -> Option<PinId> {
        self.pin
    }

    /// Whether this follows `before`, and lies wholly in the page that `before` ends in.
    pub fn continues_page_of(&self, before: &Self) -> bool {
        const LEAST_PAGE: usize = 4096;
        !before.is_empty()
            && before.address + before.len == self.address
            && (self.address - 1) / LEAST_PAGE == (self.address + self.len - 1) / LEAST_PAGE
    }

    /// Copies `source` here without a system call, if the page is that in which `written` ends.
    /// The kernel has just written `written`, which is as good as a probe.
    pub fn store_after(&self, written: &Self, source: Self) -> bool {
        let is_safe =
            self.writable && !self.is_null() && self.continues_page_of(written) && !source.guarded;
        is_safe && copy_plain(self, &source) == self.len
    }

    /// The same bytes, reached only through the kernel, so that a hole gives [`Fault`] and no
    /// signal. It costs a system call.
    #[inline]
    pub fn guarded(self) -> Self {
        Self { guarded: self.backing != Backing::Resident, ..self }
    }

    #[inline]
    pub fn address(&self) -> usize {
        self.address
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// `len` bytes from `offset` on, if they lie inside.
    #[inline]
    pub fn get(&self, offset: usize, len: usize) -> Option<Self> {
        (offset <= self.len && len <= self.len - offset).then(|| Self {
            address: self.address + offset,
            len,
            ..*self
        })
    }

    /// The first `at` bytes, or all if there are fewer, and the rest.
    #[inline]
    pub fn split(&self, at: usize) -> (Self, Self) {
        let at = at.min(self.len);
        (
            Self { len: at, ..*self },
            Self { address: self.address + at, len: self.len - at, ..*self },
        )
    }

    /// Programs watch the end of a buffer for a write to arrive, so its last 8 bytes are written last.
    #[inline]
    pub fn in_landing_order(&self) -> [Self; 2] {
        self.split(self.len.saturating_sub(8)).into()
    }

    /// Replaces the aligned word that this is with `change` of it, atomically for all processes
    /// that map it, and returns what it held.
    pub fn update_word(&self, change: &dyn Fn(u64) -> u64) -> Result<u64, Fault> {
        if self.len != 8 || !self.address.is_multiple_of(8) || !self.writable || self.is_null() {
            return Err(Fault::Unmapped);
        }
        if self.pin.is_some() {
            return pin::update_word(*self, change);
        }
        if self.guarded {
            guarded::probe_writable(self.address)?;
        }
        // SAFETY: the word is aligned and writable, by the constructor's contract or the probe.
        let word =
            unsafe { AtomicU64::from_ptr(std::ptr::with_exposed_provenance_mut(self.address)) };
        let (Ok(original) | Err(original)) =
            word.fetch_update(Ordering::SeqCst, Ordering::SeqCst, |value| Some(change(value)));
        Ok(original)
    }
}

/// Starts to fetch the cache line of `word`, which is about to be written.
#[inline(always)]
pub fn prefetch_for_writing(word: &AtomicU64) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a hint, which changes no memory and never faults.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) word, options(nostack, readonly, preserves_flags));
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = word;
}

/// Starts to fetch the cache line at `address`, which is about to be read.
#[inline(always)]
pub fn prefetch_for_reading(address: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a hint, which changes no memory and never faults.
    unsafe {
        std::arch::asm!("prefetcht1 [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// The bytes in all pieces together.
#[inline(always)]
pub fn total(pieces: &[Memory]) -> usize {
    match pieces {
        [only] => only.len,
        _ => pieces.iter().map(Memory::len).sum(),
    }
}

/// Up to `len` bytes of `pieces`, from `offset` on.
#[inline]
pub fn window<'a>(pieces: &[Memory<'a>], offset: usize, len: usize) -> Pieces<'a> {
    parts(pieces, offset, len).collect()
}

/// The pieces of a [`window`], one by one.
#[inline]
fn parts<'a>(
    pieces: &[Memory<'a>],
    mut offset: usize,
    mut len: usize,
) -> impl Iterator<Item = Memory<'a>> {
    pieces.iter().filter_map(move |piece| {
        let (skipped, rest) = piece.split(offset);
        let (taken, _) = rest.split(len);
        offset -= skipped.len;
        len -= taken.len;
        (!taken.is_empty()).then_some(taken)
    })
}

/// Cuts two lists into pairs of one length, until either ends.
fn pairs<'a, 'b>(
    to: &[Memory<'a>],
    from: &[Memory<'b>],
) -> impl Iterator<Item = (Memory<'a>, Memory<'b>)> {
    let mut targets = to.iter();
    let mut sources = from.iter();
    let mut target = Memory::of(&[]);
    let mut source = Memory::of(&[]);
    std::iter::from_fn(move || {
        while target.is_empty() {
            target = *targets.next()?;
        }
        while source.is_empty() {
            source = *sources.next()?;
        }
        let len = target.len.min(source.len);
        let pair = (target.split(len).0, source.split(len).0);
        target = target.split(len).1;
        source = source.split(len).1;
        Some(pair)
    })
}

#[inline]
fn iovec(piece: &Memory) -> libc::iovec {
    libc::iovec {
        iov_base: std::ptr::with_exposed_provenance_mut(piece.address),
        iov_len: piece.len,
    }
}

fn iovecs(pieces: &[Memory]) -> OnStack<libc::iovec> {
    pieces.iter().map(iovec).collect()
}

/// The bytes of `pieces`, copied out.
pub fn to_vec(pieces: &[Memory]) -> Result<Vec<u8>, Fault> {
    let mut bytes = vec![0; total(pieces)];
    copy(&[Memory::of_mut(&mut bytes)], pieces)?;
    Ok(bytes)
}

/// Copies until either list ends. The pieces of `to` are filled in order.
#[inline(always)]
pub fn copy(to: &[Memory], from: &[Memory]) -> Result<(), Fault> {
    let (&[to], &[from]) = (to, from) else { return copy_any(to, from) };
    let copy = || copy_plain(&to, &from);
    if to.writable && !to.guarded && !from.guarded {
        if to.pin.is_none() && from.pin.is_none() {
            copy();
            return Ok(());
        }
        if pin::if_all_in_place(copy).is_some() {
            return Ok(());
        }
    }
    copy_any(&[to], &[from])
}

#[inline(never)]
fn copy_any(to: &[Memory], from: &[Memory]) -> Result<(), Fault> {
    let is_pinned = |pieces: &[Memory]| pieces.iter().any(|piece| piece.pin.is_some());
    if is_pinned(to) || is_pinned(from) { pin::copy(to, from) } else { copy_unpinned(to, from) }
}

/// Takes the addresses of all pieces as they are.
#[inline(always)]
fn copy_unpinned(to: &[Memory], from: &[Memory]) -> Result<(), Fault> {
    match (to, from) {
        (_, []) => Ok(()),
        ([to], [from]) if to.writable && !to.guarded && !from.guarded => {
            copy_plain(to, from);
            Ok(())
        }
        _ => copy_lists(to, from),
    }
}

fn copy_lists(to: &[Memory], from: &[Memory]) -> Result<(), Fault> {
    if to.iter().any(|piece| !piece.writable) {
        return Err(Fault::Unmapped);
    }
    if to.iter().chain(from).any(Memory::is_null) {
        return null::copy(to, from);
    }
    if let [source] = from
        && let Some(lender) = source.lender
    {
        return lender.fetch(&parts(to, 0, source.len).collect::<OnStack<_>>(), source.address);
    }
    if from.iter().any(Memory::is_lent) {
        return Err(Fault::Withdrawn);
    }
    if to.iter().chain(from).any(|piece| piece.guarded) {
        return guarded::copy(to, from);
    }
    for (target, source) in pairs(to, from) {
        copy_plain(&target, &source);
    }
    Ok(())
}

/// Copies with `memmove`. The caller has checked that `to` is writable and neither is guarded.
#[inline(always)]
fn copy_plain(to: &Memory, from: &Memory) -> usize {
    let len = to.len.min(from.len);
    let source = std::ptr::with_exposed_provenance::<u8>(from.address);
    let target = std::ptr::with_exposed_provenance_mut::<u8>(to.address);
    // SAFETY: both ranges are mapped with the rights needed, by their constructors' contracts.
    // If another party writes meanwhile the bytes are a mixture, as under DMA; they are only
    // looked at once copied out.
    unsafe {
        match len {
            0 => {}
            // The call of `memmove` would take longer than the copy, and would store the word twice.
            8 => target.cast::<u64>().write_unaligned(source.cast::<u64>().read_unaligned()),
            _ => source.copy_to(target, len),
        }
    }
    len
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_cut_differently_copy_alike_with_and_without_the_guard() {
        let bytes: Vec<u8> = (0..=255).cycle().take(10_000).collect();
        for guard in [|memory| memory, Memory::guarded] {
            let (a, b) = Memory::of(&bytes).split(4099);
            let target = guard(Memory::leak(9000));
            let (c, d) = target.split(7);
            copy(&[c, c.split(0).0, d], &window(&[a, b], 5, 9500)).unwrap();
            assert_eq!(to_vec(&[target]).unwrap(), bytes[5..9005]);
        }
    }

    #[test]
    fn a_hole_or_read_only_memory_is_a_fault() {
        // SAFETY: only reached through the guard. The first page is never mapped.
        let hole = unsafe { Registered::new(8, 8, true) }.guarded().memory();
        assert_eq!(copy(&[hole], &[Memory::of(&[1; 8])]), Err(Fault::Unmapped));
        assert_eq!(to_vec(&[hole]), Err(Fault::Unmapped));
        assert_eq!(hole.update_word(&|word| word + 1), Err(Fault::Unmapped));
        assert_eq!(copy(&[Memory::of(&[0])], &[Memory::of(&[1])]), Err(Fault::Unmapped));
    }

    #[test]
    fn a_range_that_overflows_is_outside() {
        let memory = Memory::leak(16);
        assert!(memory.get(8, 8).is_some() && memory.get(16, 0).is_some());
        assert_eq!([memory.get(8, 9), memory.get(8, usize::MAX), memory.get(17, 0)], [None; 3]);
    }
}
