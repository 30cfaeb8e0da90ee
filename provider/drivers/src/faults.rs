//! Injected loss, corruption, duplication, reordering, delay and a limited rate, around any queue.

mod pacer;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use uhca_pages::counters::Counter;
use uhca_pages::faults::PacketFaults;
use uhca_pages::shared::Page;
use uhca_wire::{Header, Operation, Qpn};

use self::pacer::Pacer;
use uhca_hal::direct::Direct;
use uhca_hal::receipt::{Inquiry, Responder};
use uhca_hal::{
    Arrival, LocalPeers, Memory, Port, Queue, Route, RouteLimits, TxCounts, TxError, earlier,
    memory,
};

use crate::cable_loss::CableLoss;

/// No burst is taken once so many packets are held: for one flow, and for all. The first bound
/// keeps a peer that takes nothing from using up the room of the others.
const FLOW_ROOM: usize = 2048;
const ROOM: usize = 8 * FLOW_ROOM;
/// How long a reordered packet waits for another to overtake it.
const REORDER_WAIT: Duration = Duration::from_millis(1);

/// What is done to one packet.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
struct Impairment {
    lost: bool,
    doubled: bool,
    late: bool,
    /// The packet leaves the port, and a cable of the subnet loses it.
    lost_on_cable: bool,
    corrupt: bool,
}

/// The settings of one port, and how far their pattern has come.
struct Injector {
    port: Port,
    generation: u64,
    faults: PacketFaults,
    random: fastrand::Rng,
    /// Corruption has its own numbers, so that it leaves the pattern of the other faults alone.
    random_corruption: fastrand::Rng,
    pacer: Option<Pacer>,
}

impl Injector {
    fn new(port: &Port, port_clocks: Option<&Arc<Page>>) -> Self {
        let (generation, faults) = port.page().faults(port.number());
        Self {
            port: port.clone(),
            generation,
            faults,
            random: fastrand::Rng::with_seed(faults.seed),
            random_corruption: fastrand::Rng::with_seed(!faults.seed),
            pacer: Pacer::new(faults.rate_kbit, port.id(), port_clocks),
        }
    }

    /// Always draws three numbers, so that one chance does not shift the pattern of another.
    fn draw(&mut self, is_lost_by_qp: bool) -> Impairment {
        let PacketFaults { loss, duplicate, reorder, .. } = self.faults;
        let [lost, doubled, late] = [loss, duplicate, reorder]
            .map(|chance| self.random.u32(..PacketFaults::CERTAIN) < chance);
        let lost = lost || is_lost_by_qp;
        let corrupt = self.random_corruption.u32(..PacketFaults::CERTAIN) < self.faults.corrupt;
        Impairment {
            lost,
            doubled: doubled && !lost,
            late: late && !lost,
            corrupt: corrupt && !lost,
            lost_on_cable: false,
        }
    }
}

#[derive(Clone)]
struct Burst {
    route: Route,
    header: Header,
    /// The payload is this part of a copy, which the other parts of its burst share.
    part: Range<usize>,
    bytes: Arc<Vec<u8>>,
    is_corrupt: bool,
}

impl Burst {
    fn packets(&self) -> usize {
        self.route.mtu.packets(self.part.len()) as usize
    }

    /// Says whether the burst is done with, be it sent or lost.
    fn send(&mut self, queue: &mut impl Queue) -> bool {
        if !self.route.port.is_active() {
            self.route.port.count(Counter::DroppedPortDown, 1);
            return true;
        }
        let payload = &[Memory::of(&self.bytes[self.part.clone()])];
        let sent = match self.is_corrupt {
            true => queue.transmit_corrupt(&mut self.route, &self.header, payload),
            false => queue.transmit(&mut self.route, &self.header, payload),
        };
        match sent {
            Ok(()) => {}
            Err(TxError::Busy | TxError::Unresolved) => return false,
            Err(_) => self.route.port.count(Counter::DroppedNoRoute, 1),
        }
        true
    }
}

/// When a burst is due, and its turn among those of that time.
type Slot = (Duration, u64);

