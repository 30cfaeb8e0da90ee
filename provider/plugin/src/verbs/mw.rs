//! Memory windows.

#![allow(unsafe_code)]

use std::ffi::c_int;

use uhca_engine::keys::{Access, Bind, WindowType};
use uhca_engine::{Error, Opcode};
use uhca_verbs::*;

use super::context::Context;
use super::object::{Object, Users, control, creation, refuse};
use super::owned::KeyKind;
use super::pd::Pd;
use crate::process::fork::Origin;

pub struct Mw {
    first_key: u32,
    origin: Origin,
    _pd: Users,
}

impl Object for Mw {
    type Public = ibv_mw;
}

pub unsafe extern "C" fn alloc_mw(pd: *mut ibv_pd, type_: ibv_mw_type) -> *mut ibv_mw {
    creation(|| {
        // SAFETY: the program passes a live PD of an open context.
        let (context, own_pd) = unsafe { ((*pd).context, Pd::from_raw(pd)) };
        let kind = match type_ {
            IBV_MW_TYPE_1 => WindowType::One,
            IBV_MW_TYPE_2 => WindowType::Two,
            _ => return Err(refuse(Error::Invalid("no such type of window"))),
        };
        // SAFETY: the context of a live PD is open.
        let owned = unsafe { Context::from_raw(context) }.data_path()?;
        own_pd.check_allocated()?;
        let rkey = owned.add_key(KeyKind::Window, |keys| keys.add_window(own_pd.id, kind))?;
        let public = ibv_mw { context, pd, rkey, handle: rkey >> 8, type_ };
        Mw::create(|_| {
            Ok((public, Mw { first_key: rkey, origin: Origin::here(), _pd: own_pd.users.clone() }))
        })
    })
}

pub unsafe extern "C" fn dealloc_mw(raw: *mut ibv_mw) -> c_int {
    // SAFETY: the program passes a live window of an open context, which it gives up.
    control(|| unsafe {
        let mw = Mw::from_raw(raw);
        if !mw.origin.is_inherited() {
            let owned = Context::without_reopening((*raw).context).owned()?;
            owned.remove_key(mw.first_key, KeyKind::Window).map_err(refuse)?;
        }
        Mw::free(raw);
        Ok(())
    })
}

/// The opcode that binds `window` under the low eight bits of `rkey`.
///
/// # Safety
/// `window` and the region in `info` must be null or live.
pub unsafe fn bind(
    window: *mut ibv_mw,
    rkey: u32,
    info: &ibv_mw_bind_info,
    kind: WindowType,
) -> Result<Opcode, Error> {
    Error::check(
        !window.is_null() && (!info.mr.is_null() || info.length == 0),
        "a bind needs a window and a region",
    )?;
    let flush = Access::FLUSH_GLOBAL | Access::FLUSH_PERSISTENT;
    let access = Access::from_bits(info.mw_access_flags).filter(|it| !it.intersects(flush));
    let access = access.ok_or(Error::Invalid("those access flags are not a window's"))?;
    // SAFETY: the caller promises that the window and the region are live, if not null.
    let (window, lkey) =
        unsafe { (Mw::from_raw(window).first_key, info.mr.as_ref().map_or(0, |mr| mr.lkey)) };
    Ok(Opcode::Bind(Bind {
        window,
        tag: rkey as u8,
        kind,
        lkey,
        address: info.addr,
        len: info.length,
        access,
    }))
}
