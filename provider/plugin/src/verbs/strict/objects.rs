//! Follows QPs, CQs and SRQs from their creation to their end.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::sync::Arc;
use std::time::Duration;

use uhca_engine::CompletionOpcode;
use uhca_verbs::*;
use uhca_wire::Qpn;

use super::ledger::{self, AdapterId};
use super::regions::adapter_of;
use super::report::{Misuse, Subject};
use super::send_queue::SendQueue;
use super::site::Site;
use super::{accesses, polls, posts};
use crate::process::sanitizers::unobserved;
use crate::verbs::context::{self, Context};
use crate::verbs::cq::{self, Cq};
use crate::verbs::object::AckLimit;
use crate::verbs::qp::{self, Qp};
use crate::verbs::{cq_ex, qp_attr, qp_create, srq, xrc};

pub const UNACKNOWLEDGED: &str = "an object is destroyed with events unacknowledged";

/// Another thread may be about to acknowledge the events, and has this long to do it.
pub const ACK_LIMIT: AckLimit =
    AckLimit { wait: Duration::from_secs(2), on_overdue: on_unacknowledged };

fn on_unacknowledged(object: usize, count: u32) {
    let subject = ledger::note(|ledger| ledger.objects.get(&object).cloned());
    // Only an object that a forked child has inherited is not in the ledger.
    let Some(subject) = subject else { return };
    let detail = format!(
        ": {count} read and not acknowledged after {:?}, so the call would never return",
        ACK_LIMIT.wait
    );
    Misuse::new(UNACKNOWLEDGED, &subject, detail)
        .at("destroyed", Site::here())
        .at("created", subject.made_at)
        .end_program()
}

/// # Safety
/// `context` must be open.
unsafe fn enter<T>(context: *mut ibv_context, object: *mut T, name: String) -> Arc<Subject> {
    // SAFETY: the caller promises an open context.
    let subject = unobserved(|| unsafe { Subject::new(context, name) });
    ledger::note(|ledger| ledger.objects.insert(object.addr(), subject.clone()));
    subject
}

/// Runs `destroy`, and gives its status and, if it has succeeded, what the object was.
fn leave<T>(object: *mut T, destroy: impl FnOnce() -> c_int) -> (c_int, Option<Arc<Subject>>) {
    let address = object.addr();
    let subject = ledger::note(|ledger| ledger.objects.get(&address).cloned());
    let status = destroy();
    let Some(subject) = subject.filter(|_| status == 0) else { return (status, None) };
    ledger::note(|ledger| {
        // Another thread's new object may have the address by now.
        if ledger.objects.get(&address).is_some_and(|it| Arc::ptr_eq(it, &subject)) {
            ledger.objects.remove(&address);
        }
    });
    (status, Some(subject))
}

fn on_overrun(cq: &Arc<Subject>, qp: (AdapterId, Qpn), id: u64, opcode: CompletionOpcode) {
    let is_receive = matches!(opcode, CompletionOpcode::Receive | CompletionOpcode::ReceiveWrite);
    let kind = if is_receive { "receive" } else { "send" };
    let detail = format!(
        ": it is full, and {kind} request {id:#x} of QP {} completes; poll it sooner, or make it \
         larger",
        qp.1
    );
    ledger::with(|ledger| {
        let queue = ledger.send_queues.get(&qp).filter(|_| !is_receive);
        Err(Misuse::new("a CQ overran", cq, detail)
            .at("posted", queue.and_then(|queue| queue.find(id)).map(|request| request.site))
            .at("CQ created", cq.made_at))
    })
}

/// # Safety
/// `raw` must be null, or a new CQ of the open `context`.
unsafe fn enter_cq(context: *mut ibv_context, raw: *mut ibv_cq) {
    // SAFETY: the caller promises a new CQ of an open context, if it is not null.
    unsafe {
        let Some(adapter) = adapter_of(context).filter(|_| !raw.is_null()) else { return };
        let cq = enter(context, raw, format!("CQ {}", (*raw).handle));
        let action = move |qp, id, opcode| on_overrun(&cq, (adapter, qp), id, opcode);
        Cq::of(raw).queue.on_overrun(Box::new(action));
    }
}

