//! A set of queue pairs that take turns at one queue.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;
use uhca_hal::direct::Scope;
use uhca_hal::{Arrival, Port, PortCache, QpFaults, Queue};
use uhca_pages::counters::Counter;
use uhca_pages::directory::Block;
use uhca_sys::heap;
use uhca_wire::{Gid, Header, Operation, QpType, Qpn};

use crate::congestion::{Totals, Windows};
use crate::keys::{KeyChecker, Keys};
use crate::qp::xrc::{Member, XrcSrq};
use crate::qp::{Change, Common, InitAttributes, Qp, Turn};
use crate::staging::Staging;
use crate::timers::Timers;
use crate::{Clock, Error, RecvRequest, SendRequest, limits};

const NO_SUCH_QP: Error = Error::Invalid("no such QP");

/// The queue pairs that have something to send. Idle ones are not in it, and cost no time.
#[derive(Default)]
struct RunQueue {
    ready: VecDeque<Qpn>,
    /// These QPs found no room in the queue.
    blocked: VecDeque<Qpn>,
}

impl RunQueue {
    #[inline(always)]
    fn enqueue(&mut self, qp: &mut Qp) {
        if !qp.is_queued() && qp.wants_turn() {
            qp.set_queued(true);
            self.ready.push_back(qp.number());
        }
    }
}

/// What the caller of [`Engine::transmit`] does next.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Caller {
    /// The caller may sleep until it is woken.
    Leaving,
    /// The caller calls again soon.
    Polling,
    /// The caller calls again soon, perhaps with the answer to a message, which can carry the ACK.
    Answering,
}

/// A set of queue pairs.
///
/// After any call that takes `&mut self`, call [`Self::transmit`] and look at [`Self::deadline`].
pub struct Engine {
    qps: FxHashMap<Qpn, Box<Qp>>,
    groups: FxHashMap<Gid, Vec<Qpn>>,
    domains: FxHashMap<Block, Arc<Member>>,
    srqs: FxHashMap<Qpn, XrcSrq>,
    run_queue: RunQueue,
    common: Common,
    /// The ports in use, for counting packets that name no queue pair.
    ports: Vec<Port>,
}

impl Engine {
    /// The engines of one process have the same `keys` and `totals`.
    pub fn new(keys: Arc<Keys>, totals: Arc<Totals>, clock: Clock) -> Self {
        let common = Common {
            checker: KeyChecker::new(keys),
            timers: Timers::new(clock),
            windows: Windows::new(totals),
            revocations: Vec::new(),
            failed: Vec::new(),
            withholding: Vec::new(),
            pending_tx: Vec::new(),
            delayed: Vec::new(),
            may_delay: false,
            batching: Vec::new(),
            is_posting: false,
            staging: Staging::default(),
        };
        Self {
            qps: FxHashMap::default(),
            groups: FxHashMap::default(),
            domains: FxHashMap::default(),
            srqs: FxHashMap::default(),
            run_queue: RunQueue::default(),
            common,
            ports: Vec::new(),
        }
    }

    /// `number` is not in use, and `port` is any port of the queue pair's device.
    pub fn create_qp(
        &mut self,
        number: Qpn,
        init: InitAttributes,
        port: Port,
    ) -> Result<&Qp, Error> {
        self.note_port(&port);
        self.add_qp(Qp::new(number, init, port)?)
    }

    fn add_qp(&mut self, qp: Qp) -> Result<&Qp, Error> {
        let count = self.qps.len() + 1;
        heap::grow(|| self.qps.try_reserve(1))?;
        for list in [&mut self.run_queue.ready, &mut self.run_queue.blocked] {
            heap::grow(|| list.try_reserve(count - list.len()))?;
        }
        Ok(self.qps.entry(qp.number()).or_insert(Box::new(qp)))
    }

    fn note_port(&mut self, port: &Port) {
        if !self.ports.contains(port) {
            self.ports.push(port.clone());
        }
    }

