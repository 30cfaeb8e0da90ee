//! Posting lists of work requests.

use std::ffi::{c_int, c_uint};

use nix::errno::Errno;
use smallvec::SmallVec;
use uhca_engine::keys::WindowType;
use uhca_engine::{Action, Data, Error, RecvRequest, Remote, SendRequest, Sge, SgeList, limits};
use uhca_verbs::*;
use uhca_wire::{AtomicOp, Extra, Service};

use super::object::{array, check_memory, refuse};
use super::qp::Qp;
use super::{ah, mw};
use crate::{boundary, sanitizers};

/// # Safety
/// `list` must hold `count` entries.
#[inline]
unsafe fn entries<'a>(list: *const ibv_sge, count: c_int) -> Result<&'a [ibv_sge], Error> {
    Error::check(count as u32 <= limits::MAX_SGE, "num_sge is negative or above max_sge")?;
    // SAFETY: the caller's promise.
    Ok(unsafe { array(list, count as usize) })
}

#[inline(always)]
pub fn sge_list(entries: &[ibv_sge]) -> Result<SgeList, Error> {
    let sge = |entry: &ibv_sge| Sge { address: entry.addr, len: entry.length, lkey: entry.lkey };
    match entries {
        [] => Ok(SgeList::new()),
        [only] => Ok(SgeList::from_buf_and_len([sge(only); 2], 1)),
        _ => check_memory().map(|()| entries.iter().map(sge).collect()),
    }
}

/// Copies inline data from buffers given by address and length. Their keys play no part.
///
/// # Safety
/// The buffers must be readable.
#[inline]
pub unsafe fn inline_data(buffers: impl Iterator<Item = (usize, usize)>) -> Result<Data, Error> {
    let mut bytes = SmallVec::new();
    for (address, len) in buffers {
        Error::check(
            len <= limits::MAX_INLINE as usize - bytes.len(),
            "more data than max_inline_data",
        )?;
        // SAFETY: the caller's promise.
        bytes.extend_from_slice(unsafe { array(std::ptr::with_exposed_provenance(address), len) });
    }
    if bytes.spilled() {
        check_memory()?;
    }
    Ok(Data::Inline(bytes))
}

#[inline(always)]
pub fn send_request(
    id: u64,
    flags: c_uint,
    action: Action,
    data: Data,
) -> Result<SendRequest, Error> {
    const KNOWN: c_uint = IBV_SEND_FENCE | IBV_SEND_SIGNALED | IBV_SEND_SOLICITED | IBV_SEND_INLINE;
    // Only datagrams can carry IP, so hardware ignores this flag elsewhere.
    let ignored = if matches!(action, Action::Datagram { .. }) { 0 } else { IBV_SEND_IP_CSUM };
    Error::check(flags & !(KNOWN | ignored) == 0, "unknown or unsupported send flags")?;
    let [signalled, fence, solicited] =
        [IBV_SEND_SIGNALED, IBV_SEND_FENCE, IBV_SEND_SOLICITED].map(|flag| flags & flag != 0);
    Ok(SendRequest { id, action, data, signalled, fence, solicited })
}

