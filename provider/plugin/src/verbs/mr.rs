//! Memory regions.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::sync::{Arc, Mutex};

use nix::errno::Errno;
use uhca_engine::keys::{Access, ProtectionDomain, Region};
use uhca_hal::memory::pin::page_size;
use uhca_hal::{Registered, Registration};
use uhca_verbs::*;

use super::cmd_fd::Mark;
use super::context::{self, Context};
use super::object::{Object, Users, array, check_own, control, creation, refuse, require, support};
use super::owned::KeyKind;
use super::pd::Pd;
use super::ufile::{RegionEntry, RegionKind};
use crate::process::fork::{Origin, lock};
use crate::process::mappings;

/// The access flags that every kind of region takes.
pub const COMMON_RIGHTS: u32 = IBV_ACCESS_LOCAL_WRITE
    | IBV_ACCESS_REMOTE_WRITE
    | IBV_ACCESS_REMOTE_READ
    | IBV_ACCESS_REMOTE_ATOMIC;

struct Mr {
    handle: u32,
    entry: Arc<RegionEntry>,
}

impl Object for Mr {
    type Public = verbs_mr;
}

pub fn access_of(flags: c_int) -> Result<Access, Errno> {
    // Huge pages and the optional flags, such as relaxed ordering, are only hints.
    let access =
        Access::from_bits(flags as u32 & !(IBV_ACCESS_HUGETLB | IB_UVERBS_ACCESS_OPTIONAL_RANGE));
    require(access.is_some(), "unknown access flags")?;
    access.unwrap_or_default().check_for_region().map_err(refuse)
}

/// The memory of a new region, and the registration that keeps its pages.
fn memory(
    context: &Context,
    address: usize,
    len: usize,
    access: Access,
) -> Result<(Registered, Option<Registration>), Errno> {
    // Linux counts pages, and an empty range inside a page has one.
    let has_pages = len > 0 || !address.is_multiple_of(page_size());
    require(has_pages && address.checked_add(len).is_some(), "the range is empty or wraps around")?;
    // An implicit region stands for the whole address space, and the device maps none of it.
    let is_implicit = access.contains(Access::ON_DEMAND) && len == usize::MAX;
    let fits = len as u64 <= context.capabilities.max_mr_size;
    require(fits || is_implicit, "the range is above max_mr_size")?;
    let writable = access.intersects(Access::LOCAL_WRITE | Access::MW_BIND);
    if access.contains(Access::ON_DEMAND) || len == 0 {
        // SAFETY: the range is the program's, and is reached only through the kernel.
        return Ok((unsafe { Registered::new(address, len, writable) }.guarded(), None));
    }
    let (memory, registration) = context.runtime.driver.register_memory(address, len, writable)?;
    if access.intersects(Access::REMOTE_READ | Access::REMOTE_CHANGE) {
        context.runtime.driver.offer_memory(memory);
    }
    Ok((memory, Some(registration)))
}

fn region(pd: ProtectionDomain, memory: Registered, iova: u64, access: Access) -> Region {
    let iova = if access.contains(Access::ZERO_BASED) { 0 } else { iova };
    Region { pd, iova, memory, access }
}

/// A region that has passed the checks of its verb.
pub struct NewRegion {
    pub kind: RegionKind,
    pub memory: Registered,
    /// It keeps the memory for as long as the key may be used.
    pub registration: Option<Registration>,
    pub iova: u64,
    pub access: Access,
}

/// Gives the region its key and its handle.
///
/// # Safety
/// `raw_pd` must be a live PD of an open context.
pub unsafe fn register(
    raw_pd: *mut ibv_pd,
    new: NewRegion,
    flags: c_int,
) -> Result<*mut verbs_mr, Errno> {
    let NewRegion { kind, memory, registration, iova, access } = new;
    // SAFETY: the caller promises a live PD of an open context.
    let (context, pd) = unsafe { (Context::from_raw((*raw_pd).context), Pd::from_raw(raw_pd)) };
    let owned = context.data_path()?;
    pd.check_allocated()?;
    let (handle, entry) = context.ufile.mrs.add(|| {
        let key = owned.set_registration(registration, || {
            owned
                .add_key(KeyKind::Region, |keys| keys.register(region(pd.id, memory, iova, access)))
        })?;
        // A null region is no object of the kernel's, so it does not keep its PD busy.
        let users = if kind == RegionKind::Null { Users::default() } else { pd.users.clone() };
        let pd = Mutex::new(Some(users));
        let entry = RegionEntry { key, kind, origin: Origin::here(), context: context.id(), pd };
        Ok((context.ufile.handle(key >> 8), Arc::new(entry)))
    })?;
    let mr_type = match kind {
        RegionKind::User | RegionKind::Dm(_) => IBV_MR_TYPE_MR,
        RegionKind::Dmabuf => IBV_MR_TYPE_DMABUF_MR,
        RegionKind::Null => IBV_MR_TYPE_NULL_MR,
    };
    // SAFETY: the PD is live.
    let ibv_mr = unsafe { describe(raw_pd, handle, &entry, memory) };
    Mr::create(|_| Ok((verbs_mr { ibv_mr, mr_type, access: flags }, Mr { handle, entry })))
}

