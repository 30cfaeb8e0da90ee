//! Completion queues.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use nix::errno::Errno;
use uhca_engine::{Clock, Completion, Notify};
use uhca_verbs::*;
use uhca_wire::Extra;

use super::batch_lock::BatchLock;
use super::census::{Counted, Entry};
use super::channel;
use super::context::Context;
use super::object::{
    Object, Users, check_own, control, creation, listener, make_room, refuse, require,
    retire_events,
};
use crate::client::events::EventQueue;
use crate::process::fork::{Origin, lock};
use crate::process::{boundary, sanitizers};
use crate::runtime::Adapter;

static NEXT_HANDLE: AtomicU32 = AtomicU32::new(1);

pub struct Cq {
    pub queue: Arc<uhca_engine::Cq>,
    pub users: Users,
    /// The shards whose queue pairs complete here.
    pub shards: AtomicU32,
    /// The completion that an extended CQ's readers see.
    pub current: BatchLock<Completion>,
    pub origin: Origin,
    adapter: &'static Adapter,
    channel: Option<Arc<EventQueue>>,
    _entry: Entry,
}

/// Every CQ has the room of an extended one, which starts like a plain one.
impl Object for Cq {
    type Public = ibv_cq_ex;
}

impl Cq {
    /// # Safety
    /// `raw` must be a CQ of this provider that lives for `'a`.
    #[inline]
    pub unsafe fn of<'a>(raw: *mut ibv_cq) -> &'a Self {
        // SAFETY: the caller promises a CQ of this provider that lives for `'a`.
        unsafe { Self::from_raw(raw.cast()) }
    }

    /// Takes up to `most` completions. Packets are received only once the queue is empty, so a
    /// sender cannot get far ahead of the receive requests that the program posts in return.
    #[inline(always)]
    pub fn poll(&self, most: usize, take: impl FnMut(usize, &Completion)) -> Result<usize, Errno> {
        if self.origin.is_inherited() {
            return Err(Errno::EIO);
        }
        let shards = self.adapter.shards.select(self.shards.load(Ordering::Relaxed));
        if self.queue.is_empty() {
            shards.for_each(|shard| shard.poll());
        } else if self.channel.is_none() {
            // A progress thread that keeps the queue filled would never learn that it is polled.
            shards.filter(|shard| shard.is_armed()).for_each(|shard| shard.count_poll());
        }
        let count = self.queue.poll(most, take);
        if count > 0 {
            sanitizers::after_completion();
        }
        Ok(count)
    }
}

/// The immediate data or invalidated key as the program gets it, and the flag that says which.
#[inline]
pub fn extra_word(extra: Extra) -> (u32, u32) {
    match extra {
        Extra::None => (0, 0),
        Extra::Immediate(value) => (value.to_be(), IBV_WC_WITH_IMM),
        Extra::Invalidate(key) => (key, IBV_WC_WITH_INV),
    }
}

/// RoCE has no service level to report. In its place mlx5 adapters give a datagram's packet type,
/// and UCX drops every IPv4 datagram of a device that does not.
#[inline]
pub fn service_level(completion: &Completion) -> u8 {
    const IPV6: u8 = 1;
    const IPV4: u8 = 2;
    const UDP: u8 = 8;
    match completion.lrh_source {
        Some(source) => source.sl,
        None if !completion.grh => 0,
        None if completion.ipv4 => UDP | IPV4,
        None => UDP | IPV6,
    }
}

/// A completion in the program's terms.
#[inline]
pub fn work_completion(completion: &Completion) -> ibv_wc {
    let (word, flag) = extra_word(completion.extra);
    let lrh_source = completion.lrh_source.unwrap_or_default();
    ibv_wc {
        wr_id: completion.id,
        status: completion.status as u32,
        opcode: completion.opcode as u32,
        byte_len: completion.len,
        __bindgen_anon_1: ibv_wc__bindgen_ty_1 { imm_data: word },
        qp_num: completion.qp.get(),
        src_qp: completion.source.get(),
        wc_flags: flag | if completion.grh { IBV_WC_GRH } else { 0 },
        sl: service_level(completion),
        slid: lrh_source.slid,
        dlid_path_bits: lrh_source.dlid_path_bits,
        pkey_index: lrh_source.pkey_index.into(),
        ..Default::default()
    }
}