/// What is held between one queue pair and another.
#[derive(Default)]
struct Flow {
    queue: BTreeMap<Slot, Burst>,
    turns: u64,
    packets: usize,
    /// The reordered packets that nothing has overtaken yet.
    late: Vec<Slot>,
}

impl Flow {
    fn insert(&mut self, due: Duration, burst: Burst) -> Slot {
        self.turns += 1;
        self.queue.insert((due, self.turns), burst);
        (due, self.turns)
    }

    fn hold(&mut self, due: Duration, burst: Burst, late: bool) {
        self.packets += burst.packets();
        if late {
            let slot = self.insert(due + REORDER_WAIT, burst);
            return self.late.push(slot);
        }
        self.insert(due, burst);
        for slot in std::mem::take(&mut self.late) {
            if let Some(overtaken) = self.queue.remove(&slot) {
                self.insert(due, overtaken);
            }
        }
    }

    /// Sends what is due by `time`, until the inner queue has no room.
    fn release(&mut self, time: Duration, queue: &mut impl Queue) {
        while let Some(mut first) = self.queue.first_entry()
            && first.key().0 <= time
            && first.get_mut().send(queue)
        {
            self.packets -= first.remove().packets();
        }
        self.late.retain(|slot| self.queue.contains_key(slot));
    }
}

/// A queue that does to each packet what the [`PacketFaults`] of its port ask for.
///
/// One seed and one sequence of packets give one pattern, however the packets are cut into bursts
/// and however often there is no room.
pub struct Faults<Q> {
    inner: Q,
    clock: Box<dyn Fn() -> Duration + Send>,
    injectors: Vec<Injector>,
    cables: CableLoss,
    port_clocks: Option<Arc<Page>>,
    /// The flows by source and destination QP. An empty flow is removed.
    flows: BTreeMap<(u32, u32), Flow>,
    packets: usize,
    /// Whether the caller waits for room here, which the inner queue knows nothing of.
    has_refused: bool,
    deadline: Option<Duration>,
}

impl<Q: Queue> Faults<Q> {
    /// [`Queue::deadline`] is in the time of `clock`.
    pub fn new(inner: Q, clock: impl Fn() -> Duration + Send + 'static) -> Self {
        Self {
            inner,
            clock: Box::new(clock),
            injectors: Vec::new(),
            cables: CableLoss::default(),
            port_clocks: None,
            flows: BTreeMap::new(),
            packets: 0,
            has_refused: false,
            deadline: None,
        }
    }

    /// Shares the rate of each port with the other queues that have this page of
    /// [`PortClocks`](uhca_pages::port_clocks::PortClocks).
    pub fn share_port_clocks(&mut self, page: Arc<Page>) {
        self.port_clocks = Some(page);
    }

    /// Sends at once what is held of a queue pair that is going away. Its process may exit next,
    /// and a network would still deliver what is under way, such as the last acknowledgement.
    pub fn release_delayed(&mut self, source: Qpn) {
        if !self.flows.is_empty() {
            self.release(Some(source));
            self.inner.flush();
        }
    }

    pub fn inner_mut(&mut self) -> &mut Q {
        &mut self.inner
    }

    fn injector(&mut self, port: &Port) -> &mut Injector {
        let index =
            self.injectors.iter().position(|injector| injector.port == *port).unwrap_or_else(
                || {
                    self.injectors.push(Injector::new(port, self.port_clocks.as_ref()));
                    self.injectors.len() - 1
                },
            );
        let injector = &mut self.injectors[index];
        if injector.generation != port.page().faults_generation(port.number()) {
            *injector = Injector::new(port, self.port_clocks.as_ref());
        }
        injector
    }

    /// Delay and duplicates do not make a route lossy, since a sender that expects loss would
    /// mistake a delay for one.
    #[cold]
    fn tighten(&mut self, route: &Route, mut limits: RouteLimits) -> RouteLimits {
        let Injector { faults, pacer, .. } = self.injector(&route.port);
        limits.lossy |= route.injected_loss() != 0 || faults.reorder != 0;
        if let Some(pacer) = pacer {
            limits.burst = limits.burst.min(pacer.burst(route.mtu));
        }
        limits
    }

