//! All `rdma_cm_id`s and IB CM ids of one host.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::time::Duration;

use uhca_control::cm::{CmEvent, CmEventKind as Kind, Handle, Route};
use uhca_pages::device::DevicePort;
use uhca_wire::cm::Mad;
use uhca_wire::{Gid, Path};

use crate::bindings::Bindings;
use crate::ib_cm::{Effect, IbCmId, State};
use crate::id::{Id, IdState, Owner};
use crate::incoming::PendingRequest;
use crate::network::{Lookup, Network, PortView};
use crate::question::Question;
use crate::records::Changes;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Output {
    Event(Owner, CmEvent),
    /// A datagram for QP1 of another host, to leave by this netdev.
    Send(u32, Path, Mad),
    /// A datagram for QP1 of a port of the subnet, which may be this host's own.
    Forward(Route, Mad),
    /// Answer with [`Manager::on_address_resolved`], or on InfiniBand with [`Manager::on_path_resolved`].
    Lookup(Handle, Lookup),
    /// A query for the subnet administrator. Answer with [`Manager::on_sa_answer`].
    AskSa {
        question: Question,
        from: DevicePort,
        mad: Box<uhca_wire::mad::Mad>,
        timeout_millis: u32,
    },
}

/// Times count from any fixed moment. After each call, take [`Self::output`] until there is none.
pub struct Manager {
    pub(crate) network: Network,
    pub(crate) ids: HashMap<Handle, Id>,
    pub(crate) bindings: Bindings,
    /// The key is the local communication id.
    pub(crate) cm_ids: HashMap<u32, IbCmId>,
    /// The IB CM ids that peers started, by the peer's GID and communication id.
    pub(crate) by_peer: HashMap<(Gid, u32), u32>,
    /// The IB CM ids that have a QP of a peer, by [`IbCmId::remote_qp`].
    pub(crate) by_remote_qp: BTreeMap<(u64, u32), u32>,
    /// These requests wait for a listener, the oldest first.
    pub(crate) pending: Vec<PendingRequest>,
    pub(crate) random: fastrand::Rng,
    pub(crate) now: Duration,
    pub(crate) outputs: VecDeque<Output>,
    pub(crate) changes: Changes,
    /// This is set during a call that an injected fault is to fail.
    pub(crate) loses_datagrams: bool,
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
        let mut random = fastrand::Rng::with_seed(seed);
        // A process may still hold the handles of an earlier manager.
        let last_handle = random.u32(..1 << 30);
        Self {
            network: Default::default(),
            ids: Default::default(),
            bindings: Default::default(),
            cm_ids: Default::default(),
            by_peer: Default::default(),
            by_remote_qp: BTreeMap::new(),
            pending: Vec::new(),
            random,
            now: Default::default(),
            outputs: Default::default(),
            local: Default::default(),
            timers: Default::default(),
            last_handle,
            changes: Changes::default(),
            loses_datagrams: false,
        }
    }

    /// Whether nothing is left that a peer may still ask about.
    pub fn is_idle(&self) -> bool {
        self.ids.is_empty() && self.cm_ids.is_empty() && self.pending.is_empty()
    }

    /// Frees the tables' room once they are far below their peak, and tells whether it did.
    pub fn shrink(&mut self) -> bool {
        let is_slack = |len: usize, room: usize| room > 64 && len < room / 8;
        let is_due = is_slack(self.ids.len(), self.ids.capacity())
            || is_slack(self.cm_ids.len(), self.cm_ids.capacity());
        if is_due {
            self.ids.shrink_to_fit();
            self.cm_ids.shrink_to_fit();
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
        let pending = self.pending.first().map(|(time, ..)| *time);
        self.timers.first().map(|(time, _)| *time).into_iter().chain(pending).min()
    }

    pub fn expire(&mut self, now: Duration) {
        self.now = now;
        if self.pending.first().is_some_and(|(time, ..)| *time <= now) {
            self.dispatch_pending();
        }
        while let Some(&(_, id)) = self.timers.first().filter(|(time, _)| *time <= now) {
            self.with_cm_id(id, |cm_id| cm_id.expire(now));
        }
    }

    /// Takes the present state of all ports, and tells the ids on those that have changed.
    pub fn set_ports(&mut self, ports: Vec<PortView>, now: Duration) {
        self.now = now;
        let old = std::mem::replace(&mut self.network, Network(ports));
        let bound = self.ids.iter().filter(|(_, id)| id.state != IdState::Removed);
        let mut bound: Vec<_> =
            bound.filter_map(|(handle, id)| Some((*handle, id.route?))).collect();
        bound.sort_unstable_by_key(|(handle, _)| *handle);
        for (handle, route) in bound {
            let Some(before) = old.port(&route) else { continue };
            let source = self.ids[&handle].source;
            let is_ip = source.is_none_or(|source| source.ib.is_none());
            let source = source.filter(|_| route.subnet.is_some());
            let address = source.map_or(Gid(route.sgid), |source| source.ip.into());
            match self.network.port(&route) {
                None => {
                    // The peer is told through the port that is going, while it is still there.
                    let new = std::mem::replace(&mut self.network.0, vec![before.clone()]);
                    self.network.0.extend(new.iter().cloned());
                    self.detach(handle, IdState::Removed);
                    self.network.0 = new;
                    self.emit_event(CmEvent::new(handle, Kind::DeviceRemoval, 0));
                }
                Some(after)
                    if after.hardware != before.hardware
                        || is_ip && before.has(address) && !after.has(address) =>
                {
                    self.emit_event(CmEvent::new(handle, Kind::AddressChange, 0));
                }
                Some(_) => {}
            }
        }
    }

    /// Destroys the ids of a process that has gone.
    pub fn release(&mut self, owner: Owner, now: Duration) {
        self.now = now;
        let owned: Vec<_> = self.handles_of(owner).collect();
        for handle in owned {
            self.destroy(handle);
        }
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

    /// Gives an id that is known to exist, and notes that it changes.
    pub(crate) fn id(&mut self, handle: Handle) -> &mut Id {
        self.changes.ids.insert(handle);
        self.ids.get_mut(&handle).expect("the caller has checked the handle")
    }

    pub(crate) fn destroy(&mut self, handle: Handle) {
        self.detach(handle, IdState::Idle);
        self.ids.remove(&handle);
    }

    /// Takes an id out of its backlog, its groups, its port and its IB CM id.
    pub(crate) fn detach(&mut self, handle: Handle, state: IdState) {
        self.changes.ids.insert(handle);
        if !self.ids.contains_key(&handle) {
            return;
        }
        self.mark_read(handle);
        self.leave(handle, |_| true);
        let id = self.ids.get_mut(&handle).expect("it has just been found");
        if let Some(service_id) = id.service_id() {
            self.bindings.remove(service_id, handle);
        }
        if let IdState::Connecting(local_id) = std::mem::replace(&mut id.state, state) {
            let now = self.now;
            self.with_cm_id(local_id, |cm_id| cm_id.abandon(now));
        }
    }

    pub(crate) fn mark_read(&mut self, handle: Handle) {
        let listener = self.ids.get_mut(&handle).and_then(|id| id.unread_by.take());
        if let Some(Id { state: IdState::Listening { unread, .. }, .. }) =
            listener.and_then(|it| self.ids.get_mut(&it))
        {
            *unread -= 1;
        }
    }

    pub(crate) fn emit_event(&mut self, event: CmEvent) {
        self.outputs.extend(self.ids.get(&event.handle).map(|id| Output::Event(id.owner, event)));
    }

    pub(crate) fn new_local_id(&mut self) -> u32 {
        loop {
            let id = self.random.u32(1..);
            if !self.cm_ids.contains_key(&id) {
                return id;
            }
        }
    }

    pub(crate) fn add_cm_id(&mut self, cm_id: IbCmId) {
        let local_id = cm_id.local_id;
        self.cm_ids.insert(local_id, cm_id);
        self.with_cm_id(local_id, |_| ());
    }

    /// Runs `action`, and carries out what the IB CM id asks for.
    pub(crate) fn with_cm_id<T>(
        &mut self,
        local_id: u32,
        action: impl FnOnce(&mut IbCmId) -> T,
    ) -> Option<T> {
        let cm_id = self.cm_ids.get_mut(&local_id)?;
        self.changes.cm_ids.insert(local_id);
        if let Some(time) = cm_id.deadline {
            self.timers.remove(&(time, local_id));
        }
        if let Some(qp) = cm_id.remote_qp() {
            self.by_remote_qp.remove(&qp);
        }
        let result = action(cm_id);
        self.by_remote_qp.extend(cm_id.remote_qp().map(|qp| (qp, local_id)));
        self.timers.extend(cm_id.deadline.map(|time| (time, local_id)));
        let effects = std::mem::take(&mut cm_id.effects);
        let handle = cm_id.handle;
        let route = cm_id.route;
        if cm_id.state == State::Closed {
            let key = (Gid(route.dgid), cm_id.remote_id);
            if self.by_peer.get(&key) == Some(&local_id) {
                self.by_peer.remove(&key);
            }
            if handle.is_none() {
                self.cm_ids.remove(&local_id);
            }
        }
        for effect in effects {
            match (effect, handle) {
                (Effect::Send(mad), _) => self.send(&route, mad),
                (Effect::Event(kind, status, param, qkey), Some(handle)) => {
                    let service = qkey.map(|qkey| (route, qkey));
                    self.emit_event(CmEvent {
                        param,
                        service,
                        ..CmEvent::new(handle, kind, status)
                    });
                }
                (Effect::Event(..), None) => {}
            }
        }
        Some(result)
    }

    /// A port that is down loses the datagram.
    pub(crate) fn send(&mut self, route: &Route, mad: Mad) {
        if self.loses_datagrams {
            return;
        }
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
            sgid_index: 0,
            lrh: None,
        };
        if self.network.0.iter().any(|port| port.has_on_ethernet(path.dgid)) {
            self.local.push_back((path, mad));
        } else {
            self.outputs.push_back(Output::Send(port.ifindex, path, mad));
        }
    }
}
