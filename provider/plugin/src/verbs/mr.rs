//! Memory regions.

use std::ffi::{c_int, c_void};

use nix::errno::Errno;
use uhca_engine::keys::{Access, Domain, Region};
use uhca_hal::Memory;
use uhca_verbs::*;

use super::context::Context;
use super::object::{Object, Users, control, creation, refuse, require, support};
use super::owned::KeyKind;
use super::pd::Pd;
use crate::fork::lock;
use crate::mappings;

pub struct Mr {
    key: u32,
    _pd: Users,
}

impl Object for Mr {
    type Public = verbs_mr;
}

/// Checks the arguments of a registration, and that the memory is there.
fn region(
    domain: Domain,
    address: usize,
    len: usize,
    iova: u64,
    flags: c_int,
) -> Result<Region, Errno> {
    // Huge pages are only a hint, and libibverbs has taken out the optional flags.
    let access = Access::from_bits(flags as u32 & !IBV_ACCESS_HUGETLB);
    require(access.is_some(), "unknown access flags")?;
    let access = access.unwrap_or_default();
    support(!access.contains(Access::ON_DEMAND), "on-demand regions are not supported")?;
    require(len > 0 && address.checked_add(len).is_some(), "the range is empty or wraps around")?;
    let writable = access.contains(Access::LOCAL_WRITE);
    mappings::check(address..address + len, writable)?;
    // SAFETY: the range is the program's and has these rights now. While a work request of its own
    // names the range the program must keep it so; all that peers name is guarded.
    let memory = unsafe { Memory::foreign(address, len, writable) };
    Ok(Region {
        domain,
        iova: if access.contains(Access::ZERO_BASED) { 0 } else { iova },
        memory,
        access,
    })
}

pub unsafe extern "C" fn reg_mr(
    pd: *mut ibv_pd,
    address: *mut c_void,
    len: usize,
    iova: u64,
    access: c_int,
) -> *mut verbs_mr {
    creation(|| {
        // SAFETY: libibverbs passes a live domain of an open context.
        let (context, pd) = unsafe { (Context::from_raw((*pd).context), Pd::from_raw(pd)) };
        let owned = context.data_path()?;
        let region = region(pd.domain, address.expose_provenance(), len, iova, access)?;
        let key = owned.adapter.keys.register(region).map_err(refuse)?;
        lock(&owned.keys).insert(key, KeyKind::Region);
        let ibv_mr = ibv_mr { handle: key >> 8, lkey: key, rkey: key, ..Default::default() };
        let public = verbs_mr { ibv_mr, access, ..Default::default() };
        Mr::create(|_| Ok((public, Mr { key, _pd: pd.users.clone() })))
    })
}

pub unsafe extern "C" fn dereg_mr(raw: *mut verbs_mr) -> c_int {
    control(|| {
        // SAFETY: libibverbs passes a live region of an open context.
        let (context, mr) =
            unsafe { (Context::from_raw((*raw).ibv_mr.context), Mr::from_raw(raw)) };
        context.owned()?.remove_key(mr.key, KeyKind::Region).map_err(refuse)?;
        // SAFETY: the program gives it up.
        unsafe { Mr::free(raw) };
        Ok(())
    })
}
