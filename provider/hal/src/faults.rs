//! Injected loss, duplication, reordering and delay, around any back end.

use std::collections::BTreeMap;
use std::ops::Range;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::Duration;

use uhca_control::counters::Counter;
use uhca_control::faults::PacketFaults;
use uhca_wire::{Header, Qpn, Service};

use crate::direct::{Direct, Scope};
use crate::receipt::{Inquiry, Responder};
use crate::{Arrival, Backend, Memory, Port, Profile, Refusal, Route, earlier, memory};

/// No burst is taken once so many packets are held: for one flow, and for all. The first bound
/// keeps a peer that takes nothing from using up the room of the others.
const FLOW_ROOM: usize = 2048;
const ROOM: usize = 8 * FLOW_ROOM;
/// How long a reordered packet waits for another to overtake it.
const DETOUR: Duration = Duration::from_millis(1);

/// What befalls one packet.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
struct Fate {
    lost: bool,
    doubled: bool,
    late: bool,
}

/// The settings of one port, and how far their pattern has come.
struct Dice {
    port: Port,
    edition: u64,
    faults: PacketFaults,
    random: fastrand::Rng,
}

impl Dice {
    fn new(port: &Port) -> Self {
        let (edition, faults) = port.page().faults(port.number());
        Self { port: port.clone(), edition, faults, random: fastrand::Rng::with_seed(faults.seed) }
    }

    /// Always three throws, so that one chance does not shift the pattern of another.
    fn throw(&mut self) -> Fate {
        let PacketFaults { loss, duplicate, reorder, .. } = self.faults;
        let [lost, doubled, late] = [loss, duplicate, reorder]
            .map(|chance| self.random.u32(..PacketFaults::CERTAIN) < chance);
        Fate { lost, doubled: doubled && !lost, late: late && !lost }
    }
}

#[derive(Clone)]
struct Burst {
    route: Route,
    header: Header,
    /// The payload is this part of a copy, which the other parts of its burst share.
    part: Range<usize>,
    bytes: Arc<Vec<u8>>,
}

impl Burst {
    fn packets(&self) -> usize {
        self.route.mtu.packets(self.part.len()) as usize
    }

    /// Says whether the burst is done with, be it sent or lost.
    fn send(&mut self, backend: &mut impl Backend) -> bool {
        if !self.route.port.is_active() {
            self.route.port.count(Counter::DroppedPortDown, 1);
            return true;
        }
        match backend.transmit(
            &mut self.route,
            &self.header,
            &[Memory::of(&self.bytes[self.part.clone()])],
        ) {
            Ok(()) => {}
            Err(Refusal::Busy) => return false,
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
            let slot = self.insert(due + DETOUR, burst);
            return self.late.push(slot);
        }
        self.insert(due, burst);
        for slot in std::mem::take(&mut self.late) {
            if let Some(overtaken) = self.queue.remove(&slot) {
                self.insert(due, overtaken);
            }
        }
    }

    /// Sends what is due by `time`, until the back end has no room.
    fn release(&mut self, time: Duration, backend: &mut impl Backend) {
        while let Some(mut first) = self.queue.first_entry()
            && first.key().0 <= time
            && first.get_mut().send(backend)
        {
            self.packets -= first.remove().packets();
        }
        self.late.retain(|slot| self.queue.contains_key(slot));
    }
}

/// A back end that does to each packet what the [`PacketFaults`] of its port ask for.
///
/// One seed and one sequence of packets give one pattern, however the packets are cut into bursts
/// and however often there is no room.
pub struct Faults<B> {
    inner: B,
    clock: Box<dyn Fn() -> Duration + Send>,
    dice: Vec<Dice>,
    /// By source and destination. None is empty.
    flows: BTreeMap<(u32, u32), Flow>,
    packets: usize,
    /// Whether the caller waits for room here, which the inner back end knows nothing of.
    has_refused: bool,
    deadline: Option<Duration>,
}

impl<B: Backend> Faults<B> {
    /// [`Backend::deadline`] is in the time of `clock`.
    pub fn new(inner: B, clock: impl Fn() -> Duration + Send + 'static) -> Self {
        let (dice, flows, packets, has_refused, deadline) = Default::default();
        Self { inner, clock: Box::new(clock), dice, flows, packets, has_refused, deadline }
    }

    /// Sends at once what is held of a queue pair that is going away. Its process may exit next,
    /// and a network would still deliver what is under way, such as the last acknowledgement.
    pub fn hurry(&mut self, source: Qpn) {
        if !self.flows.is_empty() {
            self.release(Some(source));
            self.inner.flush();
        }
    }

    fn dice(&mut self, port: &Port) -> &mut Dice {
        let index = self.dice.iter().position(|dice| dice.port == *port).unwrap_or_else(|| {
            self.dice.push(Dice::new(port));
            self.dice.len() - 1
        });
        let dice = &mut self.dice[index];
        if dice.edition != port.page().faults_edition(port.number()) {
            *dice = Dice::new(port);
        }
        dice
    }

    /// Delay and duplicates lose nothing, and a sender that expects loss would take the one for it.
    #[cold]
    fn upsets_sequence(&mut self, port: &Port) -> bool {
        let faults = self.dice(port).faults;
        faults.loss != 0 || faults.reorder != 0
    }

