//! All ids and exchanges of one host.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::time::Duration;

use uhca_control::cm::{CmEvent, CmEventKind as Kind, Handle, Route};
use uhca_wire::cm::Mad;
use uhca_wire::{Gid, Path};

use crate::bindings::Bindings;
use crate::exchange::{Effect, Exchange, State};
use crate::id::{Id, Owner, Stage};
use crate::incoming::Held;
use crate::network::{Lookup, Network, PortView};
use crate::records::Changes;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Output {
    Event(Owner, CmEvent),
    /// A datagram for QP1 of another host, to leave by this netdev.
    Send(u32, Path, Mad),
    /// A datagram for QP1 of a port of the subnet, which may be this host's own.
    Forward(Route, Mad),
    /// Answer with [`Manager::looked_up`], or on InfiniBand with [`Manager::found`].
    Lookup(Handle, Lookup),
}

/// Times count from any fixed moment. After each call, take [`Self::output`] until there is none.
pub struct Manager {
    pub(crate) network: Network,
    pub(crate) ids: HashMap<Handle, Id>,
    pub(crate) bindings: Bindings,
    /// By local communication id.
    pub(crate) exchanges: HashMap<u32, Exchange>,
    /// The exchanges that peers started, by the peer's GID and communication id.
    pub(crate) by_peer: HashMap<(Gid, u32), u32>,
    /// The exchanges that have a QP of a peer, by [`Exchange::remote_qp`].
    pub(crate) by_remote_qp: BTreeMap<(u64, u32), u32>,
    /// Oldest first.
    pub(crate) held: Vec<Held>,
    pub(crate) random: fastrand::Rng,
    pub(crate) now: Duration,
    pub(crate) outputs: VecDeque<Output>,
    pub(crate) changes: Changes,
    /// Datagrams on their way to a port of this daemon.
    local: VecDeque<(Path, Mad)>,
    timers: BTreeSet<(Duration, u32)>,
    last_handle: u32,
}

/// librdmacm keeps a table of lower handles, which would only grow.
const FIRST_HANDLE: u32 = 1 << 16;

impl Manager {
    /// The seed decides communication ids, PSNs and ephemeral ports.
    pub fn new(seed: u64) -> Self {
        let (network, ids, bindings, exchanges, by_peer, now, outputs, local, timers) =
            Default::default();
        let mut random = fastrand::Rng::with_seed(seed);
        // A process may still hold the handles of an earlier manager.
        let last_handle = random.u32(..1 << 30);
        Self {
            network,
            ids,
            bindings,
            exchanges,
            by_peer,
            by_remote_qp: BTreeMap::new(),
            held: Vec::new(),
            random,
            now,
            outputs,
            local,
            timers,
            last_handle,
            changes: Changes::default(),
        }
    }

    /// Whether nothing is left that a peer may still ask about.
    pub fn is_idle(&self) -> bool {
        self.ids.is_empty() && self.exchanges.is_empty() && self.held.is_empty()
    }

    /// Frees the tables' room once they are far below their peak, and tells whether it did.
    pub fn shrink(&mut self) -> bool {
        let is_slack = |len: usize, room: usize| room > 64 && len < room / 8;
        let is_due = is_slack(self.ids.len(), self.ids.capacity())
            || is_slack(self.exchanges.len(), self.exchanges.capacity());
        if is_due {
            self.ids.shrink_to_fit();
            self.exchanges.shrink_to_fit();
            self.by_peer.shrink_to_fit();
            self.outputs.shrink_to_fit();
            self.local.shrink_to_fit();
        }
        is_due
    }

    pub fn output(&mut self) -> Option<Output> {
        while let Some((path, mad)) = self.local.pop_front() {
            self.receive(&path, mad, self.now);
        }
        self.outputs.pop_front()
    }

    pub fn deadline(&self) -> Option<Duration> {
        let held = self.held.first().map(|(time, ..)| *time);
        self.timers.first().map(|(time, _)| *time).into_iter().chain(held).min()
    }

    pub fn expire(&mut self, now: Duration) {
        self.now = now;
        if self.held.first().is_some_and(|(time, ..)| *time <= now) {
            self.dispatch_held();
        }
        while let Some(&(_, id)) = self.timers.first().filter(|(time, _)| *time <= now) {
            self.with_exchange(id, |exchange| exchange.expire(now));
        }
    }

    /// Takes the present state of all ports, and tells the ids on those that have changed.
    pub fn set_ports(&mut self, ports: Vec<PortView>, now: Duration) {
        self.now = now;
        let old = std::mem::replace(&mut self.network, Network(ports));
        let bound = self.ids.iter().filter(|(_, id)| id.stage != Stage::Removed);
        let mut bound: Vec<_> =
            bound.filter_map(|(handle, id)| Some((*handle, id.route?))).collect();
        bound.sort_unstable_by_key(|(handle, _)| *handle);
        for (handle, route) in bound {
            let Some(before) = old.port(&route) else { continue };
            let source = self.ids[&handle].source.filter(|_| route.subnet.is_some());
            let address = source.map_or(Gid(route.sgid), |source| source.ip.into());
            match self.network.port(&route) {
                None => {
                    // The peer is told through the port that is going, while it is still there.
                    let new = std::mem::replace(&mut self.network.0, vec![before.clone()]);
                    self.network.0.extend(new.iter().cloned());
                    self.detach(handle, Stage::Removed);
                    self.network.0 = new;
                    self.tell(CmEvent::new(handle, Kind::DeviceRemoval, 0));
                }
                Some(after)
                    if after.hardware != before.hardware
                        || before.has(address) && !after.has(address) =>
                {
                    self.tell(CmEvent::new(handle, Kind::AddressChange, 0));
                }
                Some(_) => {}
            }
        }
    }