/// libibverbs adds the address, where there is one.
///
/// # Safety
/// `pd` must be live.
unsafe fn describe(
    pd: *mut ibv_pd,
    handle: u32,
    entry: &RegionEntry,
    memory: Registered,
) -> ibv_mr {
    ibv_mr {
        // SAFETY: the caller promises that it is live.
        context: unsafe { (*pd).context },
        pd,
        addr: std::ptr::null_mut(),
        length: memory.memory().len(),
        handle,
        lkey: entry.key,
        rkey: if entry.kind == RegionKind::Null { 0 } else { entry.key },
    }
}

pub unsafe extern "C" fn reg_mr(
    pd: *mut ibv_pd,
    address: *mut c_void,
    len: usize,
    iova: u64,
    flags: c_int,
) -> *mut verbs_mr {
    creation(|| {
        // SAFETY: libibverbs passes a live PD of an open context.
        let context = unsafe { Context::from_raw((*pd).context) };
        context.data_path()?;
        let access = access_of(flags)?;
        let offset = (iova as usize ^ address.addr()) % page_size();
        require(offset == 0, "the iova and the address lie at different offsets in their pages")?;
        let (memory, registration) = memory(context, address.expose_provenance(), len, access)?;
        let region = NewRegion { kind: RegionKind::User, memory, registration, iova, access };
        // SAFETY: the PD is live.
        unsafe { register(pd, region, flags) }
    })
}

pub unsafe extern "C" fn alloc_null_mr(pd: *mut ibv_pd) -> *mut verbs_mr {
    let region = NewRegion {
        kind: RegionKind::Null,
        memory: Registered::null(),
        registration: None,
        iova: 0,
        access: Access::LOCAL_WRITE,
    };
    // SAFETY: the program passes a live PD of an open context.
    creation(|| unsafe { register(pd, region, 0) })
}

pub unsafe extern "C" fn import_mr(pd: *mut ibv_pd, handle: u32) -> *mut verbs_mr {
    creation(|| {
        // SAFETY: libibverbs passes a live PD of an open context.
        let context = unsafe { Context::from_raw((*pd).context) };
        let keys = &context.data_path()?.adapter.keys;
        let unknown = || context.ufile.refuse_import(context.cmd_fd(), "MR", handle);
        let entry = context.ufile.mrs.get(handle).filter(|it| it.kind != RegionKind::Null);
        let entry = entry.ok_or_else(unknown)?;
        let memory = keys.region(entry.key).ok_or_else(unknown)?.memory;
        // SAFETY: the PD is live.
        let ibv_mr = unsafe { describe(pd, handle, &entry, memory) };
        let public = verbs_mr { ibv_mr, mr_type: IBV_MR_TYPE_IMPORTED_MR, access: 0 };
        Mr::create(|_| Ok((public, Mr { handle, entry })))
    })
}

pub unsafe extern "C" fn unimport_mr(raw: *mut verbs_mr) {
    control(|| {
        // SAFETY: libibverbs passes a live region, which the program gives up.
        unsafe { Mr::free(raw) };
        Ok(())
    });
}

/// The error for a region that was deregistered through another `ibv_mr`.
fn deregistered() -> Errno {
    log::warn!("ENOENT: the region has been deregistered");
    Errno::ENOENT
}

fn deregister(context: &Context, Mr { handle, entry }: &Mr) -> Result<(), Errno> {
    let mut pd = lock(&entry.pd);
    pd.as_ref().ok_or_else(deregistered)?;
    let remove =
        |owner: &Context| owner.owned()?.remove_key(entry.key, KeyKind::Region).map_err(refuse);
    if entry.context == context.id() {
        remove(context)?;
    } else {
        let owner = context::all_open().into_iter().find(|it| it.id() == entry.context);
        remove(&*owner.ok_or_else(deregistered)?)?;
    }
    *pd = None;
    context.ufile.mrs.remove(*handle);
    if let RegionKind::Dm(dm) = entry.kind {
        context.cmd_fd().unmark(Mark::DmRegion { dm, index: entry.key >> 8 });
    }
    Ok(())
}

