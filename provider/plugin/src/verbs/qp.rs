//! Making and ending queue pairs.

use std::ffi::c_int;
use std::sync::Mutex;
use std::sync::atomic::Ordering;

use nix::errno::Errno;
use uhca_engine::qp::{Capacity, Setup};
use uhca_engine::{Engine, Error, limits};
use uhca_verbs::*;
use uhca_wire::{Qpn, Service};

use super::context::Context;
use super::cq::Cq;
use super::object::{
    Object, Users, check_own, control, creation, listener, make_room, refuse, require,
    retire_events, support,
};
use super::pd::Pd;
use super::section::Section;
use super::srq::Srq;
use super::wr::{self, Batch};
use crate::datapath::Shard;
use crate::fork::lock;

/// Every send queue takes so much inline data, as those of hardware do without being asked.
const LEAST_INLINE: u32 = 64;

pub struct Qp {
    pub number: Qpn,
    pub service: Service,
    pub shard: &'static Shard,
    /// As the program gave it, for `ibv_query_qp`.
    pub address: Mutex<ibv_ah_attr>,
    pub batch: Section<Batch>,
    _uses: Vec<Users>,
}

impl Object for Qp {
    type Public = QpEx;
}

impl Qp {
    /// # Safety
    /// `raw` must be a QP of this provider that lives for `'a`.
    #[inline]
    pub unsafe fn of<'a>(raw: *mut ibv_qp) -> &'a Self {
        // SAFETY: the caller's promise.
        unsafe { Self::from_raw(raw.cast()) }
    }

    #[inline(always)]
    pub fn with_engine<T>(
        &self,
        action: impl FnOnce(&mut Engine) -> Result<T, Error>,
    ) -> Result<T, Errno> {
        self.shard.post(action)?.map_err(refuse)
    }
}

pub fn public_capacity(capacity: Capacity) -> ibv_qp_cap {
    ibv_qp_cap {
        max_send_wr: capacity.send_wr,
        max_recv_wr: capacity.recv_wr,
        max_send_sge: capacity.send_sge,
        max_recv_sge: capacity.recv_sge,
        max_inline_data: capacity.inline,
    }
}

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

/// This comes first: what is out of range is invalid for any type of QP.
fn check_capacity(ibv_qp_init_attr { cap, srq, .. }: &ibv_qp_init_attr) -> Result<(), Errno> {
    let fits = |requests, entries| requests <= limits::MAX_QP_WR && entries <= limits::MAX_SGE;
    require(
        fits(cap.max_send_wr, cap.max_send_sge)
            && (!srq.is_null() || fits(cap.max_recv_wr, cap.max_recv_sge)),
        "a queue is larger than max_qp_wr or max_sge",
    )
}