    /// A process has gone.
    pub fn release(&mut self, owner: Owner, now: Duration) {
        self.now = now;
        let owned: Vec<_> = self.handles_of(owner).collect();
        owned.into_iter().for_each(|handle| self.destroy(handle));
    }

    pub(crate) fn add_id(&mut self, id: Id) -> Handle {
        loop {
            self.last_handle = self.last_handle.wrapping_add(1).max(FIRST_HANDLE);
            let handle = Handle(self.last_handle);
            if let std::collections::hash_map::Entry::Vacant(free) = self.ids.entry(handle) {
                free.insert(id);
                self.changes.ids.insert(handle);
                return handle;
            }
        }
    }

    pub(crate) fn destroy(&mut self, handle: Handle) {
        self.detach(handle, Stage::Idle);
        self.ids.remove(&handle);
    }

    /// Takes an id out of its backlog, its port and its exchange.
    pub(crate) fn detach(&mut self, handle: Handle, stage: Stage) {
        self.changes.ids.insert(handle);
        self.mark_read(handle);
        let Some(id) = self.ids.get_mut(&handle) else { return };
        self.bindings.remove(id.port_space, id.source.map_or(0, |source| source.port), handle);
        if let Stage::Connecting(local_id) = std::mem::replace(&mut id.stage, stage) {
            let now = self.now;
            self.with_exchange(local_id, |exchange| exchange.abandon(now));
        }
    }

    pub(crate) fn mark_read(&mut self, handle: Handle) {
        let listener = self.ids.get_mut(&handle).and_then(|id| id.unread_by.take());
        if let Some(Id { stage: Stage::Listening { unread, .. }, .. }) =
            listener.and_then(|it| self.ids.get_mut(&it))
        {
            *unread -= 1;
        }
    }

    pub(crate) fn tell(&mut self, event: CmEvent) {
        self.outputs.extend(self.ids.get(&event.handle).map(|id| Output::Event(id.owner, event)));
    }

    pub(crate) fn new_local_id(&mut self) -> u32 {
        loop {
            let id = self.random.u32(1..);
            if !self.exchanges.contains_key(&id) {
                return id;
            }
        }
    }

    pub(crate) fn add_exchange(&mut self, exchange: Exchange) {
        let local_id = exchange.local_id;
        self.exchanges.insert(local_id, exchange);
        self.with_exchange(local_id, |_| ());
    }

    /// Runs `action`, and carries out what the exchange asks for.
    pub(crate) fn with_exchange<T>(
        &mut self,
        local_id: u32,
        action: impl FnOnce(&mut Exchange) -> T,
    ) -> Option<T> {
        let exchange = self.exchanges.get_mut(&local_id)?;
        self.changes.exchanges.insert(local_id);
        if let Some(time) = exchange.deadline {
            self.timers.remove(&(time, local_id));
        }
        if let Some(qp) = exchange.remote_qp() {
            self.by_remote_qp.remove(&qp);
        }
        let result = action(exchange);
        self.by_remote_qp.extend(exchange.remote_qp().map(|qp| (qp, local_id)));
        self.timers.extend(exchange.deadline.map(|time| (time, local_id)));
        let (effects, handle, route) =
            (std::mem::take(&mut exchange.effects), exchange.handle, exchange.route);
        if exchange.state == State::Closed {
            let key = (Gid(route.dgid), exchange.remote_id);
            if self.by_peer.get(&key) == Some(&local_id) {
                self.by_peer.remove(&key);
            }
            if handle.is_none() {
                self.exchanges.remove(&local_id);
            }
        }
        for effect in effects {
            match (effect, handle) {
                (Effect::Send(mad), _) => self.send(&route, mad),
                (Effect::Tell(kind, status, terms, qkey), Some(handle)) => {
                    let service = qkey.map(|qkey| (route, qkey));
                    self.tell(CmEvent { terms, service, ..CmEvent::new(handle, kind, status) });
                }
                (Effect::Tell(..), None) => {}
            }
        }
        Some(result)
    }

    /// A port that is down loses the datagram.
    pub(crate) fn send(&mut self, route: &Route, mad: Mad) {
        let Some(port) = self.network.port(route).filter(|port| port.active) else { return };
        // A peer on this host gets private data padded too.
        let Some(mad) = Mad::parse(&mad.emit()) else { return };
        if route.subnet.is_some() {
            return self.outputs.push_back(Output::Forward(*route, mad));
        }
        let Route { flow_label, traffic_class, hop_limit, .. } = *route;
        let path = Path {
            sgid: Gid(route.sgid),
            dgid: Gid(route.dgid),
            flow_label,
            traffic_class,
            hop_limit,
            lrh: None,
        };
        if self.network.0.iter().any(|port| port.has(path.dgid)) {
            self.local.push_back((path, mad));
        } else {
            self.outputs.push_back(Output::Send(port.ifindex, path, mad));
        }
    }
}