    pub fn destroy_qp(&mut self, number: Qpn) -> Result<(), Error> {
        if self.groups_of(number).next().is_some() {
            return Err(Error::Busy("the QP is attached to a multicast group"));
        }
        self.land_writes();
        let mut qp = self.qps.remove(&number).ok_or(NO_SUCH_QP)?;
        qp.reset(&mut self.common);
        if qp.is_queued() {
            self.run_queue.ready.retain(|queued| *queued != number);
            self.run_queue.blocked.retain(|queued| *queued != number);
        }
        Ok(())
    }

    pub fn qp(&self, number: Qpn) -> Result<&Qp, Error> {
        self.qps.get(&number).map(Box::as_ref).ok_or(NO_SUCH_QP)
    }

    pub fn qps(&self) -> impl Iterator<Item = &Qp> {
        self.qps.values().map(Box::as_ref)
    }

    #[inline(always)]
    fn with_qp(
        &mut self,
        number: Qpn,
        action: impl FnOnce(&mut Qp, &mut Common) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let qp = self.qps.get_mut(&number).ok_or(NO_SUCH_QP)?;
        action(qp, &mut self.common)?;
        self.run_queue.enqueue(qp);
        Ok(())
    }

    pub fn modify_qp(&mut self, number: Qpn, change: Change) -> Result<(), Error> {
        self.land_writes();
        for port in change.port.iter().chain(&change.alt_port) {
            self.note_port(port);
        }
        self.with_qp(number, |qp, common| qp.modify(change, common))
    }

    #[inline(always)]
    pub fn post_send(&mut self, number: Qpn, request: SendRequest) -> Result<(), Error> {
        self.common.is_posting = true;
        self.with_qp(number, |qp, _| qp.post_send(request))
    }

    /// As [`Self::post_send`] and then [`Self::transmit`], but sooner. It takes the request's data.
    #[inline(always)]
    pub fn post_and_send(
        &mut self,
        number: Qpn,
        request: &mut SendRequest,
        caller: Caller,
        queue: &mut impl Queue,
    ) -> Result<(), Error> {
        let qp = self.qps.get_mut(&number).ok_or(NO_SUCH_QP)?;
        if qp.post_and_send(request, queue, &mut self.common)? {
            self.run_queue.enqueue(qp);
            self.transmit(caller, queue);
        }
        Ok(())
    }

    /// Allocates room for `count` requests that are to be posted all or none.
    #[inline]
    pub fn reserve_sends(&mut self, number: Qpn, count: usize) -> Result<(), Error> {
        self.qps.get_mut(&number).ok_or(NO_SUCH_QP)?.reserve_sends(count)
    }

    #[inline(always)]
    pub fn post_recv(&mut self, number: Qpn, request: RecvRequest) -> Result<(), Error> {
        self.qps.get_mut(&number).ok_or(NO_SUCH_QP)?.post_recv(request)
    }

    /// Puts the queue pairs of deleted devices into the error state, which flushes their work.
    pub fn fail_removed(&mut self) {
        for qp in self.qps.values_mut().filter(|qp| qp.port().page().is_removed()) {
            qp.fail_fatally(&mut self.common);
        }
    }

    /// Puts a queue pair into the error state, with `IBV_EVENT_QP_FATAL`.
    pub fn inject_error(&mut self, number: Qpn) {
        if let Some(qp) = self.qps.get_mut(&number) {
            qp.inject_error(&mut self.common);
        }
    }

    /// Replaces the faults of the packets that a queue pair sends.
    pub fn set_faults(&mut self, number: Qpn, faults: Option<Arc<QpFaults>>) {
        if let Some(qp) = self.qps.get_mut(&number) {
            qp.set_faults(faults, &mut self.common);
        }
    }

    /// From now on, answers for the receive QPs of an XRC domain.
    pub fn join_domain(&mut self, member: Member) {
        for port in &member.ports {
            self.note_port(port);
        }
        self.domains.insert(member.domain.block, Arc::new(member));
    }

