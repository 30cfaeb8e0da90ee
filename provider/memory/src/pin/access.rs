//! Reading and writing pinned pages, wherever they are now.

use std::ffi::c_int;
use std::sync::PoisonError;
use std::time::Duration;

use super::extents::{Extent, Extents};
use super::kernel::{self, READ_WRITE};
use super::{Pins, SharedRange, pages_of};
use crate::{Fault, Memory, copy_unpinned, pairs};

/// Protected pages are copied through the stack, so many bytes at a time.
const BOUNCE: usize = 4096;

/// Lets the thread run whose call has pages in transit, even if it has a lower priority.
pub(super) fn await_transit() {
    uhca_sys::cancel::uncancellable(|| std::thread::sleep(Duration::from_micros(20)));
}

#[inline]
fn is_in_place(extents: &Extents, pieces: &[Memory]) -> bool {
    extents.are_all_in_place() || pieces.iter().all(|piece| is_piece_in_place(extents, piece))
}

#[cold]
fn is_piece_in_place(extents: &Extents, piece: &Memory) -> bool {
    let Some(pin) = piece.pin else { return true };
    let mut address = piece.address;
    while address < piece.address + piece.len {
        let Some(extent) = extents.find(pin, address).filter(Extent::is_in_place) else {
            return false;
        };
        address = extent.origin + extent.len;
    }
    true
}

/// As [`Memory::first_given_up`].
pub fn first_given_up(piece: &Memory) -> Option<usize> {
    let pin = piece.pin?;
    let table = Pins::get()?.table.read();
    let mut address = piece.address;
    while address < piece.address + piece.len {
        let extent = table.extents.find(pin, address)?;
        if extent.place != extent.origin {
            return Some(address);
        }
        address = extent.origin + extent.len;
    }
    None
}

/// Runs `action` if `pieces` are still at their addresses, and keeps them there meanwhile.
/// `action` is bound by the rule at the top of [the module](super), so it copies no pinned memory.
#[inline]
pub fn while_in_place<T>(pieces: &[Memory], action: impl FnOnce() -> T) -> Option<T> {
    if pieces.iter().any(Memory::is_null) {
        return None;
    }
    let table = Pins::get().map(|pins| pins.table.read());
    table.as_ref().is_none_or(|table| is_in_place(&table.extents, pieces)).then(action)
}

/// As [`while_in_place`], and tells `action` which part of `memory` a peer can map.
pub fn while_exposing(memory: Memory, action: impl FnOnce(Option<SharedRange>)) {
    let table = Pins::get().map(|pins| pins.table.read());
    if !memory.is_null() && table.as_ref().is_none_or(|it| is_in_place(&it.extents, &[memory])) {
        action(table.as_ref().and_then(|table| table.sharing.range_of(&memory)));
    }
}

/// As [`while_in_place`], but only if that takes no atomic instruction and no search.
#[inline(always)]
pub fn if_all_in_place<T>(action: impl FnOnce() -> T) -> Option<T> {
    let table = &Pins::get()?.table;
    table.read_as_favourite(|table| table.extents.are_all_in_place().then(action))?
}

#[inline(always)]
pub fn copy(to: &[Memory], from: &[Memory]) -> Result<(), Fault> {
    let pins = Pins::get().ok_or(Fault::Unmapped)?;
    {
        let table = pins.table.read();
        if is_in_place(&table.extents, to) && is_in_place(&table.extents, from) {
            return copy_unpinned(to, from);
        }
    }
    copy_displaced(pins, to, from)
}

/// The start of a piece, as far as it lies in one extent.
struct Located<'a> {
    memory: Memory<'a>,
    /// The protection of its pages, if that denies the access.
    barrier: Option<c_int>,
}

/// Returns `None` while the pages are in transit.
fn locate<'a>(
    extents: &Extents,
    piece: Memory<'a>,
    rights: c_int,
) -> Result<Option<Located<'a>>, Fault> {
    let Some(pin) = piece.pin else { return Ok(Some(Located { memory: piece, barrier: None })) };
    let extent = extents.find(pin, piece.address).ok_or(Fault::Unmapped)?;
    let offset = piece.address - extent.origin;
    let len = piece.len.min(extent.len - offset);
    let memory = Memory { address: extent.place + offset, len, pin: None, ..piece };
    let barrier = (!extent.allows(rights)).then_some(extent.protection);
    Ok((!extent.is_in_transit).then_some(Located { memory, barrier }))
}

