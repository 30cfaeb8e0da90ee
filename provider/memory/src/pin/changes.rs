//! What becomes of pinned pages when the program changes its address space.
//!
//! Each function takes the program's call as a closure, and runs it with no lock held: the hook of
//! a registration cache may lie behind it. If pinned pages cannot be kept, the call is not made and
//! fails with ENOMEM, which each of them may.

use std::ffi::c_int;
use std::ops::Range;
use std::sync::atomic::Ordering;

use nix::errno::Errno;

use super::access::{await_transit, force};
use super::extents::Extent;
use super::kernel::{self, MappedVec, page_size};
use super::lock::WriteGuard;
use super::{Pins, Table};
use crate::{Memory, copy_unpinned};

/// Whether the process has any pin.
#[inline]
pub fn is_needed() -> bool {
    Pins::get().is_some_and(|pins| pins.is_in_use.load(Ordering::Relaxed))
}

/// The pages that a call names, or none if the kernel is going to refuse them.
pub fn pages(address: usize, len: usize) -> Range<usize> {
    let is_aligned = address.is_multiple_of(page_size());
    super::pages_of(address, len).filter(|_| is_aligned).unwrap_or_default()
}

/// The first run of pinned pages among `pages`.
pub fn first_pinned(pages: Range<usize>) -> Option<Range<usize>> {
    let pins = Pins::get().filter(|_| !pages.is_empty())?;
    pins.table.read().extents.first_run(pages)
}

/// Locks the table if any of `pages` are pinned, ends the peers' access to them, and makes them private.
fn lock_for(pages: &Range<usize>) -> Option<WriteGuard<'static, Table>> {
    first_pinned(pages.clone())?;
    loop {
        let mut table = Pins::get()?.table.write();
        if !table.extents.any(pages.clone(), |extent| extent.is_in_transit) {
            table.revoke(pages);
            table.unshare(pages, |_, _| false);
            return Some(table);
        }
        drop(table);
        await_transit();
    }
}

/// How pages are set aside.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Preserve {
    /// The pages themselves go, and the program's addresses are empty at once.
    Move,
    /// The contents are copied. This is for pages that would be lost wherever they are mapped, or
    /// that are still to be read.
    Copy,
}

/// Pages that have been set aside.
#[derive(Clone, Copy)]
struct Step {
    home: usize,
    aside: usize,
    len: usize,
    how: Preserve,
}

/// Keeps the pinned ones among `pages` from `call`, which unmaps, replaces or empties them.
///
/// # Safety
/// The owner of the pages must be giving up their contents.
pub unsafe fn discard<T>(
    pages: Range<usize>,
    how: Preserve,
    call: impl FnOnce() -> nix::Result<T>,
) -> nix::Result<T> {
    let Some(mut table) = lock_for(&pages) else { return call() };
    let mut steps = MappedVec::default();
    let mut kept = Ok(());
    while kept.is_ok()
        && let Some(run) = table.extents.first_run(pages.clone())
    {
        let how = if kernel::is_locked(&run) { Preserve::Copy } else { how };
        // SAFETY: the caller promises that the owner is giving up the contents of `pages`.
        kept = unsafe { set_aside(&mut table, run, how, &mut steps) };
    }
    drop(table);
    let result = kept.map_err(|_| Errno::ENOMEM).and_then(|()| call());
    if result.is_err() {
        steps.iter().rev().for_each(undo);
    }
    result
}

