//! Posting lists of work requests.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_uint};

use nix::errno::Errno;
use smallvec::SmallVec;
use uhca_engine::keys::WindowType;
use uhca_engine::{Data, Error, Opcode, RecvRequest, Remote, SendRequest, Sge, SgeList, limits};
use uhca_verbs::*;
use uhca_wire::{AtomicOp, Extra, QpType, Qpn};

use super::object::{array, check_memory, control, refuse};
use super::qp::Qp;
use super::{ah, injected, mw};
use crate::process::{boundary, sanitizers};

/// # Safety
/// `list` must hold `count` entries.
#[inline]
unsafe fn entries<'a>(list: *const ibv_sge, count: c_int) -> Result<&'a [ibv_sge], Error> {
    Error::check(count as u32 <= limits::MAX_SGE, "num_sge is negative or above max_sge")?;
    // SAFETY: the caller promises that `list` holds `count` entries.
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
        // SAFETY: the caller promises that the buffers are readable.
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
    opcode: Opcode,
    data: Data,
) -> Result<SendRequest, Error> {
    const KNOWN: c_uint = IBV_SEND_FENCE | IBV_SEND_SIGNALED | IBV_SEND_SOLICITED | IBV_SEND_INLINE;
    // Only datagrams can carry IP, so hardware ignores this flag elsewhere.
    let ignored = if matches!(opcode, Opcode::Datagram { .. }) { 0 } else { IBV_SEND_IP_CSUM };
    let injected = match flags & !(KNOWN | ignored) {
        0 => None,
        other => Some(
            injected::unmark(other).ok_or(Error::Invalid("unknown or unsupported send flags"))?,
        ),
    };
    let [signalled, fence, solicited] =
        [IBV_SEND_SIGNALED, IBV_SEND_FENCE, IBV_SEND_SOLICITED].map(|flag| flags & flag != 0);
    Ok(SendRequest {
        id,
        opcode,
        data,
        signalled,
        fence,
        solicited,
        srqn: Qpn::default(),
        injected,
    })
}

/// # Safety
/// `wr` must be a request whose fields for its opcode are set. Programs may leave the others out.
#[inline(always)]
unsafe fn read_opcode(wr: *const ibv_send_wr, qp_type: QpType) -> Result<Opcode, Error> {
    // SAFETY: the caller promises that the fields for the opcode are set, and no others are read.
    unsafe {
        let code = (*wr).opcode;
        let word = &(*wr).__bindgen_anon_1;
        let fields = &(*wr).wr;
        let has_immediate = matches!(code, IBV_WR_SEND_WITH_IMM | IBV_WR_RDMA_WRITE_WITH_IMM);
        let immediate = has_immediate.then(|| u32::from_be(word.imm_data));
        let remote = || Remote { address: fields.rdma.remote_addr, rkey: fields.rdma.rkey };
        let atomic = |op| {
            Opcode::Atomic(
                Remote { address: fields.atomic.remote_addr, rkey: fields.atomic.rkey },
                op,
            )
        };
        Ok(match code {
            IBV_WR_SEND | IBV_WR_SEND_WITH_IMM if qp_type == QpType::Ud => {
                let to =
                    ah::destination(fields.ud.ah, fields.ud.remote_qpn, fields.ud.remote_qkey)?;
                Opcode::Datagram { to, immediate }
            }
            IBV_WR_SEND | IBV_WR_SEND_WITH_IMM => {
                Opcode::Send(immediate.map_or(Extra::None, Extra::Immediate))
            }
            IBV_WR_SEND_WITH_INV => Opcode::Send(Extra::Invalidate(word.invalidate_rkey)),
            IBV_WR_RDMA_WRITE | IBV_WR_RDMA_WRITE_WITH_IMM => {
                Opcode::Write { to: remote(), immediate }
            }
            IBV_WR_RDMA_READ => Opcode::Read(remote()),
            IBV_WR_ATOMIC_WRITE => Opcode::AtomicWrite(remote()),
            IBV_WR_ATOMIC_FETCH_AND_ADD => atomic(AtomicOp::FetchAdd(fields.atomic.compare_add)),
            IBV_WR_ATOMIC_CMP_AND_SWP => atomic(AtomicOp::CompareSwap {
                compare: fields.atomic.compare_add,
                swap: fields.atomic.swap,
            }),
            IBV_WR_LOCAL_INV => Opcode::Invalidate(word.invalidate_rkey),
            IBV_WR_BIND_MW => {
                let bind = &(*wr).__bindgen_anon_2.bind_mw;
                mw::bind(bind.mw, bind.rkey, &bind.bind_info, WindowType::Two)?
            }
            IBV_WR_TSO => return Err(Error::Unsupported("the opcode is not supported")),
            IBV_WR_FLUSH => {
                return Err(Error::Unsupported(
                    "ibv_send_wr cannot describe a flush: use ibv_wr_flush",
                ));
            }
            _ => return Err(Error::Invalid("no such opcode")),
        })
    }
}

