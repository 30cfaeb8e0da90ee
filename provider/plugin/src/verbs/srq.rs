//! Shared receive queues.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use nix::errno::Errno;
use uhca_control::inventory::XrcSrqReport;
use uhca_verbs::*;
use uhca_wire::Qpn;

use super::census::{Counted, Entry};
use super::context::Context;
use super::cq::Cq;
use super::object::{
    Object, Users, check_own, control, creation, listener, refuse, refuse_qp, require,
    retire_events, support,
};
use super::pd::Pd;
use super::post::{each_receive, post_list};
use super::xrcd::{self, Xrcd};
use crate::process::fork::{Origin, lock};
use crate::runtime::xrc::NumberedSrq;

static NEXT_HANDLE: AtomicU32 = AtomicU32::new(1);

pub struct Srq {
    pub queue: Arc<uhca_engine::Srq>,
    pub users: Users,
    pub origin: Origin,
    /// Only an XRC SRQ has one.
    pub number: Option<Qpn>,
    _uses: Vec<Users>,
    _entry: Entry,
}

impl Object for Srq {
    type Public = ibv_srq;
}

/// Makes an SRQ, and writes its true size back to `attr`. The limit there does not count.
///
/// # Safety
/// `pd` must be live. An XRC SRQ has a domain and a CQ, each of which must be null or live.
unsafe fn create(
    pd: *mut ibv_pd,
    srq_context: *mut std::ffi::c_void,
    attr: &mut ibv_srq_attr,
    xrc: Option<(*mut ibv_xrcd, *mut ibv_cq)>,
) -> Result<*mut ibv_srq, Errno> {
    // SAFETY: the caller promises that `pd` is live. A live PD's context is open.
    let (raw_context, context, own_pd) =
        unsafe { ((*pd).context, Context::from_raw((*pd).context), Pd::from_raw(pd)) };
    own_pd.check_allocated()?;
    let owned = context.data_path()?;
    // SAFETY: the caller promises objects that are null or live. A CQ of this context is one of
    // this provider's.
    let xrc = xrc.map(|(xrcd, cq)| unsafe {
        xrcd::check_supported(context)?;
        let (xrcd, domain) = Xrcd::of(xrcd, raw_context)?;
        require(
            !cq.is_null() && (*cq).context == raw_context,
            "an XRC SRQ needs a CQ of its context",
        )?;
        check_own(Cq::of(cq).origin).map(|()| (xrcd, domain, Cq::of(cq), (*cq).handle))
    });
    let xrc = xrc.transpose()?;
    Srq::create(|address| {
        let listener = listener(address, context.events.clone(), None);
        let queue = uhca_engine::Srq::new(own_pd.id, attr.max_wr, attr.max_sge, listener)
            .map_err(refuse)?;
        let (max_wr, max_sge, _) = queue.query();
        attr.max_wr = max_wr;
        attr.max_sge = max_sge;
        let handle = NEXT_HANDLE.fetch_add(1, Ordering::Relaxed);
        let users = Users::default();
        let queue = Arc::new(queue);
        let mut _uses = vec![own_pd.users.clone()];
        let mut numbered = None;
        let mut report = None;
        if let Some((xrcd, domain, cq, cq_handle)) = xrc {
            let preferred = cq.shards.load(Ordering::Relaxed);
            let srq = NumberedSrq::new(&domain, preferred, queue.clone(), cq.queue.clone())
                .map_err(refuse_qp)?;
            cq.shards.fetch_or(srq.shard.bit(), Ordering::Relaxed);
            _uses.extend([xrcd.users.clone(), cq.users.clone()]);
            report = Some(XrcSrqReport {
                number: srq.number.get(),
                domain: domain.number(),
                cq: cq_handle,
            });
            numbered = Some(srq);
        }
        let pd_number = own_pd.id.number();
        let counted =
            Counted::Srq { handle, pd: pd_number, queue: Arc::as_ptr(&queue).addr(), xrc: report };
        let _entry = context.census.enter(counted, &users)?;
        let number = numbered.as_ref().map(|srq| srq.number);
        if let Some(srq) = numbered {
            lock(&owned.xrc).srqs.insert(address, srq);
        }
        let public =
            ibv_srq { context: raw_context, srq_context, pd, handle, ..Default::default() };

        Ok((public, Srq { queue, users, origin: Origin::here(), number, _uses, _entry }))
    })
}