    /// The domain has no SRQ left here.
    pub fn leave_domain(&mut self, block: Block) {
        self.domains.remove(&block);
        self.follow_domain(block);
    }

    /// Brings the replicas of a domain's QPs up to date, and drops those of QPs that have ended.
    pub fn follow_domain(&mut self, block: Block) {
        let member = self.domains.get(&block);
        let mut ended = Vec::new();
        for (&number, qp) in self.qps.iter_mut().filter(|(it, _)| Block::of(it.get()) == block) {
            if member.is_some_and(|member| member.domain.has_qp(number)) {
                qp.follow_domain(&mut self.common);
            } else {
                ended.push(number);
            }
        }
        for number in ended {
            let _ = self.destroy_qp(number);
        }
    }

    /// Makes sure that the engine has a replica of this receive QP.
    pub fn replicate(&mut self, number: Qpn) -> Result<(), Error> {
        if self.qps.contains_key(&number) {
            return Ok(());
        }
        let member =
            self.domains.get(&Block::of(number.get())).filter(|it| it.domain.has_qp(number));
        self.add_qp(Qp::replica_of(number, member.ok_or(NO_SUCH_QP)?.clone())).map(drop)
    }

    /// `number` is not in use, and the engine has joined the SRQ's domain.
    pub fn add_srq(&mut self, number: Qpn, srq: XrcSrq) -> Result<(), Error> {
        heap::grow(|| self.srqs.try_reserve(1))?;
        self.srqs.insert(number, srq);
        Ok(())
    }

    pub fn remove_srq(&mut self, number: Qpn) {
        let Some(srq) = self.srqs.remove(&number) else { return };
        for qp in self.qps.values_mut().filter(|qp| Block::of(qp.number().get()) == srq.domain) {
            qp.forget_srq(&srq, &mut self.common);
        }
    }

    /// The queue pairs that are attached to a multicast group.
    pub fn members(&self, group: &Gid) -> &[Qpn] {
        self.groups.get(group).map_or(&[], Vec::as_slice)
    }

    pub fn groups_of(&self, number: Qpn) -> impl Iterator<Item = Gid> {
        self.groups
            .iter()
            .filter(move |(_, members)| members.contains(&number))
            .map(|(group, _)| *group)
    }

    /// Attaches a QP to a multicast group. Attaching twice is the same as once.
    pub fn attach(&mut self, number: Qpn, group: Gid) -> Result<(), Error> {
        Error::check(self.qp(number)?.init().qp_type == QpType::Ud, "only UD QPs join groups")?;
        Error::check(group.is_multicast(), "the GID is not a multicast address")?;
        match self.members(&group) {
            members if members.contains(&number) => return Ok(()),
            [] if self.groups.len() >= limits::MAX_MULTICAST_GROUPS as usize => {
                return Err(Error::Full("max_mcast_grp groups are in use"));
            }
            members if members.len() >= limits::MAX_GROUP_MEMBERS as usize => {
                return Err(Error::Full("max_mcast_qp_attach QPs are attached to the group"));
            }
            _ => self.groups.entry(group).or_default().push(number),
        }
        Ok(())
    }

    pub fn detach(&mut self, number: Qpn, group: Gid) -> Result<(), Error> {
        Error::check(
            self.members(&group).contains(&number),
            "the QP is not attached to the group",
        )?;
        let members = self.groups.entry(group).or_default();
        members.retain(|member| *member != number);
        if members.is_empty() {
            self.groups.remove(&group);
        }
        Ok(())
    }

    /// Copies the staged writes to their regions. That comes before all else but further staging.
    #[inline(always)]
    fn land_writes(&mut self) {
        if let Some(qp) = self.common.staging.writer().and_then(|it| self.qps.get_mut(&it)) {
            qp.land_writes(&mut self.common);
            self.run_queue.enqueue(qp);
        }
    }

