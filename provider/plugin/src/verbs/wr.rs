//! The `ibv_wr_*` interface: requests are built a call at a time, and posted all or none.
//!
//! Every function here is called by a thread that is between `wr_start` and the end of its batch,
//! with a live QP and valid arguments. That is the promise behind each unsafe block.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};

use nix::errno::Errno;
use uhca_engine::keys::WindowType;
use uhca_engine::{Data, Destination, Engine, Error, Opcode, Remote, SendRequest, SgeList, limits};
use uhca_sys::heap;
use uhca_verbs::*;
use uhca_wire::{AtomicOp, Extra, Feth, Path, QpType, Qpn};

use super::object::{Object, array};
use super::post::{inline_data, send_request, sge_list};
use super::qp::{Batch, Qp};
use super::{ah, mw};
use crate::process::boundary;
use crate::verbs::library::Libibverbs;

/// The operations that a QP of this type can be asked for at its creation.
pub fn operations(qp_type: QpType, library: &Libibverbs) -> u64 {
    let datagram = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;
    let connected = datagram
        | IBV_QP_EX_WITH_RDMA_WRITE
        | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM
        | IBV_QP_EX_WITH_LOCAL_INV
        | IBV_QP_EX_WITH_BIND_MW;
    let reliable = connected
        | IBV_QP_EX_WITH_RDMA_READ
        | IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP
        | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD
        | IBV_QP_EX_WITH_SEND_WITH_INV
        | if library.qp_ex.has_atomic_write() { IBV_QP_EX_WITH_ATOMIC_WRITE } else { 0 }
        | if library.qp_ex.has_flush() { IBV_QP_EX_WITH_FLUSH } else { 0 };
    u64::from(match qp_type {
        QpType::Ud => datagram,
        QpType::Uc => connected,
        QpType::Rc | QpType::XrcSend => reliable,
        QpType::XrcRecv => 0,
    })
}

/// The public part of an extended QP, but for its base.
pub fn functions(library: &Libibverbs) -> QpEx {
    let mut public = QpEx {
        wr_start: Some(start),
        wr_complete: Some(complete),
        wr_abort: Some(abort),
        wr_send: Some(send),
        wr_send_imm: Some(send_imm),
        wr_send_inv: Some(send_inv),
        wr_rdma_write: Some(write),
        wr_rdma_write_imm: Some(write_imm),
        wr_rdma_read: Some(read),
        wr_atomic_cmp_swp: Some(compare_swap),
        wr_atomic_fetch_add: Some(fetch_add),
        wr_bind_mw: Some(bind),
        wr_local_inv: Some(invalidate),
        wr_set_ud_addr: Some(set_destination),
        wr_set_xrc_srqn: Some(set_srqn),
        wr_set_sge: Some(set_sge),
        wr_set_sge_list: Some(set_sge_list),
        wr_set_inline_data: Some(set_inline),
        wr_set_inline_data_list: Some(set_inline_list),
        ..Default::default()
    };
    public.extend(library.qp_ex, Some(atomic_write), Some(flush));
    public
}

#[inline(always)]
unsafe fn edit(raw: *mut QpEx, change: impl FnOnce(&mut Vec<SendRequest>) -> Result<(), Error>) {
    let apply = |batch: &mut Batch| {
        if batch.error.is_none() {
            batch.error = change(&mut batch.requests).err();
        }
    };
    // SAFETY: the QP is live, and this thread is inside its batch.
    unsafe { Qp::from_raw(raw).batch.with(apply) };
}

/// Adds a request with the id and flags that the program has put in the QP.
#[inline(always)]
unsafe fn add(raw: *mut QpEx, opcode: Result<Opcode, Error>) {
    // SAFETY: the QP is live, and this thread is inside its batch.
    unsafe {
        edit(raw, |requests| {
            if requests.len() == requests.capacity() {
                heap::grow(|| requests.try_reserve(1))?;
            }
            requests.push(send_request(
                (*raw).wr_id,
                (*raw).wr_flags,
                opcode?,
                Data::Sges(SgeList::new()),
            )?);
            Ok(())
        });
    }
}

