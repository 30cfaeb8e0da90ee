//! Protection domains, and the parent and thread domains that stand for them.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ops::Deref;
use std::sync::Arc;

use nix::errno::Errno;
use uhca_engine::keys::ProtectionDomain;
use uhca_verbs::*;

use super::census::Counted;
use super::context::Context;
use super::object::{Object, Users, control, creation, require};
use super::ufile::Domain;

pub struct Pd {
    domain: Arc<Domain>,
    /// A parent domain has none of its own.
    handle: Option<u32>,
    /// What a parent domain was made of.
    _uses: Vec<Users>,
}

impl Deref for Pd {
    type Target = Domain;

    fn deref(&self) -> &Domain {
        &self.domain
    }
}

fn publish(
    context: *mut ibv_context,
    handle: u32,
    domain: Arc<Domain>,
) -> Result<*mut ibv_pd, Errno> {
    let pd = Pd { domain, handle: Some(handle), _uses: Vec::new() };
    Pd::create(|_| Ok((ibv_pd { context, handle }, pd)))
}

impl Object for Pd {
    type Public = ibv_pd;
}

pub unsafe extern "C" fn alloc_pd(context: *mut ibv_context) -> *mut ibv_pd {
    creation(|| {
        // SAFETY: libibverbs passes an open context.
        let open = unsafe { Context::from_raw(context) };
        open.check_present()?;
        // Only an attached process can be asked for its objects. A PD works without that.
        let _ = open.session.attach();
        let id = ProtectionDomain::unique();
        let users = Users::default();
        let entry = open.census.enter(Counted::Pd { number: id.number() }, &users)?;
        let domain = Domain::new(id, users, Some(entry));
        let handle = open.ufile.handle(id.number() as u32);
        // A forked child that could not open the device again must not take its parent's locks.
        if !open.session.is_inherited() {
            open.ufile.pds.add(|| Ok((handle, domain.clone())))?;
        }
        publish(context, handle, domain)
    })
}

pub unsafe extern "C" fn dealloc_pd(raw: *mut ibv_pd) -> c_int {
    control(|| {
        // SAFETY: libibverbs passes a live PD of an open context.
        let (context, pd) =
            unsafe { (Context::without_reopening((*raw).context), Pd::from_raw(raw)) };
        pd.check_allocated()?;
        pd.users.check_none("the protection domain still has objects")?;
        if let Some(handle) = pd.handle.filter(|_| !pd.origin.is_inherited()) {
            pd.deallocate();
            if !context.session.is_inherited() {
                context.ufile.pds.remove(handle);
            }
        }
        // SAFETY: the program gives it up.
        unsafe { Pd::free(raw) };
        Ok(())
    })
}

pub unsafe extern "C" fn import_pd(context: *mut ibv_context, handle: u32) -> *mut ibv_pd {
    creation(|| {
        // SAFETY: libibverbs passes an open context.
        let open = unsafe { Context::from_raw(context) };
        open.check_usable()?;
        let unknown = || open.ufile.refuse_import(open.cmd_fd(), "PD", handle);
        publish(context, handle, open.ufile.pds.get(handle).ok_or_else(unknown)?)
    })
}

pub unsafe extern "C" fn unimport_pd(raw: *mut ibv_pd) {
    control(|| {
        // SAFETY: libibverbs passes a live PD, which the program gives up.
        unsafe { Pd::free(raw) };
        Ok(())
    });
}

/// A promise that one thread at a time uses some objects. Their locks find that out for themselves.
pub struct Td(Users);

impl Object for Td {
    type Public = ibv_td;
}

pub unsafe extern "C" fn alloc_td(
    context: *mut ibv_context,
    attr: *mut ibv_td_init_attr,
) -> *mut ibv_td {
    creation(|| {
        // SAFETY: the program passes an open context and its attributes.
        let (open, mask) = unsafe { (Context::from_raw(context), (*attr).comp_mask) };
        open.check_present()?;
        require(mask == 0, "unknown comp_mask")?;
        Td::create(|_| Ok((ibv_td { context }, Td(Users::default()))))
    })
}

pub unsafe extern "C" fn dealloc_td(raw: *mut ibv_td) -> c_int {
    // SAFETY: the program passes a live thread domain, which it gives up.
    control(|| unsafe {
        Td::from_raw(raw).0.check_none("a parent domain still uses the thread domain")?;
        Td::free(raw);
        Ok(())
    })
}

/// The program's allocators are for buffers that a device reaches by DMA. uhca has none, so it
/// never calls them, and no buffer needs to lie outside a confidential guest's protection.
pub unsafe extern "C" fn alloc_parent_domain(
    context: *mut ibv_context,
    attr: *mut ibv_parent_domain_init_attr,
) -> *mut ibv_pd {
    // SAFETY: the program passes an open context, and attributes that name live objects or null.
    creation(|| unsafe {
        let pd = (*attr).pd;
        let td = (*attr).td;
        let known = IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS
            | IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT
            | IBV_PARENT_DOMAIN_INIT_ATTR_ALLOW_CC_UNPROTECTED_ALLOC;
        Context::from_raw(context).check_present()?;
        require((*attr).comp_mask & !known == 0, "unknown comp_mask")?;
        require(
            !pd.is_null() && (*pd).context == context,
            "a parent domain needs a protection domain of its context",
        )?;
        require(
            td.is_null() || (*td).context == context,
            "the thread domain is of another context",
        )?;
        let base = Pd::from_raw(pd);
        base.check_allocated()?;
        let uses = [Some(&base.users), (!td.is_null()).then(|| &Td::from_raw(td).0)];
        let parent = Pd {
            domain: Domain::new(base.id, Users::default(), None),
            handle: None,
            _uses: uses.into_iter().flatten().cloned().collect(),
        };
        Pd::create(|_| Ok((*pd, parent)))
    })
}