/// # Safety
/// As for [`read_opcode`].
#[inline(always)]
pub unsafe fn read_send(wr: *const ibv_send_wr, qp_type: QpType) -> Result<SendRequest, Error> {
    // SAFETY: the caller promises a request whose fields for its opcode are set. Inline entries are
    // the program's own buffers.
    unsafe {
        let entries = entries((*wr).sg_list, (*wr).num_sge)?;
        let flags = (*wr).send_flags;
        let opcode = read_opcode(wr, qp_type)?;
        // The flag means something only where data is sent; hardware ignores it elsewhere.
        let data = if flags & IBV_SEND_INLINE == 0 || opcode.scatters() {
            Data::Sges(sge_list(entries)?)
        } else {
            inline_data(entries.iter().map(|entry| (entry.addr as usize, entry.length as usize)))?
        };
        let mut request = send_request((*wr).wr_id, flags, opcode, data)?;
        if qp_type == QpType::XrcSend {
            request.srqn = Qpn::new((*wr).qp_type.xrc.remote_srqn);
        }
        Ok(request)
    }
}

/// Runs `post`, which moves a cursor along a list, and reports the request at which it failed.
///
/// # Safety
/// `bad` must be null or writable.
#[inline(always)]
pub unsafe fn post_list<T>(
    first: *mut T,
    bad: *mut *mut T,
    post: impl FnOnce(&mut *mut T) -> Result<(), Errno>,
) -> c_int {
    let mut cursor = first;
    sanitizers::before_posting();
    let status = boundary::status(|| post(&mut cursor));
    if status != 0 && !bad.is_null() {
        // SAFETY: the caller promises that `bad` is writable if it is not null.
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
    // SAFETY: the caller promises that the cursor points into a valid list.
    while let Some(wr) = unsafe { cursor.as_ref() } {
        // SAFETY: a request of a valid list has `num_sge` entries.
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
        if !first.is_null() && (*first).next.is_null() {
            return post_list(
                first,
                bad,
                #[inline(always)]
                |_| {
                    qp.post_one(
                        read_send(first, qp.qp_type).as_mut().map_err(|error| refuse(*error))?,
                    )
                },
            );
        }
        post_send_list(qp, first, bad)
    }
}

/// # Safety
/// As for [`post_send`].
#[inline(never)]
unsafe fn post_send_list(qp: &Qp, first: *mut ibv_send_wr, bad: *mut *mut ibv_send_wr) -> c_int {
    // SAFETY: the program passes a valid list.
    unsafe {
        post_list(first, bad, |cursor| {
            qp.with_engine(|engine| {
                while !cursor.is_null() {
                    engine.post_send(qp.handle.number, read_send(*cursor, qp.qp_type)?)?;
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
        post_list(first, bad, |cursor| {
            // A receive request gives the engine nothing to send.
            let engine = &mut qp.handle.shard.endpoint()?.engine;
            each_receive(cursor, |request| engine.post_recv(qp.handle.number, request))
                .map_err(refuse)
        })
    }
}

/// The request that binds a window of type 1, and the key that the window then has.
///
/// # Safety
/// `window` must be live, and the region in `bind` null or live.
pub unsafe fn read_bind(
    window: *mut ibv_mw,
    bind: &ibv_mw_bind,
) -> Result<(SendRequest, u32), Error> {
    // SAFETY: the caller promises a live window, and a region that is null or live.
    unsafe {
        let rkey = (*window).rkey & !0xff | (*window).rkey.wrapping_add(1) & 0xff;
        let opcode = mw::bind(window, rkey, &bind.bind_info, WindowType::One)?;
        Ok((send_request(bind.wr_id, bind.send_flags, opcode, Data::Sges(SgeList::new()))?, rkey))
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
        (*window).rkey = qp.with_engine(|engine| {
            let (request, rkey) = read_bind(window, &*bind)?;
            engine.post_send(qp.handle.number, request).map(|()| rkey)
        })?;
        Ok(())
    })
}
