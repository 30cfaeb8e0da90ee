//! The UD queue pair, and the one registered region that all of its packets lie in.
//!
//! A request is built from the number of a slot, never from an address. So nothing can be sent
//! from, or received into, memory that the HCA has not been given.

use std::collections::{HashMap, VecDeque};
use std::ffi::c_int;
use std::os::fd::BorrowedFd;
use std::ptr::{NonNull, null_mut};
use std::rc::Rc;

use anyhow::{Context, Result};
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use uhca_verbs::*;
use uhca_wire::{Gid, Qpn};

use super::device::{Device, Verbs};
use super::{object, status};
use crate::interface::{AddressVector, Destination, Link};
use crate::translate::Sender;

/// Above a GRH and the largest MTU, so that a frame that is too long shows as such.
const SLOT: usize = 4096 + 64;
const SENDS: usize = 256;
const RECEIVES: usize = 2048;
const BATCH: usize = 64;
const MAX_HANDLES: usize = 4096;

struct Handle(NonNull<ibv_ah>, &'static Verbs);

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: every request that used it has completed.
        unsafe { (self.1.ibv_destroy_ah)(self.0.as_ptr()) };
    }
}

/// A packet that has arrived.
pub struct Received<'a> {
    pub buffer: &'a mut [u8],
    pub sender: Sender,
    pub has_grh: bool,
}

pub struct Queue {
    verbs: &'static Verbs,
    port: u8,
    pd: NonNull<ibv_pd>,
    channel: NonNull<ibv_comp_channel>,
    cq: NonNull<ibv_cq>,
    qp: NonNull<ibv_qp>,
    /// The send slots, and then those for receives.
    region: NonNull<ibv_mr>,
    free: Vec<usize>,
    /// The sends in their order, each as the handle that must outlive it.
    in_flight: VecDeque<Rc<Handle>>,
    unposted: Vec<(ibv_sge, ibv_send_wr)>,
    handles: HashMap<(AddressVector, Option<Gid>), Rc<Handle>>,
    /// The P_Key index and the link that the QP is ready for.
    running: Option<(u16, Link)>,
}

impl Queue {
    pub fn new(device: &Device) -> Result<Self> {
        let verbs = device.verbs;
        let context = device.context.as_ptr();
        let memory = vec![0u8; (SENDS + RECEIVES) * SLOT].leak();
        // SAFETY: each object is made from live ones, and the memory is never freed.
        let queue = unsafe {
            let pd = object((verbs.ibv_alloc_pd)(context), "ibv_alloc_pd")?;
            let start = memory.as_mut_ptr().cast();
            let access = IBV_ACCESS_LOCAL_WRITE as c_int;
            let region =
                object((verbs.ibv_reg_mr)(pd.as_ptr(), start, memory.len(), access), "ibv_reg_mr")?;
            let channel =
                object((verbs.ibv_create_comp_channel)(context), "ibv_create_comp_channel")?;
            let entries = (SENDS + RECEIVES) as c_int;
            let cq = (verbs.ibv_create_cq)(context, entries, null_mut(), channel.as_ptr(), 0);
            let cq = object(cq, "ibv_create_cq")?;
            let mut attr = ibv_qp_init_attr {
                send_cq: cq.as_ptr(),
                recv_cq: cq.as_ptr(),
                cap: ibv_qp_cap {
                    max_send_wr: SENDS as u32,
                    max_recv_wr: RECEIVES as u32,
                    max_send_sge: 1,
                    max_recv_sge: 1,
                    max_inline_data: 0,
                },
                qp_type: IBV_QPT_UD,
                sq_sig_all: 1,
                ..Default::default()
            };
            let qp = object((verbs.ibv_create_qp)(pd.as_ptr(), &mut attr), "ibv_create_qp")?;
            Self {
                verbs,
                port: device.port,
                pd,
                channel,
                cq,
                qp,
                region,
                free: Default::default(),
                in_flight: Default::default(),
                unposted: Default::default(),
                handles: Default::default(),
                running: Default::default(),
            }
        };
        fcntl(queue.event_fd(), FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        Ok(queue)
    }

    pub fn number(&self) -> Qpn {
        // SAFETY: the QP is live.
        Qpn::new(unsafe { self.qp.as_ref().qp_num })
    }

    pub fn event_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel stays open.
        unsafe { BorrowedFd::borrow_raw(self.channel.as_ref().fd) }
    }