    #[cold]
    fn transmit_with_faults(
        &mut self,
        route: &mut Route,
        header: &Header,
        payload: &[Memory],
    ) -> Result<(), TxError> {
        if route.has_lost_gid() {
            return Err(TxError::NoRoute);
        }
        // An adapter puts an ACK between two packets. Here it would wait for whole bursts, while the
        // peer's timer runs.
        if matches!(header.operation, Operation::Acknowledge(_)) {
            return self.impair(route, header, payload);
        }
        let bytes = route.bytes_on_link(header, memory::total(payload));
        let now = (self.clock)();
        if let Some(pacer) = &mut self.injector(&route.port).pacer
            && let Err(turn) = pacer.admit(bytes, now)
        {
            self.deadline = earlier(self.deadline, Some(turn));
            return Err(TxError::Paced);
        }
        self.impair(route, header, payload)?;
        if let Some(pacer) = &mut self.injector(&route.port).pacer {
            pacer.on_sent(bytes);
        }
        Ok(())
    }

    fn impair(
        &mut self,
        route: &mut Route,
        header: &Header,
        payload: &[Memory],
    ) -> Result<(), TxError> {
        if self.flows.is_empty() && route.is_only_slowed() {
            return self.inner.transmit(route, header, payload);
        }
        self.hold(route, header, payload)
    }

    #[cold]
    fn hold(
        &mut self,
        route: &mut Route,
        header: &Header,
        payload: &[Memory],
    ) -> Result<(), TxError> {
        // All errors are returned before the injector draws, or they would shift the pattern.
        let ends = (route.source.get(), header.destination.get());
        if self.packets >= ROOM || self.flows.get(&ends).is_some_and(|it| it.packets >= FLOW_ROOM) {
            self.has_refused = true;
            return Err(TxError::Busy);
        }
        // A datagram completes once it is held, and its program may then end before the answer comes.
        if !self.inner.is_resolved(route, header) {
            return Err(TxError::Unresolved);
        }
        let bytes = Arc::new(memory::to_vec(payload)?);
        // What the inner queue notes on the copies of the route is lost, so let it look now.
        self.inner.route_limits(route);
        if header.qp_type.is_reliable() && route.flight.before.is_none() {
            self.inner.inquire(route, header.destination);
        }
        route.flight.last = None;
        let now = (self.clock)();
        let injector = self.injector(&route.port);
        let of_qp = route.port.qp_faults();
        let due = now + injector.faults.delay() + of_qp.map_or(Duration::ZERO, |it| it.delay);
        let mut impairments: Vec<_> = (0..route.mtu.packets(bytes.len()))
            .map(|_| injector.draw(of_qp.is_some_and(|it| it.loses_packet())))
            .collect();
        for impairment in impairments.iter_mut().filter(|it| !it.lost) {
            impairment.lost_on_cable = self.cables.loses(route);
        }

        let mtu = route.mtu.bytes();
        let mut end = 0;
        for run in impairments.chunk_by(|a, b| [*a, *b] == [Impairment::default(); 2]) {
            let impairment = run[0];
            let start = end;
            end += run.len();
            route.port.count(Counter::InjectedLosses, impairment.lost.into());
            route.port.count(Counter::InjectedDuplicates, impairment.doubled.into());
            route.port.count(Counter::InjectedReorders, impairment.late.into());
            route.port.count(Counter::InjectedCorruptions, impairment.corrupt.into());
            if impairment.lost {
                continue;
            }
            let burst = Burst {
                route: route.clone(),
                header: header.part(start as u32, end == impairments.len()),
                part: start * mtu..bytes.len().min(end * mtu),
                bytes: bytes.clone(),
                is_corrupt: impairment.corrupt,
            };
            if impairment.lost_on_cable {
                route.count_cable_loss(&burst.header, burst.part.len());
                continue;
            }
            for copy in std::iter::repeat_n(burst, 1 + usize::from(impairment.doubled)) {
                self.packets += copy.packets();
                self.flows.entry(ends).or_default().hold(due, copy, impairment.late);
            }
        }
        Ok(())
    }