fn service(qp_type: ibv_qp_type) -> Result<Service, Errno> {
    match qp_type {
        IBV_QPT_RC => Ok(Service::Rc),
        IBV_QPT_UC => Ok(Service::Uc),
        IBV_QPT_UD => Ok(Service::Ud),
        IBV_QPT_RAW_PACKET | IBV_QPT_XRC_SEND | IBV_QPT_XRC_RECV | IBV_QPT_DRIVER => {
            Err(refuse(Error::Unsupported("only RC, UC and UD QPs are supported")))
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
    let service = service(attr.qp_type)?;
    // SAFETY: the caller's promise.
    let (raw_context, domain) = unsafe { ((*pd).context, Pd::from_raw(pd)) };
    let cq = |raw: *mut ibv_cq| {
        // SAFETY: the caller's promise. A CQ of this context is one of this provider's.
        unsafe {
            require(
                !raw.is_null() && (*raw).context == raw_context,
                "a QP needs two CQs of its own context",
            )?;
            Ok::<_, Errno>(Cq::of(raw))
        }
    };
    let cqs = [cq(attr.send_cq)?, cq(attr.recv_cq)?];
    // SAFETY: as for the CQs.
    let srq = unsafe {
        require(
            attr.srq.is_null() || (*attr.srq).context == raw_context,
            "the SRQ is of another context",
        )?;
        (!attr.srq.is_null()).then(|| Srq::from_raw(attr.srq))
    };
    // SAFETY: a live domain's context is open.
    let context = unsafe { Context::from_raw(raw_context) };
    let owned = context.data_path()?;
    cqs.iter().try_for_each(|cq| check_own(cq.origin))?;
    srq.iter().try_for_each(|srq| check_own(srq.origin))?;
    let mut qps = lock(&owned.qps);
    make_room(&mut qps)?;
    if qps.len() >= limits::MAX_QP as usize {
        return Err(refuse(Error::Full("the context has max_qp QPs")));
    }
    let shard = owned
        .adapter
        .choose_shard(cqs.iter().fold(0, |set, cq| set | cq.shards.load(Ordering::Relaxed)))?;
    Qp::create(|address| {
        let setup = Setup {
            service,
            domain: domain.domain,
            capacity: capacity(&attr.cap),
            signal_all: attr.sq_sig_all != 0,
            send_cq: cqs[0].queue.clone(),
            recv_cq: cqs[1].queue.clone(),
            srq: srq.map(|srq| srq.queue.clone()),
            listener: listener(address, context.events.clone(), None),
        };
        let (number, capacity) = shard.with(|endpoint| {
            let port = endpoint.port(context.device.id, &context.page, 1)?;
            let number = endpoint.take_number()?;
            let made = endpoint
                .engine
                .create_qp(number, setup, port)
                .map(|qp| (number, qp.setup().capacity));
            made.inspect_err(|_| endpoint.give_back_number(number)).map_err(refuse)
        })??;
        qps.insert(number, shard);
        for cq in cqs {
            cq.shards.fetch_or(shard.bit(), Ordering::Relaxed);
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
        let uses = [&domain.users, &cqs[0].users, &cqs[1].users]
            .into_iter()
            .chain(srq.map(|srq| &srq.users))
            .cloned()
            .collect();
        Ok((
            public,
            Qp {
                number,
                service,
                shard,
                address: Mutex::default(),
                batch: Section::default(),
                _uses: uses,
            },
        ))
    })
}

pub unsafe extern "C" fn create_qp(pd: *mut ibv_pd, attr: *mut ibv_qp_init_attr) -> *mut ibv_qp {
    // SAFETY: libibverbs passes the program's domain and attributes.
    creation(|| unsafe { create(pd, &mut *attr, QpEx::default()) }).cast()
}

pub unsafe extern "C" fn create_qp_ex(
    context: *mut ibv_context,
    attr: *mut ibv_qp_init_attr_ex,
) -> *mut ibv_qp {
    // SAFETY: the program passes an open context, and attributes with the fields that their mask
    // names. They start like plain ones.
    creation(|| unsafe {
        let (mask, plain) = ((*attr).comp_mask, attr.cast::<ibv_qp_init_attr>());
        let has = |field| mask & field != 0;
        check_capacity(&*plain)?;
        let service = service((*attr).qp_type)?;
        let known =
            IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_CREATE_FLAGS | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
        support(mask & !known == 0, "comp_mask names an attribute that is not supported")?;
        support(
            !has(IBV_QP_INIT_ATTR_CREATE_FLAGS) || (*attr).create_flags == 0,
            "no creation flag is supported",
        )?;
        let pd = if has(IBV_QP_INIT_ATTR_PD) { (*attr).pd } else { std::ptr::null_mut() };
        require(
            !pd.is_null() && (*pd).context == context,
            "a QP needs a protection domain of its context",
        )?;
        let library = Context::from_raw(context).library;
        let public = if has(IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) {
            let unknown = (*attr).send_ops_flags & !wr::operations(service, library);
            support(unknown == 0, "this type of QP does not have all those operations")?;
            wr::functions(library)
        } else {
            QpEx::default()
        };
        create(pd, &mut *plain, public)
    })
    .cast()
}

pub unsafe extern "C" fn destroy_qp(raw: *mut ibv_qp) -> c_int {
    control(|| {
        // SAFETY: libibverbs passes a live QP of an open context, which the program gives up.
        unsafe {
            let (context, qp) = (Context::as_it_is((*raw).context), Qp::of(raw));
            if !qp.shard.is_inherited() {
                context.owned()?.destroy_qp(qp.number, qp.shard).map_err(refuse)?;
            }
            let (mutex, cond) = (&raw mut (*raw).mutex, &raw mut (*raw).cond);
            retire_events(raw, &context.events, mutex, cond, &raw const (*raw).events_completed);
            Qp::free(raw.cast());
        }
        Ok(())
    })
}