    /// Takes one burst from the queue.
    #[inline(always)]
    pub fn receive(&mut self, arrival: &Arrival) {
        let destination = arrival.header.destination;
        let is_write = matches!(arrival.header.operation, Operation::Write { .. });
        let staging = &self.common.staging;
        if staging.writer().is_some_and(|it| it != destination || !is_write || staging.is_full()) {
            self.land_writes();
        }
        if arrival.header.qp_type == QpType::XrcSend {
            self.receive_xrc(arrival);
        } else if destination == Qpn::MULTICAST {
            self.receive_multicast(arrival);
        } else if let Some(qp) = self.qps.get_mut(&destination) {
            qp.receive(arrival, &mut self.common);
            self.run_queue.enqueue(qp);
        } else {
            self.count_unknown_qp(arrival);
        }
    }

    #[inline(never)]
    fn receive_xrc(&mut self, arrival: &Arrival) {
        let Header { destination, srqn, .. } = *arrival.header;
        let block = Block::of(destination.get());
        // A request is misled while its SRQ's process has no socket yet. It must then come again.
        let is_misled = |member: &Arc<Member>| (member.is_elsewhere)(srqn);
        if !self.srqs.contains_key(&srqn) && self.domains.get(&block).is_none_or(is_misled)
            || self.replicate(destination).is_err()
        {
            return self.count_unknown_qp(arrival);
        }
        let Some(qp) = self.qps.get_mut(&destination) else { return };
        let srq = self.srqs.get(&srqn).filter(|srq| srq.domain == block);
        qp.receive_xrc(arrival, srq, &mut self.common);
        self.run_queue.enqueue(qp);
    }

    /// Each port gets its own copy of a multicast packet, so other ports' members are skipped.
    #[inline(never)]
    fn receive_multicast(&mut self, arrival: &Arrival) {
        let Some(members) = self.groups.get(&arrival.path.dgid) else { return };
        for number in members {
            if let Some(qp) = self.qps.get_mut(number)
                && arrival.port == Some(qp.port().id())
            {
                qp.receive(arrival, &mut self.common);
                self.run_queue.enqueue(qp);
            }
        }
    }

    #[cold]
    fn count_unknown_qp(&self, arrival: &Arrival) {
        let is_addressed = |port: &&Port| match arrival.path.lrh {
            Some(lrh) => PortCache::on(port, 0).has_lid(lrh.dlid),
            None => !port.is_infiniband() && port.has_gid(&arrival.path.dgid),
        };
        let port = self.ports.iter().find(is_addressed);
        if arrival.is_corrupt() {
            let member = self.members(&arrival.path.dgid).first().and_then(|it| self.qps.get(it));
            if let Some(port) = port.or(member.map(|qp| qp.port())) {
                port.count(Counter::DroppedBadIcrc, 1);
            }
        } else if let Some(port) = port {
            port.count(Counter::DroppedUnknownQp, 1);
        }
    }

    /// Whether [`Self::transmit`] would do nothing.
    #[inline]
    pub fn is_idle(&self) -> bool {
        let common = &self.common;
        self.run_queue.ready.is_empty()
            && self.run_queue.blocked.is_empty()
            && common.delayed.is_empty()
            && common.batching.is_empty()
            && common.staging.writer().is_none()
            && common.revocations.is_empty()
            && common.failed.is_empty()
            && common.withholding.is_empty()
            && common.pending_tx.is_empty()
            && !common.windows.has_opened()
    }

    /// Sends, a burst from each queue pair in turn, until all are done or out of room.
    /// It may leave work for a caller that is coming back.
    #[inline]
    pub fn transmit(&mut self, caller: Caller, queue: &mut impl Queue) {
        if !self.is_idle() {
            self.give_turns(caller, queue);
        }
    }