    #[cold]
    fn hold(
        &mut self,
        route: &mut Route,
        header: &Header,
        payload: &[Memory],
    ) -> Result<(), Refusal> {
        // Both refusals come before the dice, or they would shift the pattern.
        let ends = (route.source.get(), header.destination.get());
        if self.packets >= ROOM || self.flows.get(&ends).is_some_and(|it| it.packets >= FLOW_ROOM) {
            self.has_refused = true;
            return Err(Refusal::Busy);
        }
        let bytes = Arc::new(memory::to_vec(payload)?);
        // What the inner back end notes on the copies of the route is lost, so let it look now.
        self.inner.profile(route);
        if header.service == Service::Rc && route.flight.before.is_none() {
            self.inner.inquire(route, header.destination);
        }
        route.flight.last = None;
        let now = (self.clock)();
        let dice = self.dice(&route.port);
        let due = now + dice.faults.delay();
        let fates: Vec<_> = (0..route.mtu.packets(bytes.len())).map(|_| dice.throw()).collect();

        let (mtu, mut end) = (route.mtu.bytes(), 0);
        for run in fates.chunk_by(|a, b| [*a, *b] == [Fate::default(); 2]) {
            let (fate, start) = (run[0], end);
            end += run.len();
            route.port.count(Counter::InjectedLosses, fate.lost.into());
            route.port.count(Counter::InjectedDuplicates, fate.doubled.into());
            route.port.count(Counter::InjectedReorders, fate.late.into());
            if fate.lost {
                continue;
            }
            let burst = Burst {
                route: route.clone(),
                header: header.part(start as u32, end == fates.len()),
                part: start * mtu..bytes.len().min(end * mtu),
                bytes: bytes.clone(),
            };
            for copy in std::iter::repeat_n(burst, 1 + usize::from(fate.doubled)) {
                self.packets += copy.packets();
                self.flows.entry(ends).or_default().hold(due, copy, fate.late);
            }
        }
        Ok(())
    }

    /// Hands on what is due, and all that `hurried` has sent.
    #[cold]
    fn release(&mut self, hurried: Option<Qpn>) {
        let (now, hurried) = ((self.clock)(), hurried.map(|source| source.get()));
        self.flows.retain(|(source, _), flow| {
            let time = if hurried == Some(*source) { Duration::MAX } else { now };
            flow.release(time, &mut self.inner);
            !flow.queue.is_empty()
        });
        let before = self.packets;
        self.packets = self.flows.values().map(|flow| flow.packets).sum();
        // What is overdue waits for room, of which the inner back end gives notice.
        let firsts = self.flows.values().filter_map(|flow| flow.queue.keys().next());
        self.deadline = firsts.map(|slot| slot.0).filter(|due| *due > now).min();
        if self.packets < before && std::mem::take(&mut self.has_refused) {
            self.deadline = Some(now);
        }
    }

    /// Whether [`Self::release`] has anything to do.
    #[inline]
    fn is_at_work(&self) -> bool {
        self.packets != 0 || self.deadline.is_some()
    }
}

impl<B: Backend> Backend for Faults<B> {
    #[inline]
    fn profile(&mut self, route: &mut Route) -> Profile {
        let mut profile = self.inner.profile(route);
        profile.lossy |= route.port.has_faults() && self.upsets_sequence(&route.port);
        profile
    }

    #[inline]
    fn transmit(
        &mut self,
        route: &mut Route,
        header: &Header,
        payload: &[Memory],
    ) -> Result<(), Refusal> {
        if route.port.has_faults() {
            return self.hold(route, header, payload);
        }
        self.inner.transmit(route, header, payload)
    }

    #[inline(always)]
    fn flush(&mut self) {
        if self.is_at_work() {
            self.release(None);
        }
        self.inner.flush();
    }

    #[inline]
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

    #[inline]
    fn direct(&mut self, route: &mut Route, peer: Qpn) -> Option<&mut dyn Direct> {
        if route.port.has_faults() { None } else { self.inner.direct(route, peer) }
    }

    fn inquire(&mut self, route: &mut Route, peer: Qpn) -> Inquiry {
        let mut inquiry = self.inner.inquire(route, peer);
        // The peer may be behind, but not with anything that this port has sent.
        if route.port.injected_loss() == PacketFaults::CERTAIN {
            inquiry.responder = Responder::Gone;
        }
        inquiry
    }

    fn retract(&mut self, scope: Scope) {
        self.inner.retract(scope);
    }

    fn expects_work(&mut self) -> bool {
        self.inner.expects_work()
    }

    fn prod(&mut self) -> bool {
        self.inner.prod()
    }

    #[inline(always)]
    fn deadline(&self) -> Option<Duration> {
        earlier(self.deadline, self.inner.deadline())
    }
}

impl<B> Deref for Faults<B> {
    type Target = B;

    fn deref(&self) -> &B {
        &self.inner
    }
}

impl<B> DerefMut for Faults<B> {
    fn deref_mut(&mut self) -> &mut B {
        &mut self.inner
    }
}

#[cfg(test)]
mod tests;