#[inline(always)]
unsafe fn edit_last(raw: *mut QpEx, change: impl FnOnce(&mut SendRequest) -> Result<(), Error>) {
    const EMPTY: Error = Error::Invalid("a setter was called before any operation");
    // SAFETY: the QP is live, and this thread is inside its batch.
    unsafe { edit(raw, |requests| change(requests.last_mut().ok_or(EMPTY)?)) }
}

#[inline(always)]
unsafe fn set_data(raw: *mut QpEx, data: Result<Data, Error>) {
    // SAFETY: the QP is live, and this thread is inside its batch.
    unsafe { edit_last(raw, |request| data.map(|data| request.data = data)) }
}

#[inline(always)]
unsafe fn add_send(raw: *mut QpEx, immediate: Option<u32>) {
    let to = Destination { path: Path::default(), qpn: Qpn::default(), qkey: 0 };
    // SAFETY: the QP is live, and this thread is inside its batch.
    unsafe {
        let opcode = match Qp::from_raw(raw).qp_type {
            QpType::Ud => Opcode::Datagram { to, immediate },
            _ => Opcode::Send(immediate.map_or(Extra::None, Extra::Immediate)),
        };
        add(raw, Ok(opcode));
    }
}

macro_rules! entry_points {
    ($(fn $name:ident($raw:ident $(, $argument:ident: $type:ty)*) $body:block)*) => {$(
        unsafe extern "C" fn $name($raw: *mut QpEx $(, $argument: $type)*) {
            // SAFETY: the QP is live, and this thread is inside its batch.
            unsafe { $body }
        }
    )*};
}

entry_points! {
    fn start(raw) {
        Qp::from_raw(raw).batch.enter();
    }
    fn abort(raw) {
        if let Some(mut batch) = Qp::from_raw(raw).batch.leave() {
            *batch = Batch::default();
        }
    }
    fn send(raw) {
        add_send(raw, None);
    }
    fn send_imm(raw, immediate: u32) {
        add_send(raw, Some(u32::from_be(immediate)));
    }
    fn send_inv(raw, rkey: u32) {
        add(raw, Ok(Opcode::Send(Extra::Invalidate(rkey))));
    }
    fn write(raw, rkey: u32, address: u64) {
        add(raw, Ok(Opcode::Write { to: Remote { address, rkey }, immediate: None }));
    }
    fn write_imm(raw, rkey: u32, address: u64, immediate: u32) {
        let immediate = Some(u32::from_be(immediate));
        add(raw, Ok(Opcode::Write { to: Remote { address, rkey }, immediate }));
    }
    fn read(raw, rkey: u32, address: u64) {
        add(raw, Ok(Opcode::Read(Remote { address, rkey })));
    }
    fn compare_swap(raw, rkey: u32, address: u64, compare: u64, swap: u64) {
        let op = AtomicOp::CompareSwap { compare, swap };
        add(raw, Ok(Opcode::Atomic(Remote { address, rkey }, op)));
    }
    fn fetch_add(raw, rkey: u32, address: u64, addend: u64) {
        add(raw, Ok(Opcode::Atomic(Remote { address, rkey }, AtomicOp::FetchAdd(addend))));
    }
    fn atomic_write(raw, rkey: u32, address: u64, bytes: *const c_void) {
        add(raw, Ok(Opcode::AtomicWrite(Remote { address, rkey })));
        set_inline(raw, bytes.cast_mut(), 8);
    }
    fn flush(raw, rkey: u32, address: u64, len: usize, placement: u8, selectivity: u8) {
        let len = if selectivity == Feth::REGION { Ok(0) } else { u32::try_from(len) };
        let len = len.map_err(|_| Error::Invalid("the range of a flush is too long"));
        let feth = Feth { placement, selectivity };
        add(raw, len.map(|len| Opcode::Flush { of: Remote { address, rkey }, len, feth }));
    }
    fn bind(raw, window: *mut ibv_mw, rkey: u32, info: *const ibv_mw_bind_info) {
        add(raw, mw::bind(window, rkey, &*info, WindowType::Two));
    }
    fn invalidate(raw, rkey: u32) {
        add(raw, Ok(Opcode::Invalidate(rkey)));
    }
    fn set_destination(raw, handle: *mut ibv_ah, qpn: u32, qkey: u32) {
        edit_last(raw, |request| match &mut request.opcode {
            Opcode::Datagram { to, .. } => ah::destination(handle, qpn, qkey).map(|new| *to = new),
            _ => Err(Error::Invalid("only a UD QP takes an address")),
        });
    }
    fn set_srqn(raw, srqn: u32) {
        let is_xrc = Qp::from_raw(raw).qp_type == QpType::XrcSend;
        edit_last(raw, |request| {
            request.srqn = Qpn::new(srqn);
            Error::check(is_xrc, "only an XRC send QP takes an SRQ's number")
        });
    }

    fn set_sge(raw, lkey: u32, addr: u64, length: u32) {
        set_data(raw, sge_list(&[ibv_sge { addr, length, lkey }]).map(Data::Sges));
    }
    fn set_sge_list(raw, count: usize, entries: *const ibv_sge) {
        let fits = Error::check(count <= limits::MAX_SGE as usize, "more entries than max_sge");
        set_data(raw, fits.and_then(|()| sge_list(array(entries, count))).map(Data::Sges));
    }
    fn set_inline(raw, addr: *mut c_void, length: usize) {
        set_inline_list(raw, 1, &ibv_data_buf { addr, length });
    }
    fn set_inline_list(raw, count: usize, buffers: *const ibv_data_buf) {
        let buffers = array(buffers, count).iter();
        set_data(raw, inline_data(buffers.map(|it| (it.addr.expose_provenance(), it.length))));
    }
}

