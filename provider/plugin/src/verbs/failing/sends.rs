//! Counts send requests, and has the chosen ones end in error.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::sync::atomic::Ordering;

use uhca_control::failure::{Effect, SendStatus};
use uhca_engine::Status;
use uhca_verbs::*;

use super::plan::Plan;
use crate::process::fork::lock;
use crate::verbs::context::Context;
use crate::verbs::injected;
use crate::verbs::qp::Qp;

pub type PostSend =
    unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int;
pub type WrComplete = unsafe extern "C" fn(*mut QpEx) -> c_int;

/// What a post has returned, and how many of its requests the send queue has taken.
struct Posted {
    result: c_int,
    taken: usize,
}

/// Has `post` post `len` requests, of which it is told which one fails. Only one can, since the
/// rest are flushed. A request that is refused does not count. A status that only RC can have
/// waits for a request on an RC QP.
///
/// # Safety
/// `qp` must be live.
unsafe fn count(
    qp: *mut ibv_qp,
    len: usize,
    post: impl FnOnce(Option<(usize, Status)>) -> Posted,
) -> c_int {
    let Some(plan) = Plan::own() else { return post(None).result };
    // SAFETY: the caller promises a live QP, and these fields never change.
    let (context, number, is_rc) = unsafe {
        ((*qp).context, (*qp).qp_num, matches!((*qp).qp_type, IBV_QPT_RC | IBV_QPT_XRC_SEND))
    };
    let default = if is_rc { SendStatus::RETRY_EXC_ERR } else { SendStatus::LOC_QP_OP_ERR };
    let mut pending = lock(&plan.pending);
    let before = plan.record.send_requests.load(Ordering::Relaxed);
    let due = pending.iter().enumerate().filter_map(|(place, failure)| {
        let Effect::Completion(status) = failure.effect else { return None };
        let status = status.unwrap_or(default);
        let index = (failure.nth - 1).saturating_sub(before) as usize;
        (index < len && (is_rc || !status.needs_rc)).then_some((place, index, status))
    });
    let due = due.min_by_key(|(_, index, _)| *index);
    let target = due.and_then(|(_, index, status)| Some((index, injected::status(status.number)?)));
    let Posted { result, taken } = post(target);
    plan.record.send_requests.fetch_add(taken as u64, Ordering::Relaxed);
    if let Some((place, index, status)) = due.filter(|(_, index, _)| *index < taken) {
        let met = pending.remove(place);
        drop(pending);
        let nth = before + index as u64 + 1;
        let what = format!("send request {nth}, on QP {number}, ends with {}", status.name);
        // SAFETY: the context of a live QP is open.
        plan.report(met, &unsafe { Context::without_reopening(context) }.device.name, &what);
    }
    result
}

/// # Safety
/// As for `ibv_post_send`.
pub unsafe fn post_send(
    beneath: PostSend,
    qp: *mut ibv_qp,
    first: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the caller promises a live QP and a valid list. The list may be shared with other
    // threads, so the mark goes on a copy.
    unsafe {
        let list = || {
            let next = |wr: &*mut ibv_send_wr| (!wr.is_null()).then(|| (**wr).next);
            // No send queue takes more, and a list may be a circle.
            let most = uhca_engine::limits::MAX_QP_WR as usize + 1;
            std::iter::successors(Some(first), next).take_while(|wr| !wr.is_null()).take(most)
        };
        let len = list().count();
        count(qp, len, |target| {
            let mut copies = Vec::new();
            if let Some((index, status)) = target {
                copies.extend(list().take(index + 1).map(|wr| wr.read()));
                copies[index].send_flags |= injected::mark(status);
            }
            let start = copies.as_mut_ptr();
            for index in 1..copies.len() {
                (*start.add(index - 1)).next = start.add(index);
            }
            let mut refused = std::ptr::null_mut();
            let result = beneath(qp, if copies.is_empty() { first } else { start }, &mut refused);
            if result == 0 {
                return Posted { result, taken: len };
            }
            let is_refused = |(index, wr): &(usize, *mut ibv_send_wr)| {
                refused == if *index < copies.len() { start.add(*index) } else { *wr }
            };
            let (taken, original) = list().enumerate().find(is_refused).unwrap_or((0, first));
            if !bad.is_null() {
                bad.write(original);
            }
            Posted { result, taken }
        })
    }
}

/// # Safety
/// As for `ibv_wr_complete`.
pub unsafe fn wr_complete(beneath: WrComplete, qp: *mut QpEx) -> c_int {
    // SAFETY: the caller promises a live QP, whose batch this thread is inside.
    unsafe {
        let batch = &Qp::of(qp.cast()).batch;
        let len = batch.with(|batch| batch.requests.len()).unwrap_or(0);
        count(qp.cast(), len, |target| {
            if let Some((index, status)) = target {
                batch.with(|batch| batch.requests[index].injected = Some(status));
            }
            let result = beneath(qp);
            Posted { result, taken: if result == 0 { len } else { 0 } }
        })
    }
}