    /// Makes the QP ready. A UD QP takes another P_Key only by way of RESET.
    pub fn start(&mut self, pkey_index: u16, link: Link) -> Result<()> {
        if self.running.replace((pkey_index, link)) == Some((pkey_index, link)) {
            return Ok(());
        }
        let attr =
            ibv_qp_attr { pkey_index, port_num: self.port, qkey: link.qkey, ..Default::default() };
        let steps = [
            (IBV_QPS_RESET, 0),
            (IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY),
            (IBV_QPS_RTR, 0),
            (IBV_QPS_RTS, IBV_QP_SQ_PSN),
        ];
        for (qp_state, mask) in steps {
            let mut attr = ibv_qp_attr { qp_state, ..attr };
            let mask = (IBV_QP_STATE | mask) as c_int;
            // SAFETY: the QP is live.
            let code = unsafe { (self.verbs.ibv_modify_qp)(self.qp.as_ptr(), &mut attr, mask) };
            status(code, "ibv_modify_qp")?;
        }
        while !self.poll()?.is_empty() {}
        self.unposted.clear();
        self.handles.clear();
        self.in_flight.clear();
        self.free = (0..SENDS).collect();
        self.post_receives(SENDS..SENDS + RECEIVES)
    }

    /// Gives up all that is posted.
    fn restart(&mut self) -> Result<()> {
        let (pkey_index, link) = self.running.take().context("the QP is not ready")?;
        self.start(pkey_index, link)
    }

    /// False if the HCA does not answer, as between two daemons.
    pub fn attach(&self, Gid(raw): Gid, lid: u16) -> Result<bool> {
        // SAFETY: the QP is live.
        match unsafe { (self.verbs.ibv_attach_mcast)(self.qp.as_ptr(), &ibv_gid { raw }, lid) } {
            libc::EIO => Ok(false),
            code => status(code, "ibv_attach_mcast").map(|()| true),
        }
    }

    pub fn detach(&self, Gid(raw): Gid, lid: u16) -> Result<()> {
        // SAFETY: the QP is live.
        let code =
            unsafe { (self.verbs.ibv_detach_mcast)(self.qp.as_ptr(), &ibv_gid { raw }, lid) };
        status(code, "ibv_detach_mcast")
    }

    fn entry(&self, slot: usize, bytes: std::ops::Range<usize>) -> ibv_sge {
        assert!(slot < SENDS + RECEIVES && bytes.end <= SLOT);
        // SAFETY: the region is live.
        let region = unsafe { self.region.as_ref() };
        let addr = (region.addr as usize + slot * SLOT + bytes.start) as u64;
        ibv_sge { addr, length: bytes.len() as u32, lkey: region.lkey }
    }

    /// # Safety
    /// No request may have the slot, and the bytes must be let go before one gets it.
    unsafe fn bytes(&mut self, slot: usize, len: usize) -> &mut [u8] {
        // SAFETY: the range lies in the region, and the HCA does not touch it now.
        unsafe { std::slice::from_raw_parts_mut(self.entry(slot, 0..len).addr as *mut u8, len) }
    }

    /// The slot that the next [`Self::send`] takes, if one is free.
    pub fn room(&mut self) -> Option<&mut [u8]> {
        let slot = *self.free.last()?;
        // SAFETY: the slot is free, and stays so while `self` is borrowed.
        Some(unsafe { self.bytes(slot, SLOT) })
    }

    /// Sends these bytes of [`Self::room`], at the next [`Self::flush`].
    pub fn send(&mut self, bytes: std::ops::Range<usize>, to: Destination) -> Result<()> {
        let (_, link) = self.running.context("the QP is not ready")?;
        let handle = self.handle(to, &link)?;
        let slot = self.free.pop().context("no slot is free")?;
        let mut request = ibv_send_wr {
            wr_id: slot as u64,
            num_sge: 1,
            opcode: IBV_WR_SEND,
            ..Default::default()
        };
        request.wr.ud.ah = handle.0.as_ptr();
        request.wr.ud.remote_qpn = to.qpn.get();
        request.wr.ud.remote_qkey = link.qkey;
        self.in_flight.push_back(handle);
        self.unposted.push((self.entry(slot, bytes), request));
        Ok(())
    }

