//! What XRC adds to devices, QPs and SRQs.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::sync::{Arc, Mutex};

use nix::errno::Errno;
use uhca_verbs::*;
use uhca_wire::{QpType, Qpn};

use super::batch_lock::BatchLock;
use super::context::Context;
use super::object::{Object, control, creation, listener, refuse_qp, require, support};
use super::qp::Qp;
use super::srq::Srq;
use super::xrcd::{Xrcd, check_supported};
pub use super::xrcd::{close_xrcd, open_xrcd};
use crate::runtime::xrc::{ReceiveQp, User};

/// Adds what the device can do of XRC to its attributes.
pub fn advertise(context: &Context, attr: &mut ibv_device_attr_ex) {
    if context.capabilities.has_xrc {
        attr.orig_attr.device_cap_flags |= IBV_DEVICE_XRC;
        attr.device_cap_flags_ex |= u64::from(IBV_DEVICE_XRC);
        attr.xrc_odp_caps = attr.odp_caps.per_transport_caps.rc_odp_caps & !IBV_ODP_SUPPORT_RECV;
        attr.packet_pacing_caps.supported_qpts |= 1 << IBV_QPT_XRC_SEND;
    }
}

/// Opens the receive QP of this number, or without one makes a receive QP.
///
/// # Safety
/// `raw_context` must be open, and `xrcd` null or live.
pub unsafe fn receive_qp(
    raw_context: *mut ibv_context,
    xrcd: *mut ibv_xrcd,
    number: Option<Qpn>,
    qp_context: *mut c_void,
) -> Result<*mut QpEx, Errno> {
    // SAFETY: the caller promises an open context.
    let context = unsafe { Context::from_raw(raw_context) };
    check_supported(context)?;
    // SAFETY: the caller promises a domain that is null or live.
    let (xrcd, domain) = unsafe { Xrcd::of(xrcd, raw_context) }?;
    let owned = context.data_path()?;
    Qp::create(|address| {
        let user = User { id: address, listener: listener(address, context.events.clone(), None) };
        let receive_qp = ReceiveQp::new(&domain, number, user).map_err(refuse_qp)?;
        let handle = receive_qp.handle;
        owned.add_receive_qp(address, receive_qp);
        let qp_base = ibv_qp {
            context: raw_context,
            qp_context,
            handle: handle.number.get(),
            qp_num: handle.number.get(),
            state: if number.is_some() { IBV_QPS_UNKNOWN } else { IBV_QPS_RESET },
            qp_type: IBV_QPT_XRC_RECV,
            ..Default::default()
        };
        let qp = Qp {
            handle,
            xrc_domain: Arc::downgrade(&domain),
            qp_type: QpType::XrcRecv,
            addresses: Mutex::default(),
            batch: BatchLock::default(),
            _uses: vec![xrcd.users.clone()],
        };
        Ok((QpEx { qp_base, ..QpEx::default() }, qp))
    })
}

pub unsafe extern "C" fn open_qp(
    context: *mut ibv_context,
    attr: *mut ibv_qp_open_attr,
) -> *mut ibv_qp {
    // SAFETY: the program passes an open context, and attributes that name a live domain.
    creation(|| unsafe {
        let attr = &*attr;
        let needed = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE;
        support(
            attr.comp_mask < IBV_QP_OPEN_ATTR_RESERVED,
            "comp_mask names an unknown attribute",
        )?;
        require(attr.comp_mask & needed == needed, "comp_mask lacks qp_num, xrcd or qp_type")?;
        require(attr.qp_type == IBV_QPT_XRC_RECV, "only an XRC receive QP can be opened")?;
        let number = Qpn::new(attr.qp_num);
        require(number.get() == attr.qp_num, "a QP number has 24 bits")?;
        receive_qp(context, attr.xrcd, Some(number), attr.qp_context)
    })
    .cast()
}

pub unsafe extern "C" fn get_srq_num(raw: *mut ibv_srq, out: *mut u32) -> c_int {
    // SAFETY: the program passes a live SRQ, and room for the number.
    control(|| unsafe {
        let number = Srq::from_raw(raw).number;
        support(number.is_some(), "only an XRC SRQ has a number")?;
        out.write(number.unwrap_or_default().get());
        Ok(())
    })
}
