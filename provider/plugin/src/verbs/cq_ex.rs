//! Extended completion queues, which are read a field at a time.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::sync::Arc;
use std::time::SystemTime;

use nix::errno::Errno;
use uhca_engine::{Clock, Completion};
use uhca_verbs::*;

use super::cq::{self, Cq, work_completion};
use super::object::{Object, control, creation, require, support};
use crate::process::boundary;
use crate::runtime;

const TIMESTAMPS: u32 =
    IBV_WC_EX_WITH_COMPLETION_TIMESTAMP | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK;
/// The device's clock is CLOCK_MONOTONIC, so it counts nanoseconds.
pub const CLOCK_KHZ: u64 = 1_000_000;

pub unsafe extern "C" fn create_cq_ex(
    context: *mut ibv_context,
    attr: *mut ibv_cq_init_attr_ex,
) -> *mut ibv_cq_ex {
    creation(|| {
        // SAFETY: libibverbs passes an open context and the program's attributes, of which the
        // later fields exist only if the mask says so.
        unsafe {
            let mask = (*attr).comp_mask;
            let fields = (*attr).wc_flags;
            require(
                mask & !(IBV_CQ_INIT_ATTR_MASK_FLAGS | IBV_CQ_INIT_ATTR_MASK_PD) == 0,
                "unknown comp_mask",
            )?;
            let flags = if mask & IBV_CQ_INIT_ATTR_MASK_FLAGS == 0 { 0 } else { (*attr).flags };
            support(
                flags & !IBV_CREATE_CQ_ATTR_SINGLE_THREADED == 0,
                "that CQ flag is not supported",
            )?;
            let known = u64::from(IBV_WC_STANDARD_FLAGS | TIMESTAMPS);
            support(fields & !known == 0, "that field of a completion is not supported")?;
            let clock =
                (fields & u64::from(TIMESTAMPS) != 0).then(|| Arc::new(runtime::now) as Clock);
            cq::create(
                context,
                (*attr).cqe,
                ((*attr).channel, (*attr).comp_vector),
                clock,
                functions(),
            )
        }
    })
}

fn functions() -> ibv_cq_ex {
    macro_rules! reader {
        ($type:ty, $field:expr) => {{
            unsafe extern "C" fn read(raw: *mut ibv_cq_ex) -> $type {
                let field: fn(&Completion) -> $type = $field;
                // SAFETY: the program calls this between `start_poll` and `end_poll`.
                unsafe { Cq::from_raw(raw).current.with(|current| field(current)) }.unwrap_or(0)
            }
            Some(read)
        }};
    }
    ibv_cq_ex {
        start_poll: Some(start_poll),
        next_poll: Some(next_poll),
        end_poll: Some(end_poll),
        read_opcode: reader!(u32, |done| done.opcode as u32),
        read_vendor_err: reader!(u32, |_| 0),
        read_byte_len: reader!(u32, |done| done.len),
        read_imm_data: reader!(u32, |done| cq::extra_word(done.extra).0),
        read_qp_num: reader!(u32, |done| done.qp.get()),
        read_src_qp: reader!(u32, |done| done.source.get()),
        read_wc_flags: reader!(u32, |done| work_completion(done).wc_flags),
        read_slid: reader!(u32, |done| work_completion(done).slid.into()),
        read_sl: reader!(u8, cq::service_level),
        read_dlid_path_bits: reader!(u8, |done| work_completion(done).dlid_path_bits),
        read_completion_ts: reader!(u64, |done| done.time),
        read_completion_wallclock_ns: reader!(u64, |done| wall_clock(done.time)),
        ..Default::default()
    }
}

fn wall_clock(time: u64) -> u64 {
    let age = (runtime::now().as_nanos() as u64).wrapping_sub(time);
    (SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64).wrapping_sub(age)
}

pub unsafe extern "C" fn start_poll(raw: *mut ibv_cq_ex, attr: *mut ibv_poll_cq_attr) -> c_int {
    // SAFETY: the program passes a live CQ, and attributes or null. A failure ends the batch.
    unsafe {
        if attr.as_ref().is_some_and(|attr| attr.comp_mask != 0) {
            return libc::EINVAL;
        }
        Cq::from_raw(raw).current.enter();
        let status = next_poll(raw);
        if status != 0 {
            end_poll(raw);
        }
        status
    }
}

pub unsafe extern "C" fn next_poll(raw: *mut ibv_cq_ex) -> c_int {
    // SAFETY: the program passes a live CQ whose batch this thread has started.
    boundary::status(|| unsafe {
        let cq = Cq::from_raw(raw);
        let found = cq.poll(1, |_, done| {
            (*raw).status = done.status as u32;
            (*raw).wr_id = done.id;
            cq.current.with(|current| *current = *done);
        })?;
        if found == 0 { Err(Errno::ENOENT) } else { Ok(()) }
    })
}

unsafe extern "C" fn end_poll(raw: *mut ibv_cq_ex) {
    // SAFETY: the program passes a live CQ whose batch this thread has started.
    drop(unsafe { Cq::from_raw(raw).current.leave() });
}

pub unsafe extern "C" fn query_rt_values(_: *mut ibv_context, values: *mut ibv_values_ex) -> c_int {
    control(|| {
        // SAFETY: libibverbs passes the program's structure.
        let values = unsafe { &mut *values };
        require(values.comp_mask & !IBV_VALUES_MASK_RAW_CLOCK == 0, "unknown comp_mask")?;
        // As on hardware, the raw count of ticks goes in one field.
        values.raw_clock.tv_sec = 0;
        values.raw_clock.tv_nsec = runtime::now().as_nanos() as _;
        Ok(())
    })
}