    fn handle(&mut self, to: Destination, link: &Link) -> Result<Rc<Handle>> {
        if let Some(known) = self.handles.get(&(to.av, to.group)) {
            return Ok(known.clone());
        }
        let mut attr = ibv_ah_attr {
            dlid: to.av.lid,
            sl: to.av.sl,
            port_num: self.port,
            ..Default::default()
        };
        if let Some(group) = to.group {
            attr.is_global = 1;
            attr.grh.dgid.raw = group.0;
            attr.grh.flow_label = link.flow_label;
            attr.grh.traffic_class = link.traffic_class;
            attr.grh.hop_limit = link.hop_limit;
        }
        // SAFETY: the domain is live.
        let raw = unsafe { (self.verbs.ibv_create_ah)(self.pd.as_ptr(), &mut attr) };
        let handle = Rc::new(Handle(object(raw, "ibv_create_ah")?, self.verbs));
        if self.handles.len() >= MAX_HANDLES {
            self.handles.clear();
        }
        self.handles.insert((to.av, to.group), handle.clone());
        Ok(handle)
    }

    fn ops(&self) -> &ibv_context_ops {
        // SAFETY: the QP and its context are live.
        unsafe { &(*self.qp.as_ref().context).ops }
    }

    /// Posts the sends so far as one list.
    pub fn flush(&mut self) -> Result<()> {
        let post = self.ops().post_send.context("the provider cannot send")?;
        let mut first = null_mut();
        for (entry, request) in self.unposted.iter_mut().rev() {
            request.sg_list = entry;
            request.next = first;
            first = request;
        }
        if first.is_null() {
            return Ok(());
        }
        // SAFETY: the list lasts for the call, and each request has its slot until it completes.
        let code = unsafe { post(self.qp.as_ptr(), first, &mut null_mut()) };
        self.unposted.clear();
        status(code, "ibv_post_send")
    }

    fn post_receives(&mut self, slots: impl IntoIterator<Item = usize>) -> Result<()> {
        let post = self.ops().post_recv.context("the provider cannot receive")?;
        slots.into_iter().try_for_each(|slot| {
            let sg_list = &mut self.entry(slot, 0..SLOT);
            let mut request =
                ibv_recv_wr { wr_id: slot as u64, next: null_mut(), sg_list, num_sge: 1 };
            // SAFETY: the request has the slot until it completes.
            status(
                unsafe { post(self.qp.as_ptr(), &mut request, &mut null_mut()) },
                "ibv_post_recv",
            )
        })
    }

    fn poll(&self) -> Result<Vec<ibv_wc>> {
        let poll = self.ops().poll_cq.context("the provider cannot poll")?;
        let mut completions = Vec::with_capacity(BATCH);
        // SAFETY: there is room for so many, and the verb says how many it has filled.
        unsafe {
            let count = poll(self.cq.as_ptr(), BATCH as c_int, completions.as_mut_ptr());
            completions.set_len(count.try_into().context("ibv_poll_cq failed")?);
        }
        Ok(completions)
    }

    /// Takes a batch of completions, and says whether there were any. `take` gets each packet, and
    /// nothing for each request that has failed.
    pub fn complete(&mut self, mut take: impl FnMut(Option<Received>)) -> Result<bool> {
        let completions = self.poll()?;
        for completion in &completions {
            let slot = completion.wr_id as usize;
            if completion.status != IBV_WC_SUCCESS {
                take(None);
                // The QP is in an error state, and flushes all that is posted.
                return self.restart().map(|()| true);
            } else if slot < SENDS {
                self.in_flight.pop_front();
                self.free.push(slot);
            } else {
                // SAFETY: the request has completed, and the slot is posted again only below.
                let buffer = unsafe { self.bytes(slot, completion.byte_len as usize) };
                let sender = Sender { lid: completion.slid, qpn: Qpn::new(completion.src_qp) };
                take(Some(Received {
                    buffer,
                    sender,
                    has_grh: completion.wc_flags & IBV_WC_GRH != 0,
                }));
                self.post_receives([slot])?;
            }
        }
        Ok(!completions.is_empty())
    }

    /// Makes [`Self::event_fd`] readable at the next completion.
    pub fn arm(&self) -> Result<()> {
        let notify = self.ops().req_notify_cq.context("the provider has no completion events")?;
        // SAFETY: the CQ is live.
        status(unsafe { notify(self.cq.as_ptr(), 0) }, "ibv_req_notify_cq")
    }

    pub fn take_event(&self) {
        let mut cq = null_mut();
        let mut context = null_mut();
        // SAFETY: the channel is live, and gives a live CQ.
        unsafe {
            if (self.verbs.ibv_get_cq_event)(self.channel.as_ptr(), &mut cq, &mut context) == 0 {
                (self.verbs.ibv_ack_cq_events)(cq, 1);
            }
        }
    }
}