pub unsafe extern "C" fn dereg_mr(raw: *mut verbs_mr) -> c_int {
    control(|| {
        // SAFETY: libibverbs passes a live region of an open context.
        let (context, mr) =
            unsafe { (Context::without_reopening((*raw).ibv_mr.context), Mr::from_raw(raw)) };
        if !mr.entry.origin.is_inherited() {
            deregister(context, mr)?;
        } else if let Ok(mut pd) = mr.entry.pd.try_lock() {
            // The region is the parent's, and a child only lets go of its own copy.
            *pd = None;
        }
        // SAFETY: the program gives it up.
        unsafe { Mr::free(raw) };
        Ok(())
    })
}

/// The key stays the same. If this fails, the region is as it was.
pub unsafe extern "C" fn rereg_mr(
    raw: *mut verbs_mr,
    changes: c_int,
    pd: *mut ibv_pd,
    address: *mut c_void,
    len: usize,
    access: c_int,
) -> c_int {
    // SAFETY: libibverbs passes a live region of an open context, and a live PD if it changes.
    control(|| unsafe {
        let mr = &*Mr::from_raw(raw).entry;
        let context = (*raw).ibv_mr.context;
        check_own(mr.origin)?;
        support(mr.kind == RegionKind::User, "a region of device memory cannot be changed")?;
        let mut held_pd = lock(&mr.pd);
        held_pd.as_ref().ok_or_else(deregistered)?;
        let owned = Context::from_raw(context).data_path()?;
        let adapter = owned.adapter;
        let changed = |flag| changes as u32 & flag != 0;
        let old = adapter.keys.region(mr.key).ok_or(Errno::EINVAL)?;
        let pd = if changed(IBV_REREG_MR_CHANGE_PD) { pd } else { (*raw).ibv_mr.pd };
        require(
            !pd.is_null() && (*pd).context == context,
            "the protection domain is of another context",
        )?;
        let access = if changed(IBV_REREG_MR_CHANGE_ACCESS) { access } else { (*raw).access };
        let (address, len, iova) = if changed(IBV_REREG_MR_CHANGE_TRANSLATION) {
            (address.expose_provenance(), len, address.addr() as u64)
        } else {
            (old.memory.memory().address(), old.memory.memory().len(), old.iova)
        };
        let pd = Pd::from_raw(pd);
        pd.check_allocated()?;
        let rights = access_of(access)?;
        let replace = |memory| {
            adapter.keys.replace(mr.key, region(pd.id, memory, iova, rights)).map_err(refuse)?;
            adapter.quiesce(mr.key);
            Ok(mr.key)
        };
        // As on mlx5, the pages stay unless they were not pinned for what is now asked of them.
        let keeps_pages = !changed(IBV_REREG_MR_CHANGE_TRANSLATION)
            && !(rights - old.access).contains(Access::LOCAL_WRITE)
            && !(rights ^ old.access).contains(Access::ON_DEMAND);
        if keeps_pages {
            replace(old.memory)?;
        } else {
            let (memory, registration) = memory(Context::from_raw(context), address, len, rights)?;
            owned.set_registration(registration, || replace(memory))?;
        }
        *held_pd = Some(pd.users.clone());
        (*raw).access = access;
        Ok(())
    })
}

pub unsafe extern "C" fn advise_mr(
    pd: *mut ibv_pd,
    advice: ib_uverbs_advise_mr_advice,
    flags: u32,
    entries: *mut ibv_sge,
    count: u32,
) -> c_int {
    control(|| {
        // SAFETY: the program passes a live PD of an open context, and its list.
        let (context, pd, entries) = unsafe {
            (Context::from_raw((*pd).context), Pd::from_raw(pd), array(entries, count as usize))
        };
        let keys = &context.data_path()?.adapter.keys;
        support(advice <= IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT, "unknown advice")?;
        require(flags & !IB_UVERBS_ADVISE_MR_FLAG_FLUSH == 0, "unknown flags")?;
        let write = advice == IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_WRITE;
        for entry in entries {
            let region = keys.region(entry.lkey).ok_or(Errno::ENOENT)?;
            require(region.access.contains(Access::ON_DEMAND), "the region is not on-demand")?;
            if region.pd != pd.id || write && !region.access.contains(Access::LOCAL_WRITE) {
                return Err(Errno::EPERM);
            }
            let memory = region.slice(entry.addr, entry.length.into()).ok_or(Errno::EFAULT)?;
            if advice != IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT {
                let outcome =
                    mappings::populate(memory.address()..memory.address() + memory.len(), write);
                // Only a caller that waits for the pages is told what became of them.
                outcome.or_else(|errno| if flags == 0 { Ok(()) } else { Err(errno) })?;
            }
        }
        Ok(())
    })
}