pub unsafe extern "C" fn create_cq(
    context: *mut ibv_context,
    entries: c_int,
    channel: *mut ibv_comp_channel,
    vector: c_int,
) -> *mut ibv_cq {
    // SAFETY: the arguments are libibverbs' own.
    unsafe {
        let raw = cq::create_cq(context, entries, channel, vector);
        enter_cq(context, raw);
        raw
    }
}

pub unsafe extern "C" fn create_cq_ex(
    context: *mut ibv_context,
    attr: *mut ibv_cq_init_attr_ex,
) -> *mut ibv_cq_ex {
    // SAFETY: the arguments are libibverbs' own, and nobody else knows the new CQ.
    unsafe {
        let raw = cq_ex::create_cq_ex(context, attr);
        enter_cq(context, raw.cast());
        if !raw.is_null() {
            (*raw).start_poll = Some(polls::start_poll);
            (*raw).next_poll = Some(polls::next_poll);
        }
        raw
    }
}

pub unsafe extern "C" fn destroy_cq(raw: *mut ibv_cq) -> c_int {
    // SAFETY: the argument is libibverbs' own.
    leave(raw, || unsafe { cq::destroy_cq(raw) }).0
}

/// # Safety
/// `raw` must be a new QP, whose send queue has `capacity` slots.
unsafe fn enter_qp(raw: *mut ibv_qp, capacity: u32) {
    // SAFETY: the caller promises a new QP, whose context is open.
    let (context, handle) = unsafe { ((*raw).context, Qp::of(raw).handle) };
    // SAFETY: that context is open.
    let Ok(owned) = unsafe { Context::without_reopening(context) }.owned() else { return };
    accesses::observe(&owned.adapter.keys);
    // SAFETY: that context is open.
    let subject = unsafe { enter(context, raw, format!("QP {}", handle.number)) };
    // An XRC receive QP may write from any shard, so it counts as one of its own.
    let shard = if handle.is_replica {
        handle.number.get() as usize
    } else {
        std::ptr::from_ref(handle.shard).addr()
    };
    let queue = SendQueue::new(subject, shard, capacity as usize);
    let qp = (AdapterId::of(&owned.adapter.keys), handle.number);
    ledger::note(|ledger| drop(ledger.send_queues.insert(qp, queue)));
}

pub unsafe extern "C" fn create_qp(pd: *mut ibv_pd, attr: *mut ibv_qp_init_attr) -> *mut ibv_qp {
    // SAFETY: the arguments are libibverbs' own, and the call writes the true capacity back.
    unsafe {
        let raw = qp_create::create_qp(pd, attr);
        if !raw.is_null() {
            enter_qp(raw, (*attr).cap.max_send_wr);
        }
        raw
    }
}

pub unsafe extern "C" fn create_qp_ex(
    context: *mut ibv_context,
    attr: *mut ibv_qp_init_attr_ex,
) -> *mut ibv_qp {
    // SAFETY: as in `create_qp`. Every QP has the room of an extended one, and nobody knows it yet.
    unsafe {
        let raw = qp_create::create_qp_ex(context, attr);
        if !raw.is_null() {
            enter_qp(raw, (*attr).cap.max_send_wr);
            if let Some(complete) = &mut (*raw.cast::<QpEx>()).wr_complete {
                *complete = posts::wr_complete;
            }
        }
        raw
    }
}

pub unsafe extern "C" fn open_qp(
    context: *mut ibv_context,
    attr: *mut ibv_qp_open_attr,
) -> *mut ibv_qp {
    // SAFETY: the arguments are the program's own.
    unsafe {
        let raw = xrc::open_qp(context, attr);
        if !raw.is_null() {
            enter_qp(raw, 0);
        }
        raw
    }
}

