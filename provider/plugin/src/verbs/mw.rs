//! Memory windows.

use std::ffi::c_int;

use uhca_engine::keys::{Access, Bind, WindowType};
use uhca_engine::{Action, Data, Error, SgeList};
use uhca_verbs::*;

use super::context::Context;
use super::object::{Object, Users, control, creation, refuse};
use super::owned::KeyKind;
use super::pd::Pd;
use super::post::send_request;
use super::qp::Qp;
use crate::fork::Origin;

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
        // SAFETY: the program passes a live domain of an open context.
        let (context, domain) = unsafe { ((*pd).context, Pd::from_raw(pd)) };
        let kind = match type_ {
            IBV_MW_TYPE_1 => WindowType::One,
            IBV_MW_TYPE_2 => WindowType::Two,
            _ => return Err(refuse(Error::Invalid("no such type of window"))),
        };
        // SAFETY: as above.
        let owned = unsafe { Context::from_raw(context) }.data_path()?;
        let rkey = owned.add_key(KeyKind::Window, |keys| keys.add_window(domain.domain, kind))?;
        let public = ibv_mw { context, pd, rkey, handle: rkey >> 8, type_ };
        Mw::create(|_| {
            Ok((public, Mw { first_key: rkey, origin: Origin::here(), _pd: domain.users.clone() }))
        })
    })
}

pub unsafe extern "C" fn dealloc_mw(raw: *mut ibv_mw) -> c_int {
    // SAFETY: the program passes a live window of an open context, which it gives up.
    control(|| unsafe {
        let mw = Mw::from_raw(raw);
        if !mw.origin.is_inherited() {
            let owned = Context::as_it_is((*raw).context).owned()?;
            owned.remove_key(mw.first_key, KeyKind::Window).map_err(refuse)?;
        }
        Mw::free(raw);
        Ok(())
    })
}

/// The action that binds `window` under the low eight bits of `rkey`.
///
/// # Safety
/// `window` and the region in `info` must be null or live.
pub unsafe fn bind(
    window: *mut ibv_mw,
    rkey: u32,
    info: &ibv_mw_bind_info,
    kind: WindowType,
) -> Result<Action, Error> {
    Error::check(
        !window.is_null() && (!info.mr.is_null() || info.length == 0),
        "a bind needs a window and a region",
    )?;
    let access =
        Access::from_bits(info.mw_access_flags).ok_or(Error::Invalid("unknown access flags"))?;
    // SAFETY: the caller's promise.
    let (window, lkey) =
        unsafe { (Mw::from_raw(window).first_key, info.mr.as_ref().map_or(0, |mr| mr.lkey)) };
    Ok(Action::Bind(Bind {
        window,
        tag: rkey as u8,
        kind,
        lkey,
        address: info.addr,
        len: info.length,
        access,
    }))
}

pub unsafe extern "C" fn bind_mw(
    raw: *mut ibv_qp,
    window: *mut ibv_mw,
    request: *mut ibv_mw_bind,
) -> c_int {
    // SAFETY: the program passes a live QP, a live window of type 1, and its request.
    control(|| unsafe {
        let (qp, request) = (Qp::of(raw), &*request);
        let rkey = (*window).rkey & !0xff | (*window).rkey.wrapping_add(1) & 0xff;
        qp.with_engine(|engine| {
            let action = bind(window, rkey, &request.bind_info, WindowType::One)?;
            engine.post_send(
                qp.number,
                send_request(
                    request.wr_id,
                    request.send_flags,
                    action,
                    Data::Sges(SgeList::new()),
                )?,
            )
        })?;
        (*window).rkey = rkey;
        Ok(())
    })
}