/// Makes a CQ whose public part is `public` but for its size. libibverbs fills in the rest.
///
/// # Safety
/// `context` must be open, and `channel` null or live.
pub unsafe fn create(
    context: *mut ibv_context,
    entries: u32,
    (channel, vector): (*mut ibv_comp_channel, u32),
    clock: Option<Clock>,
    public: ibv_cq_ex,
) -> Result<*mut ibv_cq_ex, Errno> {
    // SAFETY: the caller promises an open context, and a channel that is null or live.
    let (vectors, context, queue) = unsafe {
        ((*context).num_comp_vectors, Context::from_raw(context), channel::queue(channel))
    };
    require(vector < vectors as u32, "comp_vector is not below num_comp_vectors")?;
    require(queue.is_some() || channel.is_null(), "the completion channel is another device's")?;
    if let Some(queue) = &queue {
        // This fails for a channel that a forked child has inherited.
        queue.id()?;
    }
    let owned = context.data_path()?;
    let adapter = owned.adapter;
    let channel = queue;
    Cq::create(|address| {
        let listener = listener(address, context.events.clone(), channel.clone());
        let queue = Arc::new(uhca_engine::Cq::new(entries, clock, listener).map_err(refuse)?);
        let handle = NEXT_HANDLE.fetch_add(1, Ordering::Relaxed);
        let users = Users::default();
        let _entry = context.census.enter(Counted::Cq { handle }, &users)?;
        let mut cqs = lock(&owned.cqs);
        make_room(&mut cqs)?;
        cqs.insert(handle, queue.clone());
        let public = ibv_cq_ex { handle, cqe: queue.capacity() as c_int, ..public };
        Ok((
            public,
            Cq {
                queue,
                users,
                shards: AtomicU32::new(0),
                current: BatchLock::default(),
                origin: Origin::here(),
                adapter,
                channel,
                _entry,
            },
        ))
    })
}

pub unsafe extern "C" fn create_cq(
    context: *mut ibv_context,
    entries: c_int,
    channel: *mut ibv_comp_channel,
    vector: c_int,
) -> *mut ibv_cq {
    // SAFETY: libibverbs passes an open context, and the program's channel.
    creation(|| unsafe {
        create(context, entries as u32, (channel, vector as u32), None, Default::default())
    })
    .cast()
}

pub unsafe extern "C" fn poll_cq(raw: *mut ibv_cq, most: c_int, out: *mut ibv_wc) -> c_int {
    let polled = boundary::guard(|| {
        // SAFETY: the program passes a live CQ, and room for `most` completions.
        unsafe {
            Cq::of(raw).poll(most.max(0) as usize, |index, done| {
                out.add(index).write(work_completion(done))
            })
        }
    });
    polled.map_or_else(|errno| -(errno as c_int), |count| count as c_int)
}

pub unsafe extern "C" fn req_notify_cq(raw: *mut ibv_cq, solicited_only: c_int) -> c_int {
    control(|| {
        // SAFETY: the program passes a live CQ.
        let cq = unsafe { Cq::of(raw) };
        check_own(cq.origin)?;
        cq.queue.request(if solicited_only == 0 { Notify::Any } else { Notify::Solicited });
        let shards = cq.shards.load(Ordering::Relaxed);
        cq.adapter.shards.select(shards).for_each(|shard| shard.hand_over());
        if let Some(channel) = &cq.channel {
            // SAFETY: the context of a live CQ is open.
            channel::note_armed(channel, unsafe { (*(*raw).context).cmd_fd }, shards);
        }
        Ok(())
    })
}

pub unsafe extern "C" fn resize_cq(raw: *mut ibv_cq, entries: c_int) -> c_int {
    control(|| {
        // SAFETY: libibverbs passes a live CQ of an open context.
        let (context, cq) = unsafe { (Context::from_raw((*raw).context), Cq::of(raw)) };
        check_own(cq.origin)?;
        context.data_path()?;
        // Whether the CQ may shrink depends on the completions that it holds.
        cq.adapter.drain(cq.shards.load(Ordering::Relaxed));
        cq.queue.resize(entries as u32).map_err(refuse)?;
        // SAFETY: libibverbs passes a live CQ.
        unsafe { (*raw).cqe = cq.queue.capacity() as c_int };
        Ok(())
    })
}

pub unsafe extern "C" fn modify_cq(raw: *mut ibv_cq, attr: *mut ibv_modify_cq_attr) -> c_int {
    control(|| {
        // SAFETY: the program passes a live CQ of an open context, and its attributes.
        let (context, cq, attr) =
            unsafe { (Context::from_raw((*raw).context), Cq::of(raw), &*attr) };
        check_own(cq.origin)?;
        context.data_path()?;
        require(attr.attr_mask & !IBV_CQ_ATTR_MODERATE == 0, "unknown attr_mask")?;
        if attr.attr_mask == 0 {
            return Ok(());
        }
        cq.queue.moderate(attr.moderate.cq_count, attr.moderate.cq_period).map_err(refuse)
    })
}

pub unsafe extern "C" fn destroy_cq(raw: *mut ibv_cq) -> c_int {
    control(|| {
        // SAFETY: libibverbs passes a live CQ of an open context, which the program gives up.
        unsafe {
            let cq = Cq::of(raw);
            cq.users.check_none("a QP still uses the CQ")?;
            let mutex = &raw mut (*raw).mutex;
            let cond = &raw mut (*raw).cond;
            if let Some(channel) = &cq.channel {
                if !cq.origin.is_inherited() {
                    cq.queue.cancel_request();
                }
                retire_events(raw, channel, mutex, cond, &raw const (*raw).comp_events_completed);
            }
            let context = Context::without_reopening((*raw).context);
            if !cq.origin.is_inherited() {
                lock(&context.owned()?.cqs).remove(&(*raw).handle);
            }
            retire_events(
                raw,
                &context.events,
                mutex,
                cond,
                &raw const (*raw).async_events_completed,
            );
            Cq::free(raw.cast());
        }
        Ok(())
    })
}
