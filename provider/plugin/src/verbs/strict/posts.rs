//! Checks requests as they are posted, and holds sends back.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::sync::Arc;
use std::time::Duration;

use nix::errno::Errno;
use uhca_engine::keys::{Access, Keys, ProtectionDomain};
use uhca_engine::qp::State;
use uhca_engine::{Data, Engine, Error, Opcode, RecvRequest, SendRequest, Sge};
use uhca_hal::Memory;
use uhca_verbs::*;
use uhca_wire::Qpn;

use super::buffers::{addresses, overlap};
use super::ledger::{self, AdapterId, Ledger, Usage};
use super::report::{Subject, Verdict};
use super::send_queue::{Posted, Slot};
use super::site::Site;
use crate::verbs::context::Context;
use crate::verbs::object::{Object, check_own, control, refuse};
use crate::verbs::post::{self, each_receive, post_list, read_send};
use crate::verbs::qp::Qp;
use crate::verbs::srq::Srq;
use crate::verbs::wr;

/// A send leaves when the program next waits for a completion. One that never does is owed progress
/// all the same, and gets it after this time.
const HOLD: Duration = Duration::from_micros(200);

/// One call that posts requests.
struct Call<'a> {
    keys: &'a Keys,
    site: Site,
}

impl Call<'_> {
    /// # Safety
    /// `context` must stay open during the call.
    unsafe fn new(context: *mut ibv_context) -> Result<Self, Errno> {
        // SAFETY: the caller promises an open context.
        let owned = unsafe { Context::without_reopening(context) }.owned();
        Ok(Self { keys: &owned.map_err(|_| Errno::EIO)?.adapter.keys, site: Site::here() })
    }

    /// Gives the index and the memory of each entry that is not empty.
    fn check_entries(
        &self,
        ledger: &Ledger,
        (subject, pd): (&Arc<Subject>, ProtectionDomain),
        request: std::fmt::Arguments,
        sges: &[Sge],
        needs: Access,
    ) -> Verdict<Vec<(usize, Memory<'static>)>> {
        let mut found = Vec::new();
        for (index, sge) in sges.iter().enumerate().filter(|(_, sge)| sge.len > 0) {
            let check = |request: std::fmt::Arguments| {
                let adapter = AdapterId::of(self.keys);
                let posted_at = Some(self.site);
                let usage = Usage { subject, adapter, key: sge.lkey, request, posted_at };
                let memory = self.keys.check_entry(pd, sge, needs);
                let memory = memory.map_err(|cause| ledger.denial(&usage, &cause))?;
                ledger.check_pages(&usage, memory).map(|()| memory)
            };
            found.push((index, check(format_args!("{request}, entry {index}"))?));
        }
        Ok(found)
    }

    fn check_receive(&self, object: usize, pd: ProtectionDomain, request: &RecvRequest) {
        ledger::with(|ledger| {
            let Some(subject) = ledger.objects.get(&object) else { return Ok(()) };
            let RecvRequest { id, sges } = request;
            let check = |name: std::fmt::Arguments| {
                self.check_entries(ledger, (subject, pd), name, sges, Access::LOCAL_WRITE)
            };
            check(format_args!("request {id:#x} (receive)")).map(drop)
        });
    }

    fn posted(&self, qp: &Arc<Subject>, request: &SendRequest, signal_all: bool) -> Posted {
        let &SendRequest { id, opcode, signalled, .. } = request;
        Posted {
            qp: qp.clone(),
            id,
            opcode,
            is_signalled: signalled || signal_all,
            site: self.site,
        }
    }

    fn check_room(&self, engine: &Engine, qp: Qpn, requests: &[SendRequest]) -> Result<(), Error> {
        let Some(first) = requests.first() else { return Ok(()) };
        if is_flushing(engine, qp)? {
            return Ok(());
        }
        ledger::with(|ledger| match ledger.send_queues.get(&(AdapterId::of(self.keys), qp)) {
            Some(queue) => queue.check_room(&self.posted(&queue.qp, first, false), requests.len()),
            None => Ok(Ok(())),
        })
    }

    /// Gives a slot to a request that the engine has taken, and watches its buffers.
    fn enter(&self, engine: &Engine, qp: Qpn, request: &SendRequest) -> Result<(), Error> {
        if is_flushing(engine, qp)? {
            return Ok(());
        }
        let init = engine.qp(qp)?.init();
        let qp = (AdapterId::of(self.keys), qp);
        let sges = match (&request.data, request.opcode) {
            (Data::Inline(_), _) | (_, Opcode::Bind(_) | Opcode::Invalidate(_)) => &[][..],
            (Data::Sges(sges), _) => sges,
        };
        let scatters = request.opcode.scatters();
        let needs = if scatters { Access::LOCAL_WRITE } else { Access::empty() };
        ledger::with(|ledger| {
            let Some(queue) = ledger.send_queues.get(&qp) else { return Ok(()) };
            let shard = queue.shard;
            let posted = Arc::new(self.posted(&queue.qp, request, init.signal_all));
            let owner = (&posted.qp, init.pd);
            let entries =
                self.check_entries(ledger, owner, format_args!("{posted}"), sges, needs)?;
            let mut buffers = Vec::new();
            for (index, memory) in entries.into_iter().filter(|_| !scatters) {
                // This thread has its own shard's lock, but another may be in the middle of a write.
                let mut others = ledger.writes.iter().filter(|(other, _)| **other != shard);
                if !others.any(|(_, write)| overlap(&write.addresses, &addresses(&memory))) {
                    buffers.extend(ledger.buffers.watch(&posted, index, memory));
                }
            }
            ledger
                .send_queues
                .entry(qp)
                .and_modify(|it| it.push(Slot { request: posted, buffers }));
            Ok(())
        });
        Ok(())
    }

    fn post_send(&self, engine: &mut Engine, qp: Qpn, request: SendRequest) -> Result<(), Error> {
        engine.post_send(qp, request.clone())?;
        self.enter(engine, qp, &request)
    }
}

