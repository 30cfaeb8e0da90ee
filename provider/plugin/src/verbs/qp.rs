//! A queue pair, and its end.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::sync::{Mutex, Weak};

use nix::errno::Errno;
use uhca_engine::qp::{Capacity, Change};
use uhca_engine::{Engine, Error, SendRequest};
use uhca_verbs::*;
use uhca_wire::QpType;

use super::batch_lock::BatchLock;
use super::context::Context;
use super::object::{Object, Users, control, refuse, refuse_qp, retire_events};
use super::qp_addresses::Addresses;
use crate::runtime::QpHandle;
use crate::runtime::xrc::OpenDomain;

/// The requests between `ibv_wr_start` and `ibv_wr_complete`.
#[derive(Default)]
pub struct Batch {
    pub requests: Vec<SendRequest>,
    /// The first thing that went wrong, which `wr_complete` reports.
    pub error: Option<Error>,
}

pub struct Qp {
    pub handle: QpHandle,
    /// Only an XRC receive QP has one, which its context owns.
    pub xrc_domain: Weak<OpenDomain>,
    pub qp_type: QpType,
    pub addresses: Mutex<Addresses>,
    pub batch: BatchLock<Batch>,
    pub _uses: Vec<Users>,
}

impl Object for Qp {
    type Public = QpEx;
}

impl Qp {
    /// # Safety
    /// `raw` must be a QP of this provider that lives for `'a`.
    #[inline]
    pub unsafe fn of<'a>(raw: *mut ibv_qp) -> &'a Self {
        // SAFETY: the caller promises a QP of this provider that lives for `'a`.
        unsafe { Self::from_raw(raw.cast()) }
    }

    pub fn modify(&self, change: Change) -> Result<(), Errno> {
        match self.xrc_domain.upgrade() {
            Some(domain) => domain.modify_qp(&self.handle, change),
            None => self.handle.modify(change),
        }
        .map_err(refuse_qp)
    }

    #[inline(always)]
    pub fn post_one(&self, request: &mut SendRequest) -> Result<(), Errno> {
        self.handle.shard.post_one(self.handle.number, request)?.map_err(refuse)
    }

    #[inline(always)]
    pub fn with_engine<T>(
        &self,
        action: impl FnOnce(&mut Engine) -> Result<T, Error>,
    ) -> Result<T, Errno> {
        self.handle.shard.post(action)?.map_err(refuse)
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

pub unsafe extern "C" fn destroy_qp(raw: *mut ibv_qp) -> c_int {
    control(|| {
        // SAFETY: libibverbs passes a live QP of an open context, which the program gives up.
        unsafe {
            let context = Context::without_reopening((*raw).context);
            let qp = Qp::of(raw);
            if !qp.handle.shard.is_inherited() {
                let owned = context.owned()?;
                if qp.handle.is_replica {
                    owned.close_receive_qp(raw.addr() as u64, qp.handle.number);
                } else {
                    owned.destroy_qp(&qp.handle).map_err(refuse_qp)?;
                }
            }
            let mutex = &raw mut (*raw).mutex;
            let cond = &raw mut (*raw).cond;
            retire_events(raw, &context.events, mutex, cond, &raw const (*raw).events_completed);
            Qp::free(raw.cast());
        }
        Ok(())
    })
}
