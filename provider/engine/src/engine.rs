//! A set of queue pairs that take turns at one back end.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;
use uhca_control::counters::Counter;
use uhca_hal::direct::Scope;
use uhca_hal::{Arrival, Backend, Port, Seat, heap};
use uhca_wire::{Gid, Qpn, Service};

use crate::congestion::{Totals, Windows};
use crate::keys::{Checker, Keys};
use crate::qp::{Change, Common, Qp, Setup, Turn};
use crate::timers::Timers;
use crate::{Clock, Error, RecvRequest, SendRequest, limits};

const NO_SUCH_QP: Error = Error::Invalid("no such QP");

/// The queue pairs that have something to send. Idle ones cost no time.
#[derive(Default)]
struct Line {
    ready: VecDeque<Qpn>,
    /// Those that found no room at the back end.
    blocked: VecDeque<Qpn>,
}

impl Line {
    #[inline(always)]
    fn join(&mut self, qp: &mut Qp) {
        if !qp.queued && qp.wants_turn() {
            qp.queued = true;
            self.ready.push_back(qp.number());
        }
    }
}

/// What the caller of [`Engine::transmit`] does next.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Caller {
    /// It may sleep until it is woken.
    Leaving,
    /// It calls again soon.
    Polling,
    /// It calls again soon, and perhaps with the answer to a message, which can carry the ACK.
    Answering,
}

/// After any call that takes `&mut self`, call [`Self::transmit`] and look at [`Self::deadline`].
pub struct Engine {
    qps: FxHashMap<Qpn, Box<Qp>>,
    groups: FxHashMap<Gid, Vec<Qpn>>,
    line: Line,
    common: Common,
    /// The ports in use, for counting packets that name no queue pair.
    ports: Vec<Port>,
}

impl Engine {
    /// The engines of one process have the same `keys` and `totals`.
    pub fn new(keys: Arc<Keys>, totals: Arc<Totals>, clock: Clock) -> Self {
        let common = Common {
            checker: Checker::new(keys),
            timers: Timers::new(clock),
            windows: Windows::new(totals),
            retractions: Vec::new(),
            failed: Vec::new(),
            withholding: Vec::new(),
            delayed: Vec::new(),
            may_delay: false,
        };
        let (qps, groups, line, ports) = Default::default();
        Self { qps, groups, line, common, ports }
    }