/// A QP that has failed flushes its requests without a look at them.
fn is_flushing(engine: &Engine, qp: Qpn) -> Result<bool, Error> {
    Ok(matches!(engine.qp(qp)?.attributes().state, State::Sqe | State::Error))
}

/// As [`Qp::with_engine`], but nothing is sent yet.
fn hold_back(qp: &Qp, post: impl FnOnce(&mut Engine) -> Result<(), Error>) -> Result<(), Errno> {
    let mut endpoint = qp.handle.shard.endpoint()?;
    let result = post(&mut endpoint.engine);
    endpoint.transmit_within(HOLD);
    result.map_err(refuse)
}

pub unsafe extern "C" fn post_send(
    raw: *mut ibv_qp,
    first: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the program passes a live QP and a valid list.
    unsafe {
        let qp = Qp::of(raw);
        let number = qp.handle.number;
        post_list(first, bad, |cursor| {
            let call = Call::new((*raw).context)?;
            hold_back(qp, |engine| {
                while !cursor.is_null() {
                    let request = read_send(*cursor, qp.qp_type)?;
                    call.check_room(engine, number, std::slice::from_ref(&request))?;
                    call.post_send(engine, number, request)?;
                    *cursor = (**cursor).next;
                }
                Ok(())
            })
        })
    }
}

pub unsafe extern "C" fn wr_complete(raw: *mut QpEx) -> c_int {
    // SAFETY: the QP is live, and this thread is inside its batch.
    unsafe {
        wr::complete_with(raw, |qp, error, requests| {
            let call = Call::new((*raw).qp_base.context)?;
            let number = qp.handle.number;
            hold_back(qp, |engine| {
                error.map_or(Ok(()), Err)?;
                call.check_room(engine, number, requests)?;
                wr::prepare_batch(engine, number, requests)?;
                requests.drain(..).try_for_each(|request| call.post_send(engine, number, request))
            })
        })
    }
}

pub unsafe extern "C" fn bind_mw(
    raw: *mut ibv_qp,
    window: *mut ibv_mw,
    bind: *mut ibv_mw_bind,
) -> c_int {
    // SAFETY: the program passes a live QP, a live window of type 1, and its request.
    control(|| unsafe {
        let qp = Qp::of(raw);
        let number = qp.handle.number;
        let call = Call::new((*raw).context)?;
        let (request, rkey) = post::read_bind(window, &*bind).map_err(refuse)?;
        hold_back(qp, |engine| {
            call.check_room(engine, number, std::slice::from_ref(&request))?;
            call.post_send(engine, number, request)
        })?;
        (*window).rkey = rkey;
        Ok(())
    })
}

pub unsafe extern "C" fn post_recv(
    raw: *mut ibv_qp,
    first: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the program passes a live QP and a valid list.
    unsafe {
        let handle = &Qp::of(raw).handle;
        post_list(first, bad, |cursor| {
            let call = Call::new((*raw).context)?;
            let engine = &mut handle.shard.endpoint()?.engine;
            let post = |request: RecvRequest| {
                engine.post_recv(handle.number, request.clone())?;
                let qp = engine.qp(handle.number)?;
                if qp.attributes().state != State::Error {
                    call.check_receive(raw.addr(), qp.init().pd, &request);
                }
                Ok(())
            };
            each_receive(cursor, post).map_err(refuse)
        })
    }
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
            let call = Call::new((*raw).context)?;
            let post = |request| {
                // Once it is posted, another thread may complete it and free its buffer.
                call.check_receive(raw.addr(), srq.queue.pd, &request);
                srq.queue.post(request)
            };
            each_receive(cursor, post).map_err(refuse)
        })
    }
}