/// # Safety
/// `raw` must be a live QP of an open context.
unsafe fn id_of(raw: *mut ibv_qp) -> Option<(AdapterId, Qpn)> {
    // SAFETY: the caller promises a live QP of an open context.
    unsafe { Some((adapter_of((*raw).context)?, Qp::of(raw).handle.number)) }
}

pub unsafe extern "C" fn modify_qp(raw: *mut ibv_qp, attr: *mut ibv_qp_attr, mask: c_int) -> c_int {
    // SAFETY: libibverbs passes a live QP of an open context, and the attributes that `mask` names.
    unsafe {
        let status = qp_attr::modify_qp(raw, attr, mask);
        if status == 0
            && mask as u32 & uhca_engine::qp::Mask::STATE.bits() != 0
            && matches!((*attr).qp_state, IBV_QPS_RESET | IBV_QPS_ERR)
            && let Some(qp) = id_of(raw)
        {
            ledger::note(|ledger| ledger.clear_send_queue(qp));
        }
        status
    }
}

pub unsafe extern "C" fn destroy_qp(raw: *mut ibv_qp) -> c_int {
    // SAFETY: libibverbs passes a live QP of an open context.
    let qp = unsafe { id_of(raw) };
    // SAFETY: the argument is libibverbs' own.
    let (status, subject) = leave(raw, || unsafe { qp::destroy_qp(raw) });
    if let Some((qp, subject)) = qp.zip(subject) {
        ledger::note(|ledger| {
            // Another thread's new QP may have the number by now.
            if ledger.send_queues.get(&qp).is_some_and(|it| Arc::ptr_eq(&it.qp, &subject)) {
                ledger.clear_send_queue(qp);
                ledger.send_queues.remove(&qp);
            }
        });
    }
    status
}

/// # Safety
/// `raw` must be null, or a new SRQ of the open `context`.
unsafe fn enter_srq(context: *mut ibv_context, raw: *mut ibv_srq) -> *mut ibv_srq {
    if !raw.is_null() {
        // SAFETY: the caller promises a new SRQ of an open context.
        unsafe {
            enter(context, raw, format!("SRQ {}", (*raw).handle));
            // An XRC SRQ receives although its process may have no QP.
            if let Ok(owned) = Context::without_reopening(context).owned() {
                accesses::observe(&owned.adapter.keys);
            }
        }
    }
    raw
}

pub unsafe extern "C" fn create_srq(pd: *mut ibv_pd, attr: *mut ibv_srq_init_attr) -> *mut ibv_srq {
    // SAFETY: the arguments are libibverbs' own.
    unsafe { enter_srq((*pd).context, srq::create_srq(pd, attr)) }
}

pub unsafe extern "C" fn create_srq_ex(
    context: *mut ibv_context,
    attr: *mut ibv_srq_init_attr_ex,
) -> *mut ibv_srq {
    // SAFETY: the arguments are libibverbs' own.
    unsafe { enter_srq(context, srq::create_srq_ex(context, attr)) }
}

pub unsafe extern "C" fn destroy_srq(raw: *mut ibv_srq) -> c_int {
    // SAFETY: the argument is libibverbs' own.
    leave(raw, || unsafe { srq::destroy_srq(raw) }).0
}

/// Closing a context ends all its objects.
pub unsafe extern "C" fn free_context(raw: *mut ibv_context) {
    let is_its = |subject: &Subject| subject.context == raw.addr();
    ledger::note(|ledger| {
        ledger.objects.retain(|_, subject| !is_its(subject));
        for (_, mut queue) in ledger.send_queues.extract_if(|_, queue| is_its(&queue.qp)) {
            queue.clear().for_each(|buffer| ledger.buffers.forget(buffer));
        }
        for (_, region) in ledger.regions.extract_if(|_, region| is_its(&region.subject)) {
            ledger.locked -= region.locked;
        }
        if ledger.send_queues.is_empty() {
            ledger.writes.clear();
        }
    });
    // SAFETY: the argument is libibverbs' own.
    unsafe { context::free_context(raw) }
}