/// # Safety
/// `wr` must be a request whose fields for its opcode are set. Programs may leave the others out.
#[inline(always)]
unsafe fn action(wr: *const ibv_send_wr, service: Service) -> Result<Action, Error> {
    // SAFETY: the caller's promise.
    unsafe {
        let (opcode, word, fields) = ((*wr).opcode, &(*wr).__bindgen_anon_1, &(*wr).wr);
        let has_immediate = matches!(opcode, IBV_WR_SEND_WITH_IMM | IBV_WR_RDMA_WRITE_WITH_IMM);
        let immediate = has_immediate.then(|| u32::from_be(word.imm_data));
        let remote = || Remote { address: fields.rdma.remote_addr, rkey: fields.rdma.rkey };
        let atomic = |op| {
            Action::Atomic(
                Remote { address: fields.atomic.remote_addr, rkey: fields.atomic.rkey },
                op,
            )
        };
        Ok(match opcode {
            IBV_WR_SEND | IBV_WR_SEND_WITH_IMM if service == Service::Ud => {
                let to =
                    ah::destination(fields.ud.ah, fields.ud.remote_qpn, fields.ud.remote_qkey)?;
                Action::Datagram { to, immediate }
            }
            IBV_WR_SEND | IBV_WR_SEND_WITH_IMM => {
                Action::Send(immediate.map_or(Extra::None, Extra::Immediate))
            }
            IBV_WR_SEND_WITH_INV => Action::Send(Extra::Invalidate(word.invalidate_rkey)),
            IBV_WR_RDMA_WRITE | IBV_WR_RDMA_WRITE_WITH_IMM => {
                Action::Write { to: remote(), immediate }
            }
            IBV_WR_RDMA_READ => Action::Read(remote()),
            IBV_WR_ATOMIC_WRITE => Action::AtomicWrite(remote()),
            IBV_WR_ATOMIC_FETCH_AND_ADD => atomic(AtomicOp::FetchAdd(fields.atomic.compare_add)),
            IBV_WR_ATOMIC_CMP_AND_SWP => atomic(AtomicOp::CompareSwap {
                compare: fields.atomic.compare_add,
                swap: fields.atomic.swap,
            }),
            IBV_WR_LOCAL_INV => Action::Invalidate(word.invalidate_rkey),
            IBV_WR_BIND_MW => {
                let bind = &(*wr).__bindgen_anon_2.bind_mw;
                mw::bind(bind.mw, bind.rkey, &bind.bind_info, WindowType::Two)?
            }
            IBV_WR_TSO | IBV_WR_FLUSH => {
                return Err(Error::Unsupported("the opcode is not supported"));
            }
            _ => return Err(Error::Invalid("no such opcode")),
        })
    }
}

/// # Safety
/// As for [`action`].
#[inline(always)]
unsafe fn read_send(wr: *const ibv_send_wr, service: Service) -> Result<SendRequest, Error> {
    // SAFETY: the caller's promise. Inline entries are the program's own buffers.
    unsafe {
        let (entries, flags) = (entries((*wr).sg_list, (*wr).num_sge)?, (*wr).send_flags);
        let action = action(wr, service)?;
        // The flag means something only where data is sent; hardware ignores it elsewhere.
        let data = if flags & IBV_SEND_INLINE == 0 || action.scatters() {
            Data::Sges(sge_list(entries)?)
        } else {
            inline_data(entries.iter().map(|entry| (entry.addr as usize, entry.length as usize)))?
        };
        send_request((*wr).wr_id, flags, action, data)
    }
}

/// Runs `post`, which moves a cursor along a list, and reports the request at which it failed.
///
/// # Safety
/// `bad` must be null or writable.
#[inline(always)]
pub unsafe fn along<T>(
    first: *mut T,
    bad: *mut *mut T,
    post: impl FnOnce(&mut *mut T) -> Result<(), Errno>,
) -> c_int {
    let mut cursor = first;
    sanitizers::before_posting();
    let status = boundary::status(|| post(&mut cursor));
    if status != 0 && !bad.is_null() {
        // SAFETY: the caller's promise.
        unsafe { bad.write(cursor) };
    }
    status
}

/// Hands each request from `cursor` on to `post`.
///
/// # Safety
/// `cursor` must point into a valid list.
#[inline(always)]
pub unsafe fn each_receive(
    cursor: &mut *mut ibv_recv_wr,
    mut post: impl FnMut(RecvRequest) -> Result<(), Error>,
) -> Result<(), Error> {
    // SAFETY: the caller's promise.
    while let Some(wr) = unsafe { cursor.as_ref() } {
        // SAFETY: as above.
        let entries = unsafe { entries(wr.sg_list, wr.num_sge) }?;
        post(RecvRequest { id: wr.wr_id, sges: sge_list(entries)? })?;
        *cursor = wr.next;
    }
    Ok(())
}

pub unsafe extern "C" fn post_send(
    raw: *mut ibv_qp,
    first: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the program passes a live QP and a valid list.
    unsafe {
        let qp = Qp::of(raw);
        along(first, bad, |cursor| {
            qp.with_engine(|engine| {
                while !cursor.is_null() {
                    engine.post_send(qp.number, read_send(*cursor, qp.service)?)?;
                    *cursor = (**cursor).next;
                }
                Ok(())
            })
        })
    }
}

pub unsafe extern "C" fn post_recv(
    raw: *mut ibv_qp,
    first: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the program passes a live QP and a valid list.
    unsafe {
        let qp = Qp::of(raw);
        along(first, bad, |cursor| {
            // A receive request gives the engine nothing to send.
            let engine = &mut qp.shard.endpoint()?.engine;
            each_receive(cursor, |request| engine.post_recv(qp.number, request)).map_err(refuse)
        })
    }
}