    /// Hands on what is due, and all that `hurried` has sent.
    #[cold]
    fn release(&mut self, hurried: Option<Qpn>) {
        let now = (self.clock)();
        let hurried = hurried.map(|source| source.get());
        self.flows.retain(|(source, _), flow| {
            let time = if hurried == Some(*source) { Duration::MAX } else { now };
            flow.release(time, &mut self.inner);
            !flow.queue.is_empty()
        });
        let before = self.packets;
        self.packets = self.flows.values().map(|flow| flow.packets).sum();
        // What is overdue waits for room, of which the inner queue gives notice.
        let firsts = self.flows.values().filter_map(|flow| flow.queue.keys().next());
        self.deadline = firsts.map(|slot| slot.0).filter(|due| *due > now).min();
        if self.packets < before && std::mem::take(&mut self.has_refused) {
            self.deadline = Some(now);
        }
        for pacer in self.injectors.iter_mut().filter_map(|it| it.pacer.as_mut()) {
            self.deadline = earlier(self.deadline, pacer.take_deadline(now));
        }
    }

    /// Whether [`Self::release`] has anything to do.
    #[inline]
    fn is_at_work(&self) -> bool {
        self.packets != 0 || self.deadline.is_some()
    }
}

impl<Q: Queue> Queue for Faults<Q> {
    #[inline(always)]
    fn route_limits(&mut self, route: &mut Route) -> RouteLimits {
        let limits = self.inner.route_limits(route);
        if route.has_faults() { self.tighten(route, limits) } else { limits }
    }

    #[inline]
    fn transmit(
        &mut self,
        route: &mut Route,
        header: &Header,
        payload: &[Memory],
    ) -> Result<(), TxError> {
        if route.has_faults() {
            return self.transmit_with_faults(route, header, payload);
        }
        self.inner.transmit(route, header, payload)
    }

    #[inline(always)]
    fn transmit_at_once(&mut self, route: &mut Route, header: &Header, payload: Memory) -> bool {
        !route.has_faults() && self.inner.transmit_at_once(route, header, payload)
    }

    #[inline(always)]
    fn flush(&mut self) {
        if self.is_at_work() {
            self.release(None);
        }
        self.inner.flush();
    }

    #[inline(always)]
    fn receive(&mut self, deliver: &mut impl FnMut(&Arrival)) -> bool {
        if self.is_at_work() {
            self.flush();
        }
        self.inner.receive(deliver)
    }

    fn arm(&mut self, wake: bool) {
        self.inner.arm(wake);
    }

    fn woken(&mut self, token: u32) {
        self.inner.woken(token);
    }

    #[inline(always)]
    fn direct(&mut self, route: &mut Route, peer: Qpn) -> Option<&mut dyn Direct> {
        if route.has_faults() { None } else { self.inner.direct(route, peer) }
    }

    fn inquire(&mut self, route: &mut Route, peer: Qpn) -> Inquiry {
        let mut inquiry = self.inner.inquire(route, peer);
        // The peer may be behind, but not with anything that this port has sent.
        if route.injected_loss() == PacketFaults::CERTAIN || route.has_lost_gid() {
            inquiry.responder = Responder::Gone;
        }
        inquiry
    }

    #[inline(always)]
    fn local_peers(&mut self) -> Option<&mut dyn LocalPeers> {
        self.inner.local_peers()
    }

    #[inline(always)]
    fn tx_counts(&mut self) -> TxCounts {
        self.inner.tx_counts()
    }

    fn mark_backlog(&mut self) {
        self.inner.mark_backlog();
    }

    fn has_backlog(&self) -> bool {
        self.inner.has_backlog()
    }

    #[inline(always)]
    fn deadline(&self) -> Option<Duration> {
        earlier(self.deadline, self.inner.deadline())
    }
}

#[cfg(test)]
mod tests;
