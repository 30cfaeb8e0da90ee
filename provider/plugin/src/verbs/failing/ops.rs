//! An ops table that counts each call, and fails it or hands it to the table beneath.
//!
//! libibverbs or the program calls each function here with live objects of this provider, and
//! with what the op beneath needs. That is the promise behind each unsafe block.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_uint, c_void};
use std::ptr::null_mut;
use std::sync::OnceLock;

use nix::errno::Errno;
use uhca_control::failure::Call;
use uhca_verbs::*;

use super::plan::{check_on, is_enabled, note_told};
use super::sends::{self, WrComplete};
use crate::verbs::object::array;
use crate::verbs::{context, dm};

type StartPoll = unsafe extern "C" fn(*mut ibv_cq_ex, *mut ibv_poll_cq_attr) -> c_int;
type NextPoll = unsafe extern "C" fn(*mut ibv_cq_ex) -> c_int;

// Every context, extended QP and extended CQ of a process has the same functions.
static BENEATH: OnceLock<ContextOps> = OnceLock::new();
static WR_COMPLETE: OnceLock<WrComplete> = OnceLock::new();
static POLL: OnceLock<(StartPoll, NextPoll)> = OnceLock::new();

fn known<T>(functions: &'static OnceLock<T>) -> &'static T {
    functions.get().expect("they are stored before their wrappers are handed out")
}

/// Gives `ops` itself unless the environment asks for failures.
pub fn wrap(ops: ContextOps) -> ContextOps {
    if !is_enabled() {
        return ops;
    }
    BENEATH.get_or_init(|| ops);
    ContextOps {
        alloc_dm,
        import_dm,
        dm_export_dmabuf_fd,
        create_cq_ex,
        create_qp_ex,
        poll_cq,
        post_send,
        post_recv,
        post_srq_recv,
        ..with_plain_wrappers(ops)
    }
}

unsafe fn check(call: Call, raw: Context) -> Result<(), Errno> {
    // SAFETY: the context is open.
    check_on(&unsafe { context::Context::without_reopening(raw) }.device.name, call)
}

/// How an op of this result says that it has failed. `errno` is set already.
trait Convention {
    fn failed(errno: Errno) -> Self;
}

impl Convention for c_int {
    fn failed(errno: Errno) -> Self {
        errno as c_int
    }
}

impl<T> Convention for *mut T {
    fn failed(_: Errno) -> Self {
        null_mut()
    }
}

/// Each entry is `op(arguments) -> result = call on context`.
macro_rules! plain_wrappers {
    ($($op:ident($($a:ident: $A:ty),*) -> $result:ty = $call:ident on $context:expr;)*) => {
        fn with_plain_wrappers(ops: ContextOps) -> ContextOps {
            $(unsafe extern "C" fn $op($($a: $A),*) -> $result {
                // SAFETY: the objects are live, and the arguments are the op's.
                unsafe {
                    match check(Call::$call, $context) {
                        Ok(()) => (known(&BENEATH).$op)($($a),*),
                        Err(errno) => Convention::failed(errno),
                    }
                }
            })*
            ContextOps { $($op,)* ..ops }
        }
    };
}

type Context = *mut ibv_context;
type Pd = *mut ibv_pd;
type Dm = *mut ibv_dm;
type Cq = *mut ibv_cq;
type Qp = *mut ibv_qp;
type Srq = *mut ibv_srq;

plain_wrappers! {
    query_device_ex(context: Context, input: *const ibv_query_device_ex_input,
        attr: *mut ibv_device_attr_ex, size: usize) -> c_int = QueryDevice on context;
    query_port(context: Context, port: u8, attr: *mut ibv_port_attr) -> c_int = QueryPort on context;
    query_rt_values(context: Context, values: *mut ibv_values_ex) -> c_int = QueryRtValues on context;
    alloc_pd(context: Context) -> Pd = AllocPd on context;
    dealloc_pd(pd: Pd) -> c_int = DeallocPd on (*pd).context;
    import_pd(context: Context, handle: u32) -> Pd = ImportPd on context;
    alloc_parent_domain(context: Context, attr: *mut ibv_parent_domain_init_attr) -> Pd
        = AllocParentDomain on context;
    alloc_td(context: Context, attr: *mut ibv_td_init_attr) -> *mut ibv_td = AllocTd on context;
    dealloc_td(td: *mut ibv_td) -> c_int = DeallocTd on (*td).context;
    reg_mr(pd: Pd, address: *mut c_void, len: usize, iova: u64, access: c_int) -> *mut verbs_mr
        = RegMr on (*pd).context;
    reg_mr_ex(pd: Pd, attr: *mut MrInitAttr) -> *mut verbs_mr = RegMr on (*pd).context;
    reg_dmabuf_mr(pd: Pd, offset: u64, len: usize, iova: u64, fd: c_int, access: c_int)
        -> *mut verbs_mr = RegDmabufMr on (*pd).context;
    reg_dm_mr(pd: Pd, dm: Dm, offset: u64, len: usize, access: c_uint) -> *mut verbs_mr
        = RegDmMr on (*pd).context;
    alloc_null_mr(pd: Pd) -> *mut verbs_mr = AllocNullMr on (*pd).context;
    import_mr(pd: Pd, handle: u32) -> *mut verbs_mr = ImportMr on (*pd).context;
    free_dm(dm: Dm) -> c_int = FreeDm on (*dm).context;
    dereg_mr(mr: *mut verbs_mr) -> c_int = DeregMr on (*mr.cast::<ibv_mr>()).context;
    rereg_mr(mr: *mut verbs_mr, flags: c_int, pd: Pd, address: *mut c_void, len: usize,
        access: c_int) -> c_int = ReregMr on (*mr.cast::<ibv_mr>()).context;
    advise_mr(pd: Pd, advice: ib_uverbs_advise_mr_advice, flags: u32, list: *mut ibv_sge,
        count: u32) -> c_int = AdviseMr on (*pd).context;
    alloc_mw(pd: Pd, kind: ibv_mw_type) -> *mut ibv_mw = AllocMw on (*pd).context;
    bind_mw(qp: Qp, mw: *mut ibv_mw, bind: *mut ibv_mw_bind) -> c_int = BindMw on (*qp).context;
    dealloc_mw(mw: *mut ibv_mw) -> c_int = DeallocMw on (*mw).context;
    create_cq(context: Context, size: c_int, channel: *mut ibv_comp_channel, vector: c_int) -> Cq
        = CreateCq on context;
    req_notify_cq(cq: Cq, solicited_only: c_int) -> c_int = ReqNotifyCq on (*cq).context;
    resize_cq(cq: Cq, size: c_int) -> c_int = ResizeCq on (*cq).context;
    modify_cq(cq: Cq, attr: *mut ibv_modify_cq_attr) -> c_int = ModifyCq on (*cq).context;
    destroy_cq(cq: Cq) -> c_int = DestroyCq on (*cq).context;
    create_qp(pd: Pd, init: *mut ibv_qp_init_attr) -> Qp = CreateQp on (*pd).context;
    modify_qp(qp: Qp, attr: *mut ibv_qp_attr, mask: c_int) -> c_int = ModifyQp on (*qp).context;
    modify_qp_rate_limit(qp: Qp, attr: *mut ibv_qp_rate_limit_attr) -> c_int
        = ModifyQpRateLimit on (*qp).context;
    query_qp(qp: Qp, attr: *mut ibv_qp_attr, mask: c_int, init: *mut ibv_qp_init_attr) -> c_int
        = QueryQp on (*qp).context;
    destroy_qp(qp: Qp) -> c_int = DestroyQp on (*qp).context;
    create_srq(pd: Pd, init: *mut ibv_srq_init_attr) -> Srq = CreateSrq on (*pd).context;
    create_srq_ex(context: Context, init: *mut ibv_srq_init_attr_ex) -> Srq = CreateSrq on context;
    modify_srq(srq: Srq, attr: *mut ibv_srq_attr, mask: c_int) -> c_int = ModifySrq on (*srq).context;
    query_srq(srq: Srq, attr: *mut ibv_srq_attr) -> c_int = QuerySrq on (*srq).context;
    destroy_srq(srq: Srq) -> c_int = DestroySrq on (*srq).context;
    open_xrcd(context: Context, attr: *mut ibv_xrcd_init_attr) -> *mut ibv_xrcd = OpenXrcd on context;
    close_xrcd(xrcd: *mut ibv_xrcd) -> c_int = CloseXrcd on (*xrcd).context;
    open_qp(context: Context, attr: *mut ibv_qp_open_attr) -> Qp = OpenQp on context;
    create_ah(pd: Pd, attr: *mut ibv_ah_attr) -> *mut ibv_ah = CreateAh on (*pd).context;
    destroy_ah(ah: *mut ibv_ah) -> c_int = DestroyAh on (*ah).context;
    attach_mcast(qp: Qp, gid: *const ibv_gid, lid: u16) -> c_int = AttachMcast on (*qp).context;
    detach_mcast(qp: Qp, gid: *const ibv_gid, lid: u16) -> c_int = DetachMcast on (*qp).context;
}

/// Runs `make` unless the call is to fail, and has the copies of its result counted too.
unsafe fn new_dm(call: Call, context: Context, make: impl FnOnce() -> Dm) -> Dm {
    // SAFETY: the context is open, and no other thread knows the new object.
    unsafe {
        let raw = check(call, context).map_or(null_mut(), |()| make());
        if let Some(dm) = raw.as_mut() {
            dm.memcpy_to_dm = Some(memcpy_to_dm);
            dm.memcpy_from_dm = Some(memcpy_from_dm);
        }
        raw
    }
}

unsafe extern "C" fn alloc_dm(context: Context, attr: *mut ibv_alloc_dm_attr) -> Dm {
    // SAFETY: the arguments are the op's.
    unsafe { new_dm(Call::AllocDm, context, || (known(&BENEATH).alloc_dm)(context, attr)) }
}

unsafe extern "C" fn import_dm(context: Context, handle: u32) -> Dm {
    // SAFETY: the arguments are the op's.
    unsafe { new_dm(Call::ImportDm, context, || (known(&BENEATH).import_dm)(context, handle)) }
}

unsafe extern "C" fn memcpy_to_dm(raw: Dm, offset: u64, from: *const c_void, len: usize) -> c_int {
    // SAFETY: the device memory is live, and the arguments are the function's.
    unsafe {
        check(Call::MemcpyToDm, (*raw).context)
            .map_or_else(Convention::failed, |()| dm::memcpy_to_dm(raw, offset, from, len))
    }
}

unsafe extern "C" fn memcpy_from_dm(to: *mut c_void, raw: Dm, offset: u64, len: usize) -> c_int {
    // SAFETY: the device memory is live, and the arguments are the function's.
    unsafe {
        check(Call::MemcpyFromDm, (*raw).context)
            .map_or_else(Convention::failed, |()| dm::memcpy_from_dm(to, raw, offset, len))
    }
}

unsafe extern "C" fn dm_export_dmabuf_fd(raw: Dm) -> c_int {
    // SAFETY: the device memory is live.
    unsafe {
        check(Call::DmExportDmabufFd, (*raw).context)
            .map_or(-1, |()| (known(&BENEATH).dm_export_dmabuf_fd)(raw))
    }
}

/// A post that fails has taken none of its requests.
unsafe fn post<T>(
    call: Call,
    context: Context,
    first: *mut T,
    bad: *mut *mut T,
    beneath: impl FnOnce() -> c_int,
) -> c_int {
    // SAFETY: the context is open, and `bad` is null or writable.
    unsafe {
        let Err(errno) = check(call, context) else { return beneath() };
        if !bad.is_null() {
            bad.write(first);
        }
        errno as c_int
    }
}

unsafe extern "C" fn post_send(
    qp: Qp,
    first: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the objects are live, and the arguments are the op's.
    unsafe {
        let beneath = || sends::post_send(known(&BENEATH).post_send, qp, first, bad);
        post(Call::PostSend, (*qp).context, first, bad, beneath)
    }
}

unsafe extern "C" fn post_recv(
    qp: Qp,
    first: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the objects are live, and the arguments are the op's.
    unsafe {
        let beneath = || (known(&BENEATH).post_recv)(qp, first, bad);
        post(Call::PostRecv, (*qp).context, first, bad, beneath)
    }
}

unsafe extern "C" fn post_srq_recv(
    srq: Srq,
    first: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the objects are live, and the arguments are the op's.
    unsafe {
        let beneath = || (known(&BENEATH).post_srq_recv)(srq, first, bad);
        post(Call::PostSrqRecv, (*srq).context, first, bad, beneath)
    }
}

unsafe extern "C" fn create_qp_ex(context: Context, init: *mut ibv_qp_init_attr_ex) -> Qp {
    // SAFETY: the arguments are the op's. Every QP starts with a `QpEx`, and this one is new.
    unsafe {
        if check(Call::CreateQp, context).is_err() {
            return null_mut();
        }
        let qp = (known(&BENEATH).create_qp_ex)(context, init);
        if let Some(QpEx { wr_complete: Some(slot), .. }) = qp.cast::<QpEx>().as_mut() {
            WR_COMPLETE.get_or_init(|| *slot);
            *slot = wr_complete;
        }
        qp
    }
}

unsafe extern "C" fn wr_complete(qp: *mut QpEx) -> c_int {
    // SAFETY: the QP is live, and this thread is inside its batch.
    unsafe {
        let Err(errno) = check(Call::WrComplete, (*qp).qp_base.context) else {
            return sends::wr_complete(*known(&WR_COMPLETE), qp);
        };
        if let Some(abort) = (*qp).wr_abort {
            abort(qp);
        }
        errno as c_int
    }
}

unsafe extern "C" fn poll_cq(cq: Cq, room: c_int, completions: *mut ibv_wc) -> c_int {
    // SAFETY: the arguments are the op's, which fills as many completions as it returns.
    unsafe {
        if let Err(errno) = check(Call::PollCq, (*cq).context) {
            return -(errno as c_int);
        }
        let count = (known(&BENEATH).poll_cq)(cq, room, completions);
        if array(completions, count.max(0) as usize).iter().any(|it| it.status != IBV_WC_SUCCESS) {
            note_told();
        }
        count
    }
}

unsafe extern "C" fn create_cq_ex(
    context: Context,
    init: *mut ibv_cq_init_attr_ex,
) -> *mut ibv_cq_ex {
    // SAFETY: the arguments are the op's, and no other thread knows the new CQ.
    unsafe {
        if check(Call::CreateCq, context).is_err() {
            return null_mut();
        }
        let cq = (known(&BENEATH).create_cq_ex)(context, init);
        if let Some(ibv_cq_ex { start_poll: Some(start), next_poll: Some(next), .. }) = cq.as_mut()
        {
            POLL.get_or_init(|| (*start, *next));
            *start = start_poll;
            *next = next_poll;
        }
        cq
    }
}

unsafe extern "C" fn start_poll(cq: *mut ibv_cq_ex, attr: *mut ibv_poll_cq_attr) -> c_int {
    let (start, _) = known(&POLL);
    // SAFETY: the CQ is live, and the arguments are the function's.
    unsafe {
        match check(Call::PollCq, (*cq).context) {
            Ok(()) => note_status(cq, start(cq, attr)),
            Err(errno) => errno as c_int,
        }
    }
}

unsafe extern "C" fn next_poll(cq: *mut ibv_cq_ex) -> c_int {
    let (_, next) = known(&POLL);
    // SAFETY: the CQ is live, and this thread is inside its batch.
    unsafe { note_status(cq, next(cq)) }
}

unsafe fn note_status(cq: *mut ibv_cq_ex, result: c_int) -> c_int {
    // SAFETY: the CQ is live, and after a success this thread is inside its batch.
    if result == 0 && unsafe { (*cq).status } != IBV_WC_SUCCESS {
        note_told();
    }
    result
}