/// Sets aside as much of the start of `run` as lies in one mapping.
///
/// # Safety
/// As for [`discard`].
unsafe fn set_aside(
    table: &mut Table,
    mut run: Range<usize>,
    mut how: Preserve,
    steps: &mut MappedVec<Step>,
) -> nix::Result<()> {
    steps.reserve(1)?;
    let aside = loop {
        table.extents.cut(run.clone())?;
        if how == Preserve::Copy {
            break copy_away(table, &run)?;
        }
        // SAFETY: the caller promises that the owner is giving up the contents of `run`.
        match unsafe { kernel::move_away(&run) } {
            Ok(aside) => break aside,
            // The end of the mapping is found by halving, which needs no /proc.
            Err(Errno::EFAULT) if run.len() > page_size() => {
                run.end = run.start + (run.len() / 2).next_multiple_of(page_size());
            }
            Err(_) => how = Preserve::Copy,
        }
    };
    steps.push(Step { home: run.start, aside, len: run.len(), how })?;
    table.extents.change(run.clone(), |extent| {
        extent.place = aside + (extent.place - run.start);
        extent.is_aside = true;
        if how == Preserve::Copy {
            extent.protection = kernel::READ_WRITE;
        }
    })
}

/// Pages that have gone unseen stay zero in the copy.
fn copy_away(table: &Table, run: &Range<usize>) -> nix::Result<usize> {
    let aside = kernel::map_like(run)?;
    // SAFETY: the mapping is new, and ours.
    let target = unsafe { crate::Registered::new(aside, run.len(), true) }.memory();
    if copy_unpinned(&[target], &[Memory::readable(run.start, run.len())]).is_ok() {
        return Ok(aside);
    }
    for page in run.clone().step_by(page_size()) {
        let barrier = table.extents.first_at(page).map(|extent| extent.protection);
        let start = std::ptr::with_exposed_provenance_mut(aside + (page - run.start));
        // SAFETY: the page lies in the new mapping, which nothing else knows yet.
        let bytes = unsafe { std::slice::from_raw_parts_mut(start, page_size()) };
        let _ = force(Memory::readable(page, page_size()), barrier, bytes, false);
    }
    Ok(aside)
}

/// The program's call has failed, so it must find its pages as they were.
fn undo(&Step { home, aside, len, how }: &Step) {
    let pages = aside..aside + len;
    let Some(mut table) = lock_for(&pages) else { return };
    // SAFETY: the pages aside are ours, and the call has left their home alone.
    unsafe {
        match how {
            Preserve::Move if kernel::move_over(&pages, home).is_err() => return,
            Preserve::Move => {}
            Preserve::Copy => kernel::unmap(pages.clone()),
        }
    }
    let _ = table.extents.change(pages, |extent| {
        extent.place = home + (extent.place - aside);
        extent.is_aside = false;
    });
}

/// Holds up all access to the pinned ones among `pages` during `call`. Then `finish` notes what
/// has become of each extent.
fn in_transit<T>(
    pages: Range<usize>,
    call: impl FnOnce() -> nix::Result<T>,
    finish: impl Fn(&mut Extent, &nix::Result<T>),
) -> nix::Result<T> {
    let Some((pins, mut table)) = Pins::get().zip(lock_for(&pages)) else { return call() };
    let marked = table.extents.change(pages.clone(), |extent| extent.is_in_transit = true);
    drop(table);
    marked.map_err(|_| Errno::ENOMEM)?;
    let result = call();
    // Another thread may already have pinned new pages at the old addresses.
    let _ = pins.table.write().extents.change(pages, |extent| {
        if std::mem::take(&mut extent.is_in_transit) {
            finish(extent, &result);
        }
    });
    result
}

/// Follows the pinned ones among `pages` to the address that `call` returns. The program and the
/// region go on sharing them there.
pub fn relocate(
    pages: Range<usize>,
    call: impl FnOnce() -> nix::Result<usize>,
) -> nix::Result<usize> {
    let start = pages.start;
    in_transit(pages, call, |extent, result| {
        extent.place = result.unwrap_or(start) + (extent.place - start);
    })
}

/// Notes the protection that `call` gives to `pages`.
pub fn protect<T>(
    pages: Range<usize>,
    protection: c_int,
    call: impl FnOnce() -> nix::Result<T>,
) -> nix::Result<T> {
    let protection = protection & (kernel::READ_WRITE | libc::PROT_EXEC);
    in_transit(pages, call, |extent, result| match result {
        Ok(_) => extent.protection = protection,
        // A call that fails may have changed some of the pages.
        Err(_) => extent.protection &= protection,
    })
}
