//! Multicast groups.

#![allow(unsafe_code)]

use std::ffi::c_int;

use uhca_pages::device::LinkLayer;
use uhca_verbs::*;
use uhca_wire::MULTICAST_LIDS;

use super::ah::gid;
use super::context::Context;
use super::object::{control, refuse_qp, require};
use super::qp::Qp;

pub unsafe extern "C" fn attach_mcast(raw: *mut ibv_qp, group: *const ibv_gid, lid: u16) -> c_int {
    control(|| {
        // SAFETY: libibverbs passes a live QP of an open context, and the program's GID.
        let (context, qp, group) = unsafe {
            (Context::from_raw((*raw).context), Qp::of(raw), gid(group.read_unaligned()))
        };
        context.data_path()?;
        // Switches forward by the MLID. The HCA then picks the QPs by the MGID alone.
        require(
            context.device.link_layer == LinkLayer::Ethernet
                || group.0[0] == 0xff && MULTICAST_LIDS.contains(&lid),
            "an InfiniBand group has a GID that begins with ff, and a LID from 0xc000 to 0xfffe",
        )?;
        qp.handle.attach(group).map_err(refuse_qp)
    })
}

pub unsafe extern "C" fn detach_mcast(raw: *mut ibv_qp, group: *const ibv_gid, _lid: u16) -> c_int {
    control(|| {
        // SAFETY: libibverbs passes a live QP, and the program's GID.
        let (qp, group) = unsafe { (Qp::of(raw), gid(group.read_unaligned())) };
        qp.handle.detach(group).map_err(refuse_qp)
    })
}