pub unsafe extern "C" fn create_srq(pd: *mut ibv_pd, attr: *mut ibv_srq_init_attr) -> *mut ibv_srq {
    // SAFETY: libibverbs passes the program's PD and attributes.
    creation(|| unsafe { create(pd, (*attr).srq_context, &mut (*attr).attr, None) })
}

pub unsafe extern "C" fn create_srq_ex(
    _: *mut ibv_context,
    attr: *mut ibv_srq_init_attr_ex,
) -> *mut ibv_srq {
    // SAFETY: the program passes attributes with the fields that their mask names.
    creation(|| unsafe {
        let mask = (*attr).comp_mask;
        let has = |field| mask & field != 0;
        let srq_type = if has(IBV_SRQ_INIT_ATTR_TYPE) { (*attr).srq_type } else { IBV_SRQT_BASIC };
        support(
            matches!(srq_type, IBV_SRQT_BASIC | IBV_SRQT_XRC),
            "tag matching is not supported",
        )?;
        require(mask < IBV_SRQ_INIT_ATTR_RESERVED, "unknown comp_mask")?;
        require(
            mask & IBV_SRQ_INIT_ATTR_PD != 0 && !(*attr).pd.is_null(),
            "an SRQ needs a protection domain",
        )?;
        let xrc = (srq_type == IBV_SRQT_XRC).then(|| {
            let xrcd =
                if has(IBV_SRQ_INIT_ATTR_XRCD) { (*attr).xrcd } else { std::ptr::null_mut() };
            let cq = if has(IBV_SRQ_INIT_ATTR_CQ) { (*attr).cq } else { std::ptr::null_mut() };
            (xrcd, cq)
        });
        create((*attr).pd, (*attr).srq_context, &mut (*attr).attr, xrc)
    })
}

pub unsafe extern "C" fn modify_srq(
    raw: *mut ibv_srq,
    attr: *mut ibv_srq_attr,
    mask: c_int,
) -> c_int {
    // SAFETY: libibverbs passes a live SRQ of an open context, and the program's attributes.
    control(|| unsafe {
        let mask = mask as u32;
        check_own(Srq::from_raw(raw).origin)?;
        Context::from_raw((*raw).context).data_path()?;
        require(mask & !(IBV_SRQ_MAX_WR | IBV_SRQ_LIMIT) == 0, "unknown attribute mask")?;
        let max_wr = (mask & IBV_SRQ_MAX_WR != 0).then(|| (*attr).max_wr);
        let limit = (mask & IBV_SRQ_LIMIT != 0).then(|| (*attr).srq_limit);
        Srq::from_raw(raw).queue.modify(max_wr, limit).map_err(refuse)
    })
}

pub unsafe extern "C" fn query_srq(raw: *mut ibv_srq, out: *mut ibv_srq_attr) -> c_int {
    // SAFETY: libibverbs passes a live SRQ of an open context, and room for the attributes.
    control(|| unsafe {
        check_own(Srq::from_raw(raw).origin)?;
        Context::from_raw((*raw).context).data_path()?;
        let (max_wr, max_sge, srq_limit) = Srq::from_raw(raw).queue.query();
        out.write(ibv_srq_attr { max_wr, max_sge, srq_limit });
        Ok(())
    })
}

pub unsafe extern "C" fn post_srq_recv(
    raw: *mut ibv_srq,
    first: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the program passes a live SRQ and a valid list.
    unsafe {
        let srq = Srq::from_raw(raw);
        post_list(first, bad, |cursor| {
            check_own(srq.origin)?;
            each_receive(cursor, |request| srq.queue.post(request)).map_err(refuse)
        })
    }
}

pub unsafe extern "C" fn destroy_srq(raw: *mut ibv_srq) -> c_int {
    // SAFETY: libibverbs passes a live SRQ of an open context, which the program gives up.
    control(|| unsafe {
        let srq = Srq::from_raw(raw);
        srq.users.check_none("a QP still uses the SRQ")?;
        if srq.number.is_some() && !srq.origin.is_inherited() {
            let owned = Context::without_reopening((*raw).context).owned()?;
            let numbered = lock(&owned.xrc).srqs.remove(&(raw.addr() as u64));
            drop(numbered);
        }
        let mutex = &raw mut (*raw).mutex;
        let cond = &raw mut (*raw).cond;
        let events = &Context::without_reopening((*raw).context).events;
        retire_events(raw, events, mutex, cond, &raw const (*raw).events_completed);
        Srq::free(raw);
        Ok(())
    })
}