    /// `number` is not in use, and `port` is any port of the queue pair's device.
    pub fn create_qp(&mut self, number: Qpn, setup: Setup, port: Port) -> Result<&Qp, Error> {
        self.note_port(&port);
        let qp = Box::new(Qp::new(number, setup, port)?);
        let count = self.qps.len() + 1;
        heap::grow(|| self.qps.try_reserve(1))?;
        for line in [&mut self.line.ready, &mut self.line.blocked] {
            heap::grow(|| line.try_reserve(count - line.len()))?;
        }
        Ok(self.qps.entry(number).or_insert(qp))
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
        let mut qp = self.qps.remove(&number).ok_or(NO_SUCH_QP)?;
        qp.reset(&mut self.common);
        if qp.queued {
            self.line.ready.retain(|queued| *queued != number);
            self.line.blocked.retain(|queued| *queued != number);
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
        self.line.join(qp);
        Ok(())
    }

    pub fn modify_qp(&mut self, number: Qpn, change: Change) -> Result<(), Error> {
        change.port.iter().for_each(|port| self.note_port(port));
        self.with_qp(number, |qp, common| qp.modify(change, common))
    }

    #[inline(always)]
    pub fn post_send(&mut self, number: Qpn, request: SendRequest) -> Result<(), Error> {
        self.with_qp(number, |qp, _| qp.post_send(request))
    }

    /// Finds the memory for `count` requests that are to be posted all or none.
    #[inline]
    pub fn reserve_sends(&mut self, number: Qpn, count: usize) -> Result<(), Error> {
        self.qps.get_mut(&number).ok_or(NO_SUCH_QP)?.reserve_sends(count)
    }

    #[inline]
    pub fn post_recv(&mut self, number: Qpn, request: RecvRequest) -> Result<(), Error> {
        self.qps.get_mut(&number).ok_or(NO_SUCH_QP)?.post_recv(request)
    }

    /// Puts the queue pairs of deleted devices into the error state, which flushes their work.
    pub fn fail_removed(&mut self) {
        for qp in self.qps.values_mut().filter(|qp| qp.port().page().is_removed()) {
            qp.fail_fatally(&mut self.common);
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

    /// Attaching twice is the same as once.
    pub fn attach(&mut self, number: Qpn, group: Gid) -> Result<(), Error> {
        Error::check(self.qp(number)?.setup().service == Service::Ud, "only UD QPs join groups")?;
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

    /// Takes one burst from the back end.
    #[inline]
    pub fn receive(&mut self, arrival: &Arrival) {
        let is_multicast = arrival.header.destination == Qpn::MULTICAST;
        let mut deliver = |number: &Qpn| {
            let qp = self.qps.get_mut(number)?;
            if !is_multicast || qp.hears(arrival) {
                qp.receive(arrival, &mut self.common);
                self.line.join(qp);
            }
            Some(())
        };
        let is_addressed = |port: &&Port| match arrival.path.lrh {
            Some(lrh) => Seat::on(port, 0).has_lid(lrh.dlid),
            None => !port.is_infiniband() && port.has_gid(&arrival.path.dgid),
        };
        if is_multicast {
            for member in self.groups.get(&arrival.path.dgid).into_iter().flatten() {
                deliver(member);
            }
        } else if deliver(&arrival.header.destination).is_none()
            && let Some(port) = self.ports.iter().find(is_addressed)
        {
            port.count(Counter::DroppedUnknownQp, 1);
        }
    }

    /// Sends, a burst from each queue pair in turn, until all are done or out of room.
    /// It may leave work for a caller that is coming back.
    #[inline]
    pub fn transmit(&mut self, caller: Caller, backend: &mut impl Backend) {
        let (common, line) = (&self.common, &self.line);
        let is_idle = line.ready.is_empty()
            && line.blocked.is_empty()
            && common.delayed.is_empty()
            && common.retractions.is_empty()
            && common.failed.is_empty()
            && common.withholding.is_empty()
            && !common.windows.has_opened();
        if !is_idle {
            self.give_turns(caller, backend);
        }
    }

    #[inline(never)]
    fn give_turns(&mut self, caller: Caller, backend: &mut impl Backend) {
        self.retract(backend);
        while let Some(number) = self.common.delayed.pop() {
            self.qps.get_mut(&number).into_iter().for_each(|qp| self.line.join(qp));
        }
        self.common.may_delay = caller == Caller::Answering;
        let mut retries = self.line.blocked.len();
        loop {
            let is_retry = retries > 0;
            let line = if is_retry { &mut self.line.blocked } else { &mut self.line.ready };
            let Some(number) = line.pop_front() else {
                let Some(number) = self.common.windows.next_waiter() else { break };
                if let Some(qp) = self.qps.get_mut(&number) {
                    qp.call();
                    self.line.join(qp);
                }
                continue;
            };
            retries -= usize::from(is_retry);
            let Some(qp) = self.qps.get_mut(&number) else { continue };
            match qp.turn(backend, &mut self.common) {
                Turn::Idle => qp.queued = false,
                Turn::Again => self.line.ready.push_back(number),
                Turn::Blocked => {
                    self.line.blocked.push_back(number);
                    // The others most likely wait for the same room.
                    if caller != Caller::Leaving {
                        retries = 0;
                    }
                }
            }
        }
        backend.flush();
        if !self.common.withholding.is_empty() {
            self.release_completions();
        }
        self.retract(backend);
        while let Some(number) = self.common.failed.pop() {
            if let Some(qp) = self.qps.get_mut(&number) {
                qp.finish_failing(backend, &mut self.common);
            }
        }
    }

    /// Shows the program the messages whose ACKs have left.
    fn release_completions(&mut self) {
        let mut withholding = std::mem::take(&mut self.common.withholding);
        withholding.retain(|number| {
            let Some(qp) = self.qps.get_mut(number) else { return false };
            if qp.owes_ack() {
                return true;
            }
            qp.release_completions();
            qp.settle(&mut self.common);
            false
        });
        self.common.withholding = withholding;
    }

    #[inline(always)]
    fn retract(&mut self, backend: &mut impl Backend) {
        while let Some(number) = self.common.retractions.pop() {
            backend.retract(Scope::Qp(number));
        }
    }

    /// Takes the ACKs in the receipts of all peers. Call it when a peer's process has ended.
    pub fn read_receipts(&mut self, backend: &mut impl Backend) {
        for qp in self.qps.values_mut() {
            qp.read_receipt(backend, &mut self.common);
            qp.settle(&mut self.common);
            self.line.join(qp);
        }
    }

    /// Whether a queue pair waits for room at the back end.
    pub fn is_blocked(&self) -> bool {
        !self.line.blocked.is_empty()
    }

    /// When [`Self::expire`] is next due.
    #[inline]
    pub fn deadline(&self) -> Option<Duration> {
        self.common.timers.earliest()
    }

    /// Acts on the deadlines that have passed. Receive first, or a late look is taken for a loss.
    pub fn expire(&mut self, backend: &mut impl Backend) {
        let now = self.common.timers.now();
        while let Some(qp) =
            self.common.timers.expired(now).and_then(|number| self.qps.get_mut(&number))
        {
            qp.expire(now, backend, &mut self.common);
            self.line.join(qp);
        }
    }
}
