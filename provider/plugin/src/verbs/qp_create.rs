//! Making queue pairs.

#![allow(unsafe_code)]

use std::sync::atomic::Ordering;
use std::sync::{Mutex, Weak};

use nix::errno::Errno;
use uhca_engine::qp::{Capacity, InitAttributes};
use uhca_engine::{Error, limits};
use uhca_verbs::*;
use uhca_wire::QpType;

use super::batch_lock::BatchLock;
use super::context::Context;
use super::cq::Cq;
use super::object::{
    Object, check_own, creation, listener, make_room, refuse, refuse_qp, require, support,
};
use super::pd::Pd;
use super::qp::{Qp, public_capacity};
use super::srq::Srq;
use super::{wr, xrc, xrcd};
use crate::process::fork::lock;
use crate::runtime::QpHandle;

/// Every send queue takes so much inline data, as those of hardware do without being asked.
const LEAST_INLINE: u32 = 64;

/// Rounds queues up as hardware does. Programs come to rely on that slack.
fn capacity(wanted: &ibv_qp_cap) -> Capacity {
    let depth = |requests: u32| match requests {
        1..=limits::MAX_QP_WR => requests.next_power_of_two(),
        _ => requests,
    };
    Capacity {
        send_wr: depth(wanted.max_send_wr),
        recv_wr: depth(wanted.max_recv_wr),
        send_sge: wanted.max_send_sge.max(1),
        recv_sge: wanted.max_recv_sge.max(1),
        inline: wanted.max_inline_data.max(LEAST_INLINE),
    }
}

/// This is checked before the type of QP, since what is out of range is invalid for any type of QP.
fn check_capacity(ibv_qp_init_attr { cap, srq, .. }: &ibv_qp_init_attr) -> Result<(), Errno> {
    let fits = |requests, entries| requests <= limits::MAX_QP_WR && entries <= limits::MAX_SGE;
    require(
        fits(cap.max_send_wr, cap.max_send_sge)
            && (!srq.is_null() || fits(cap.max_recv_wr, cap.max_recv_sge)),
        "a queue is larger than max_qp_wr or max_sge",
    )
}

fn parse_qp_type(qp_type: ibv_qp_type) -> Result<QpType, Errno> {
    match qp_type {
        IBV_QPT_RC => Ok(QpType::Rc),
        IBV_QPT_UC => Ok(QpType::Uc),
        IBV_QPT_UD => Ok(QpType::Ud),
        IBV_QPT_XRC_SEND => Ok(QpType::XrcSend),
        IBV_QPT_XRC_RECV => Ok(QpType::XrcRecv),
        IBV_QPT_RAW_PACKET | IBV_QPT_DRIVER => {
            Err(refuse(Error::Unsupported("only RC, UC, UD and XRC QPs are supported")))
        }
        _ => Err(refuse(Error::Invalid("no such type of QP"))),
    }
}

