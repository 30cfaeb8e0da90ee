//! Protection domains.

use std::ffi::c_int;

use uhca_engine::keys::Domain;
use uhca_verbs::*;

use super::context::Context;
use super::object::{Object, Users, control, creation};

pub struct Pd {
    pub domain: Domain,
    pub users: Users,
}

impl Object for Pd {
    type Public = ibv_pd;
}

pub unsafe extern "C" fn alloc_pd(context: *mut ibv_context) -> *mut ibv_pd {
    creation(|| {
        // SAFETY: libibverbs passes an open context.
        unsafe { Context::from_raw(context) }.check_present()?;
        let pd = Pd { domain: Domain::unique(), users: Users::default() };
        Pd::create(|_| Ok((ibv_pd { context, handle: pd.domain.number() as u32 }, pd)))
    })
}

pub unsafe extern "C" fn dealloc_pd(raw: *mut ibv_pd) -> c_int {
    control(|| {
        // SAFETY: libibverbs passes a live domain, which the program gives up.
        unsafe {
            Pd::from_raw(raw).users.check_none("the protection domain still has objects")?;
            Pd::free(raw);
        }
        Ok(())
    })
}
