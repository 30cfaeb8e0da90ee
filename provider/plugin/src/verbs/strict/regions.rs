//! Notes where each region was registered and deregistered, and how much memory all of them lock.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_uint, c_void};

use uhca_hal::Registered;
use uhca_verbs::*;

use super::buffers::addresses;
use super::ledger::{self, AdapterId, Region};
use super::report::{Misuse, Subject};
use super::site::Site;
use super::{accesses, memlock};
use crate::process::sanitizers::unobserved;
use crate::verbs::context::Context;
use crate::verbs::{dm, dmabuf, mr};

/// A report can say where a key was deregistered, if it is among so many latest ones.
const REMEMBERED: usize = 1024;

/// Enters a region that has just been registered or changed.
///
/// # Safety
/// `context` must be open.
unsafe fn enter(context: *mut ibv_context, key: u32) {
    // SAFETY: the caller promises an open context.
    let Ok(owned) = unsafe { Context::without_reopening(context) }.owned() else { return };
    let keys = &owned.adapter.keys;
    accesses::observe(keys);
    let Some(region) = keys.region(key) else { return };
    // SAFETY: the caller promises an open context.
    let subject = unobserved(|| unsafe { Subject::new(context, format!("MR {key:#x}")) });
    let locked = memlock::locked_by(&region);
    ledger::with(|ledger| {
        let memory = region.memory;
        let new = Region { subject: subject.clone(), memory, locked, deregistered_at: None };
        let old = ledger.regions.insert((AdapterId::of(keys), key), new);
        let before = old.map_or(0, |old| old.locked);
        ledger.locked = ledger.locked - before + locked;
        let total = ledger.locked;
        let limit = if locked > before { memlock::limit_below(total) } else { None };
        let Some(limit) = limit else { return Ok(()) };
        let detail = format!(
            ": its {locked} bytes of pages make {total} in all, and the limit is {limit}; raise it \
             with `ulimit -l`, or register less"
        );
        let misuse = Misuse::new("registrations exceed RLIMIT_MEMLOCK", &subject, detail);
        Err(misuse.at("registered", subject.made_at))
    });
}

/// Each entry is `module::op(arguments after the PD)`, for an op that makes a region.
macro_rules! registrations {
    ($($module:ident::$op:ident($($a:ident: $A:ty),*);)*) => {$(
        pub unsafe extern "C" fn $op(pd: *mut ibv_pd, $($a: $A),*) -> *mut verbs_mr {
            // SAFETY: the PD is live and its context open, and the arguments are the op's.
            unsafe {
                let raw = $module::$op(pd, $($a),*);
                if !raw.is_null() {
                    enter((*pd).context, (*raw).ibv_mr.lkey);
                }
                raw
            }
        }
    )*};
}

registrations! {
    mr::reg_mr(address: *mut c_void, len: usize, iova: u64, access: c_int);
    mr::alloc_null_mr();
    dmabuf::reg_mr_ex(attr: *mut MrInitAttr);
    dmabuf::reg_dmabuf_mr(offset: u64, len: usize, iova: u64, fd: c_int, access: c_int);
    dm::reg_dm_mr(dm: *mut ibv_dm, offset: u64, len: usize, access: c_uint);
}

pub unsafe extern "C" fn rereg_mr(
    raw: *mut verbs_mr,
    changes: c_int,
    pd: *mut ibv_pd,
    address: *mut c_void,
    len: usize,
    access: c_int,
) -> c_int {
    // SAFETY: libibverbs passes a live region of an open context, and a live PD if it changes.
    unsafe {
        let ibv_mr { context, lkey, .. } = (*raw).ibv_mr;
        let memory = memory_of(context, lkey);
        ledger::note(|ledger| forget_buffers(ledger, memory));
        let status = mr::rereg_mr(raw, changes, pd, address, len, access);
        if status == 0 {
            enter(context, lkey);
        }
        status
    }
}

/// # Safety
/// `context` must be open.
pub unsafe fn adapter_of(context: *mut ibv_context) -> Option<AdapterId> {
    // SAFETY: the caller promises an open context.
    let owned = unsafe { Context::without_reopening(context) }.owned().ok()?;
    Some(AdapterId::of(&owned.adapter.keys))
}

/// The ledger may not know the region any more, if it came from a context that is closed.
///
/// # Safety
/// `context` must be open.
unsafe fn memory_of(context: *mut ibv_context, key: u32) -> Option<Registered> {
    // SAFETY: the caller promises an open context.
    let open = unsafe { Context::without_reopening(context) };
    let owned = open.owned().ok().filter(|_| !open.session.is_inherited())?;
    unobserved(|| owned.adapter.keys.region(key)).map(|region| region.memory)
}

/// A request that has not been read yet is reported for its key instead.
fn forget_buffers(ledger: &mut ledger::Ledger, region: Option<Registered>) {
    if let Some(memory) = region.map(|it| it.memory()).filter(|it| !it.is_null()) {
        ledger.buffers.forget_within(&addresses(&memory), |it| it.pin_id() == memory.pin_id());
    }
}

pub unsafe extern "C" fn dereg_mr(raw: *mut verbs_mr) -> c_int {
    // SAFETY: libibverbs passes a live region of an open context.
    let (adapter, key) = unsafe { (adapter_of((*raw).ibv_mr.context), (*raw).ibv_mr.lkey) };
    // SAFETY: the argument is libibverbs' own.
    let deregister = || unsafe { mr::dereg_mr(raw) };
    let Some(key) = adapter.map(|adapter| (adapter, key)) else { return deregister() };
    // SAFETY: the context is open.
    let memory = unsafe { memory_of((*raw).ibv_mr.context, key.1) };
    if memory.is_none() {
        return deregister();
    }
    // The call sends what has been held back, and that may have this key.
    let site = Site::here();
    ledger::note(|ledger| {
        forget_buffers(ledger, memory);
        ledger.regions.entry(key).and_modify(|region| region.deregistered_at = Some(site));
    });
    let status = deregister();
    ledger::note(|ledger| {
        let Some(region) = ledger.regions.get_mut(&key) else { return };
        if status != 0 {
            region.deregistered_at = None;
            return;
        }
        ledger.locked -= std::mem::take(&mut region.locked);
        ledger.deregistered.push_back(key);
        if ledger.deregistered.len() > REMEMBERED
            && let Some(oldest) = ledger.deregistered.pop_front()
            && ledger.regions.get(&oldest).is_some_and(|it| it.deregistered_at.is_some())
        {
            ledger.regions.remove(&oldest);
        }
    });
    status
}