    #[inline(never)]
    fn give_turns(&mut self, caller: Caller, queue: &mut impl Queue) {
        self.land_writes();
        self.revoke(queue);
        if !self.common.is_posting {
            self.common.delayed.append(&mut self.common.batching);
        }
        while let Some(number) = self.common.delayed.pop() {
            if let Some(qp) = self.qps.get_mut(&number) {
                self.run_queue.enqueue(qp);
            }
        }
        self.common.may_delay = caller == Caller::Answering;
        let mut retries = self.run_queue.blocked.len();
        loop {
            let is_retry = retries > 0;
            let list =
                if is_retry { &mut self.run_queue.blocked } else { &mut self.run_queue.ready };
            let Some(number) = list.pop_front() else {
                let Some(number) = self.common.windows.next_waiter() else { break };
                if let Some(qp) = self.qps.get_mut(&number) {
                    qp.on_window_open();
                    self.run_queue.enqueue(qp);
                }
                continue;
            };
            retries -= usize::from(is_retry);
            let Some(qp) = self.qps.get_mut(&number) else { continue };
            match qp.turn(queue, &mut self.common) {
                Turn::Idle => qp.set_queued(false),
                Turn::Again => self.run_queue.ready.push_back(number),
                Turn::Blocked => {
                    self.run_queue.blocked.push_back(number);
                    // The other QPs most likely wait for the same room.
                    if caller != Caller::Leaving {
                        retries = 0;
                    }
                }
            }
        }
        self.common.is_posting = false;
        queue.flush();
        if !self.common.withholding.is_empty() {
            self.release_receives();
        }
        if !self.common.pending_tx.is_empty() {
            self.release_sends(queue.tx_counts().completed);
        }
        self.revoke(queue);
        while let Some(number) = self.common.failed.pop() {
            if let Some(qp) = self.qps.get_mut(&number) {
                qp.finish_failing(queue, &mut self.common);
            }
        }
    }

    /// Shows the program the messages whose ACKs have left.
    fn release_receives(&mut self) {
        let mut withholding = std::mem::take(&mut self.common.withholding);
        withholding.retain(|number| {
            let Some(qp) = self.qps.get_mut(number) else { return false };
            qp.release_receives(&mut self.common)
        });
        self.common.withholding = withholding;
    }

    /// Shows the program the send completions whose payload the queue has read.
    fn release_sends(&mut self, completed: u64) {
        let mut pending = std::mem::take(&mut self.common.pending_tx);
        pending.retain(|number| {
            let Some(qp) = self.qps.get_mut(number) else { return false };
            qp.release_sends(completed, &mut self.common)
        });
        self.common.pending_tx = pending;
    }

    #[inline(always)]
    fn revoke(&mut self, queue: &mut impl Queue) {
        while let Some(number) = self.common.revocations.pop() {
            if let Some(peers) = queue.local_peers() {
                peers.revoke(Scope::Qp(number));
            }
        }
    }

    /// Takes the ACKs in the receipts of all peers. Call it when a peer's process has ended.
    pub fn read_receipts(&mut self, queue: &mut impl Queue) {
        for qp in self.qps.values_mut() {
            qp.read_receipt(queue, &mut self.common);
            self.run_queue.enqueue(qp);
        }
    }

    /// Whether a queue pair waits for room in the queue.
    pub fn is_blocked(&self) -> bool {
        !self.run_queue.blocked.is_empty()
    }

    /// When [`Self::expire`] is next due.
    #[inline]
    pub fn deadline(&self) -> Option<Duration> {
        self.common.timers.earliest()
    }

    /// Acts on the deadlines that have passed. Receive first, or a late look is taken for a loss.
    pub fn expire(&mut self, queue: &mut impl Queue) {
        let now = self.common.timers.now();
        self.common.timers.end_moderation(now);
        while let Some((number, timer)) = self.common.timers.expired(now)
            && let Some(qp) = self.qps.get_mut(&number)
        {
            qp.expire(timer, now, queue, &mut self.common);
            self.run_queue.enqueue(qp);
        }
    }
}
