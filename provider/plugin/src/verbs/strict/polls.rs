//! Frees slots and buffers as the program polls their completions.

#![allow(unsafe_code)]

use std::ffi::c_int;

use uhca_verbs::*;
use uhca_wire::Qpn;

use super::ledger::{self, AdapterId, Ledger};
use super::regions::adapter_of;
use super::report::Verdict;
use crate::verbs::cq::{self, Cq, work_completion};
use crate::verbs::cq_ex;
use crate::verbs::object::{Object, array};

fn on_completion(ledger: &mut Ledger, adapter: AdapterId, done: &ibv_wc) -> Verdict {
    let qp = (adapter, Qpn::new(done.qp_num));
    let is_receive = done.opcode & IBV_WC_RECV != 0;
    // All that the QP still has is flushed.
    if done.status != IBV_WC_SUCCESS {
        ledger.clear_send_queue(qp);
        return Ok(());
    }
    if is_receive {
        return ledger.buffers.release_sent();
    }
    let Some(queue) = ledger.send_queues.get_mut(&qp) else { return Ok(()) };
    for slot in queue.retire(done.wr_id) {
        slot.buffers.into_iter().try_for_each(|buffer| ledger.buffers.release(buffer))?;
        if slot.request.opcode.scatters() {
            ledger.buffers.release_sent()?;
        }
    }
    Ok(())
}

/// # Safety
/// `context` must be open.
unsafe fn on_polled(context: *mut ibv_context, completions: &[ibv_wc]) {
    // SAFETY: the caller promises an open context.
    let Some(adapter) = (unsafe { adapter_of(context) }) else { return };
    ledger::with(|it| completions.iter().try_for_each(|done| on_completion(it, adapter, done)));
}

pub unsafe extern "C" fn poll_cq(raw: *mut ibv_cq, most: c_int, out: *mut ibv_wc) -> c_int {
    // SAFETY: the program passes a live CQ, and room for `most` completions, of which `count` are set.
    unsafe {
        let count = cq::poll_cq(raw, most, out);
        if count > 0 {
            on_polled((*raw).context, array(out, count as usize));
        }
        count
    }
}

/// # Safety
/// `status` must be that of this thread's poll of `raw`.
unsafe fn after_step(raw: *mut ibv_cq_ex, status: c_int) -> c_int {
    // SAFETY: after a poll that has succeeded, this thread is inside the batch of a live CQ.
    unsafe {
        if status == 0
            && let Some(done) = Cq::from_raw(raw).current.with(|it| work_completion(it))
        {
            on_polled((*raw).context, &[done]);
        }
    }
    status
}

pub unsafe extern "C" fn start_poll(raw: *mut ibv_cq_ex, attr: *mut ibv_poll_cq_attr) -> c_int {
    // SAFETY: the arguments are the program's own.
    unsafe { after_step(raw, cq_ex::start_poll(raw, attr)) }
}

pub unsafe extern "C" fn next_poll(raw: *mut ibv_cq_ex) -> c_int {
    // SAFETY: the argument is the program's own.
    unsafe { after_step(raw, cq_ex::next_poll(raw)) }
}