/// Ends the batch, and hands `post` its requests, or the first thing that went wrong with them.
///
/// # Safety
/// The QP must be live, and this thread inside its batch.
#[inline(always)]
pub unsafe fn complete_with(
    raw: *mut QpEx,
    post: impl FnOnce(&Qp, Option<Error>, &mut Vec<SendRequest>) -> Result<(), Errno>,
) -> c_int {
    boundary::status(|| {
        // SAFETY: the QP is live, and this thread is inside its batch.
        let (qp, batch) = unsafe { (Qp::from_raw(raw), Qp::from_raw(raw).batch.leave()) };
        let mut batch = batch.ok_or(Errno::EINVAL)?;
        let error = batch.error.take();
        crate::process::sanitizers::before_posting();
        let outcome = post(qp, error, &mut batch.requests);
        batch.requests.clear();
        outcome
    })
}

/// If this succeeds, so does posting each of `requests`.
#[inline(always)]
pub fn prepare_batch(engine: &mut Engine, qp: Qpn, requests: &[SendRequest]) -> Result<(), Error> {
    let queue = engine.qp(qp)?;
    for (ahead, request) in requests.iter().enumerate() {
        let is_lost =
            matches!(request.opcode, Opcode::Datagram { to, .. } if to.path == Default::default());
        Error::check(!is_lost, "a datagram needs ibv_wr_set_ud_addr")?;
        queue.check_send(request, ahead)?;
    }
    if requests.len() > 1 {
        engine.reserve_sends(qp, requests.len())?;
    }
    Ok(())
}

unsafe extern "C" fn complete(raw: *mut QpEx) -> c_int {
    let post = |qp: &Qp, error: Option<Error>, requests: &mut Vec<SendRequest>| {
        if let ([request], None) = (&mut requests[..], error)
            && qp.qp_type != QpType::Ud
        {
            return qp.post_one(request);
        }
        qp.with_engine(|engine| {
            error.map_or(Ok(()), Err)?;
            prepare_batch(engine, qp.handle.number, requests)?;
            requests.drain(..).try_for_each(|request| engine.post_send(qp.handle.number, request))
        })
    };
    // SAFETY: the QP is live, and this thread is inside its batch.
    unsafe { complete_with(raw, post) }
}