#[cold]
fn copy_displaced(pins: &Pins, to: &[Memory], from: &[Memory]) -> Result<(), Fault> {
    for (mut to, mut from) in pairs(to, from) {
        while !to.is_empty() {
            let table = pins.table.read();
            let target = locate(&table.extents, to, READ_WRITE)?;
            let source = locate(&table.extents, from, libc::PROT_READ)?;
            let (Some(target), Some(source)) = (target, source) else {
                drop(table);
                await_transit();
                continue;
            };
            let len = copy_located(pins, &target, &source)?;
            to = to.split(len).1;
            from = from.split(len).1;
        }
    }
    Ok(())
}

/// Copies the start of `source`, and returns how much that was.
fn copy_located(pins: &Pins, target: &Located, source: &Located) -> Result<usize, Fault> {
    let len = target.memory.len.min(source.memory.len);
    if target.barrier.is_none() && source.barrier.is_none() {
        return copy_unpinned(&[target.memory], &[source.memory]).map(|()| len);
    }
    let mut buffer = [0; BOUNCE];
    let buffer = &mut buffer[..len.min(BOUNCE)];
    let _forcing = pins.forcing.lock().unwrap_or_else(PoisonError::into_inner);
    force(source.memory, source.barrier, buffer, false)?;
    force(target.memory, target.barrier, buffer, true)?;
    Ok(buffer.len())
}

/// Reads or writes `bytes` at the start of `memory`, past the barrier if there is one.
pub(super) fn force(
    memory: Memory,
    barrier: Option<c_int>,
    bytes: &mut [u8],
    write: bool,
) -> Result<(), Fault> {
    let memory = memory.split(bytes.len()).0;
    let transfer = |memory: Memory, bytes: &mut [u8]| match write {
        true => copy_unpinned(&[memory], &[Memory::of(bytes)]),
        false => copy_unpinned(&[Memory::of_mut(bytes)], &[memory]),
    };
    let Some(protection) = barrier else { return transfer(memory, bytes) };
    if write && !memory.writable {
        return Err(Fault::Unmapped);
    }
    // SAFETY: the pages are the program's, and hold no Rust value.
    if unsafe { kernel::access_as_debugger(memory.address, bytes, write) } {
        return Ok(());
    }
    let rights = if write { READ_WRITE } else { libc::PROT_READ };
    with_rights(memory, protection, rights, || transfer(memory.guarded(), bytes))
}

/// The last resort, for a shared mapping or a process without /proc: the pages get `rights` for a
/// moment, in which an access of the program's own would not fault either.
fn with_rights<T>(
    memory: Memory,
    protection: c_int,
    rights: c_int,
    mut access: impl FnMut() -> Result<T, Fault>,
) -> Result<T, Fault> {
    // After an `mprotect` that has failed, the pages may have more rights than the table says.
    if let Ok(result) = access() {
        return Ok(result);
    }
    let pages = pages_of(memory.address, memory.len).ok_or(Fault::Unmapped)?;
    // SAFETY: the pages are the program's, and end with the protection that it gave them.
    unsafe {
        kernel::protect(&pages, protection | rights).map_err(|_| Fault::Unmapped)?;
        let result = access();
        let _ = kernel::protect(&pages, protection);
        result
    }
}

/// As [`Memory::update_word`], for a word that is aligned and writable.
pub fn update_word(word: Memory, change: &dyn Fn(u64) -> u64) -> Result<u64, Fault> {
    let pins = Pins::get().ok_or(Fault::Unmapped)?;
    loop {
        let table = pins.table.read();
        let Some(Located { memory, barrier }) = locate(&table.extents, word, READ_WRITE)? else {
            drop(table);
            await_transit();
            continue;
        };
        let Some(protection) = barrier else { return memory.update_word(change) };
        // No thread of the program can write to the page, so the lock makes two steps atomic.
        let _forcing = pins.forcing.lock().unwrap_or_else(PoisonError::into_inner);
        let mut bytes = [0; 8];
        force(memory, barrier, &mut bytes, false)?;
        let original = u64::from_ne_bytes(bytes);
        bytes = change(original).to_ne_bytes();
        // SAFETY: the page is the program's, and holds no Rust value.
        if unsafe { kernel::access_as_debugger(memory.address, &mut bytes, true) } {
            return Ok(original);
        }
        // The kernel refuses that for a shared mapping, which other processes may write to.
        let update = || memory.guarded().update_word(change);
        return with_rights(memory, protection, READ_WRITE, update);
    }
}