/// Makes a QP whose public part is `public` but for its base, and writes its true capacity back
/// to `attr`.
///
/// # Safety
/// `pd` and the objects that `attr` names must be live.
unsafe fn create(
    pd: *mut ibv_pd,
    attr: &mut ibv_qp_init_attr,
    mut public: QpEx,
) -> Result<*mut QpEx, Errno> {
    check_capacity(attr)?;
    let qp_type = parse_qp_type(attr.qp_type)?;
    // SAFETY: the caller promises that `pd` is live.
    let (raw_context, own_pd) = unsafe { ((*pd).context, Pd::from_raw(pd)) };
    own_pd.check_allocated()?;
    // SAFETY: a live PD's context is open.
    let context = unsafe { Context::from_raw(raw_context) };
    // An XRC send QP ignores what it is given for receiving.
    let receives = !matches!(qp_type, QpType::XrcSend | QpType::XrcRecv);
    if !receives {
        xrcd::check_supported(context)?;
    }
    require(qp_type != QpType::XrcRecv, "an XRC receive QP needs an XRC domain")?;
    let cq = |raw: *mut ibv_cq| {
        // SAFETY: the caller promises that a CQ that is not null is live. A CQ of this context is
        // one of this provider's.
        unsafe {
            require(
                !raw.is_null() && (*raw).context == raw_context,
                "each queue of a QP needs a CQ of the same context",
            )?;
            Ok::<_, Errno>(Cq::of(raw))
        }
    };
    let send_cq = cq(attr.send_cq)?;
    let recv_cq = receives.then(|| cq(attr.recv_cq)).transpose()?;
    let cqs: Vec<_> = std::iter::once(send_cq).chain(recv_cq).collect();
    let has_srq = receives && !attr.srq.is_null();
    // SAFETY: the caller promises that an SRQ that is not null is live. One of this context is one
    // of this provider's.
    let srq = unsafe {
        require(!has_srq || (*attr.srq).context == raw_context, "the SRQ is of another context")?;
        has_srq.then(|| Srq::from_raw(attr.srq))
    };
    let owned = context.data_path()?;
    cqs.iter().try_for_each(|cq| check_own(cq.origin))?;
    if let Some(srq) = srq {
        check_own(srq.origin)?;
        require(srq.number.is_none(), "a QP cannot be attached to an XRC SRQ")?;
    }
    let mut qps = lock(&owned.qps);
    make_room(&mut qps)?;
    if qps.len() >= context.capabilities.max_qp.min(limits::MAX_QP) as usize {
        return Err(refuse(Error::Full("the context has max_qp QPs")));
    }
    let preferred = cqs.iter().fold(0, |set, cq| set | cq.shards.load(Ordering::Relaxed));
    Qp::create(|address| {
        let init = InitAttributes {
            qp_type,
            pd: own_pd.id,
            capacity: capacity(&attr.cap),
            signal_all: attr.sq_sig_all != 0,
            send_cq: Some(send_cq.queue.clone()),
            recv_cq: recv_cq.map(|cq| cq.queue.clone()),
            srq: srq.map(|srq| srq.queue.clone()),
            listener: listener(address, context.events.clone(), None),
        };
        let port = context.port_id(1);
        let page = &context.page;
        let (handle, capacity) =
            QpHandle::create(owned.adapter, preferred, init, port, page).map_err(refuse_qp)?;
        let number = handle.number;
        qps.insert(number, handle);
        for cq in &cqs {
            cq.shards.fetch_or(handle.shard.bit(), Ordering::Relaxed);
        }
        attr.cap = public_capacity(capacity);
        // All zero is how glibc initialises a mutex and a condition variable.
        public.qp_base = ibv_qp {
            context: raw_context,
            qp_context: attr.qp_context,
            pd,
            send_cq: attr.send_cq,
            recv_cq: attr.recv_cq,
            srq: attr.srq,
            handle: number.get(),
            qp_num: number.get(),
            state: IBV_QPS_RESET,
            qp_type: attr.qp_type,
            ..Default::default()
        };
        let uses = std::iter::once(&own_pd.users)
            .chain(cqs.iter().map(|cq| &cq.users))
            .chain(srq.map(|srq| &srq.users))
            .cloned()
            .collect();
        Ok((
            public,
            Qp {
                handle,
                xrc_domain: Weak::new(),
                qp_type,
                addresses: Mutex::default(),
                batch: BatchLock::default(),
                _uses: uses,
            },
        ))
    })
}

pub unsafe extern "C" fn create_qp(pd: *mut ibv_pd, attr: *mut ibv_qp_init_attr) -> *mut ibv_qp {
    // SAFETY: libibverbs passes the program's PD and attributes.
    creation(|| unsafe { create(pd, &mut *attr, QpEx::default()) }).cast()
}

pub unsafe extern "C" fn create_qp_ex(
    context: *mut ibv_context,
    attr: *mut ibv_qp_init_attr_ex,
) -> *mut ibv_qp {
    // SAFETY: the program passes an open context, and attributes with the fields that their mask
    // names. They start like plain ones.
    creation(|| unsafe {
        let mask = (*attr).comp_mask;
        let plain = attr.cast::<ibv_qp_init_attr>();
        let has = |field| mask & field != 0;
        check_capacity(&*plain)?;
        let qp_type = parse_qp_type((*attr).qp_type)?;
        let known = IBV_QP_INIT_ATTR_PD
            | IBV_QP_INIT_ATTR_XRCD
            | IBV_QP_INIT_ATTR_CREATE_FLAGS
            | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
        support(mask & !known == 0, "comp_mask names an attribute that is not supported")?;
        support(
            !has(IBV_QP_INIT_ATTR_CREATE_FLAGS) || (*attr).create_flags == 0,
            "no creation flag is supported",
        )?;
        if qp_type == QpType::XrcRecv {
            let xrcd = if has(IBV_QP_INIT_ATTR_XRCD) { (*attr).xrcd } else { std::ptr::null_mut() };
            let qp = xrc::receive_qp(context, xrcd, None, (*attr).qp_context)?;
            (*attr).cap = ibv_qp_cap::default();
            // The QP uses none of these, but libibverbs copies them, and librdmacm reads the PD back.
            let base = &mut (*qp).qp_base;
            base.pd = (*attr).pd;
            base.send_cq = (*attr).send_cq;
            base.recv_cq = (*attr).recv_cq;
            return Ok(qp);
        }
        let pd = if has(IBV_QP_INIT_ATTR_PD) { (*attr).pd } else { std::ptr::null_mut() };
        require(
            !pd.is_null() && (*pd).context == context,
            "a QP needs a protection domain of its context",
        )?;
        let library = Context::from_raw(context).library;
        let public = if has(IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) {
            let unknown = (*attr).send_ops_flags & !wr::operations(qp_type, library);
            support(unknown == 0, "this type of QP does not have all those operations")?;
            wr::functions(library)
        } else {
            QpEx::default()
        };
        create(pd, &mut *plain, public)
    })
    .cast()
}
