//! The back end for peers on one daemon: rings in shared memory.

mod bell;
mod doorbell;
mod lending;
mod link;
mod reach;
mod receipts;
mod ring;

use std::collections::hash_map::Entry;
use std::io;
use std::sync::Arc;

use nix::unistd::Pid;
use rustc_hash::{FxHashMap, FxHashSet};
use slab::Slab;
use uhca_control::counters::Counter;
use uhca_control::directory::{Block, Directory, EndpointId};
use uhca_control::link::MAX_BURST;
use uhca_control::message::{GroupSender, Member, Peer};
use uhca_ipc::cancel::uncancellable;
use uhca_ipc::shared::Page;
use uhca_wire::{Gid, Header, Lrh, Qpn, Reth, Service};

pub use self::doorbell::Doorbell;
use self::lending::Site;
pub use self::link::Link;
use crate::direct::{Direct, Grant, Scope};
use crate::memory::memcheck;
use crate::receipt::{Inquiry, Responder};
use crate::{Arrival, Backend, Memory, Profile, Refusal, Route};

/// One link made by each side, and as many again that are being closed.
const MAX_PER_PEER: usize = 4;
/// Each link takes two of the 65,530 mappings that Linux allows a process of eight endpoints.
const MAX_OF_OTHER_USERS: usize = 3072;

/// What the back end needs of the daemon. It is asked once for each peer or group.
pub trait Broker: Send {
    /// A new link to the endpoint `to`. `WouldBlock` means that one may be had later.
    fn connect(&self, to: EndpointId) -> io::Result<Link>;

    /// The endpoints in a multicast group; on InfiniBand, those that `sender` reaches.
    fn members(&self, group: Gid, sender: Option<GroupSender>) -> io::Result<Vec<Member>>;
}

/// One endpoint's links.
pub struct Shm {
    directory: Arc<Page>,
    broker: Box<dyn Broker>,
    links: Slab<Link>,
    /// The link that carries all traffic to a peer. Two endpoints that call each other at once
    /// have two links, and each keeps to the one that it knew first.
    outgoing: FxHashMap<EndpointId, usize>,
    /// The second of two such links, on which the peer sends and looks for grants.
    crossed: FxHashMap<EndpointId, usize>,
    /// The link that [`Backend::direct`] last agreed to.
    chosen: usize,
    /// Links written to since the last flush.
    touched: Vec<usize>,
    /// Links whose peer has gone. They stay until all that it wrote has been read, and
    /// [`Self::forget_departed`] is called.
    closing: Vec<usize>,
    armed: bool,
    /// Whether peers of the same user may reach this process's memory, and it theirs.
    pub allows_direct: bool,
    /// The thread that they name for that. It must live as long as this back end.
    pub anchor: Pid,
    /// The members of multicast groups, as of one generation of the directory.
    groups: (u64, Groups),
}

type Groups = FxHashMap<(Gid, Option<GroupSender>), Arc<[Member]>>;

impl Shm {
    pub fn new(directory: Arc<Page>, broker: Box<dyn Broker>) -> Self {
        Self {
            directory,
            broker,
            links: Slab::new(),
            outgoing: FxHashMap::default(),
            crossed: FxHashMap::default(),
            chosen: 0,
            touched: Vec::new(),
            closing: Vec::new(),
            armed: false,
            // Memcheck would not see what a peer writes, and take it for undefined.
            allows_direct: !memcheck::is_watching(),
            anchor: Pid::this(),
            groups: Default::default(),
        }
    }

    /// Takes a link that a peer offered. It may hold bursts already.
    pub fn accept(&mut self, link: Link) -> io::Result<()> {
        if !link.peer.same_user {
            self.check_room(link.peer)?;
        }
        self.add(link);
        Ok(())
    }

    /// Notes the peers that have gone, and says whether there are any. No doorbell is rung for one
    /// that dies, so call it now and then.
    pub fn find_departed(&mut self) -> bool {
        let (directory, mut listed) = (self.directory.clone(), None);
        let list = || Block::ASSIGNABLE.filter_map(|it| Directory(&directory).owner(Block(it)));
        self.close_unless(|link| {
            link.is_peer_alive().unwrap_or_else(|| {
                listed
                    .get_or_insert_with(|| FxHashSet::from_iter(list()))
                    .contains(&link.peer.endpoint)
            })
        });
        !self.closing.is_empty()
    }

    fn close_unless(&mut self, mut is_alive: impl FnMut(&Link) -> bool) {
        let known = self.closing.len();
        for (index, link) in &self.links {
            if !is_alive(link) && !self.closing.contains(&index) {
                self.closing.push(index);
            }
        }
        (known..self.closing.len()).for_each(|at| self.disconnect(self.closing[at]));
    }

    #[inline]
    pub fn link_count(&self) -> usize {
        self.links.len()
    }

    /// Whether a peer has gone, and left nothing more to read. Its receipts are to be asked for now.
    #[inline]
    pub fn has_departed(&self) -> bool {
        self.closing.iter().any(|&index| self.links[index].is_drained())
    }

    /// Closes the links of those peers.
    pub fn forget_departed(&mut self) {
        while let Some(&index) = self.closing.iter().find(|&&it| self.links[it].is_drained()) {
            self.remove(index);
        }
    }

    pub(crate) fn mark_backlog(&mut self) {
        self.links.iter_mut().for_each(|(_, link)| link.mark_backlog());
    }

    pub(crate) fn has_backlog(&self) -> bool {
        self.links.iter().any(|(_, link)| link.has_backlog())
    }

    /// Another user must not use up this process's memory with links, nor all that is left for
    /// the others.
    fn check_room(&self, peer: Peer) -> io::Result<()> {
        let foreign = || self.links.iter().map(|(_, link)| link.peer).filter(|it| !it.same_user);
        if foreign().filter(|it| it.endpoint == peer.endpoint).count() >= MAX_PER_PEER {
            return Err(io::Error::other("that peer of another user has enough links already"));
        }
        let held = foreign().filter(|it| it.user == peer.user).count();
        if held >= MAX_OF_OTHER_USERS.saturating_sub(foreign().count() - held) / 2 {
            return Err(io::Error::other(format!("user {} has a full share of links", peer.user)));
        }
        Ok(())
    }

    fn add(&mut self, mut link: Link) -> usize {
        let index = self.links.vacant_key();
        link.arm(self.armed);
        if self.allows_direct {
            link.offer_memory(self.anchor);
        }
        if *self.outgoing.entry(link.peer.endpoint).or_insert(index) != index {
            self.crossed.insert(link.peer.endpoint, index);
        }
        self.links.insert(link)
    }

    /// The endpoint that a burst goes to. A connection keeps to the first that it reached, so a
    /// later owner of the QP number gets nothing that was meant for an earlier one.
    #[inline]
    fn endpoint(&self, route: &mut Route, destination: Qpn, connected: bool) -> Option<EndpointId> {
        if route.memo[0] != 0 {
            return Some(EndpointId(route.memo[0]));
        }
        let owner = owner(&self.directory, destination)?;
        if connected {
            route.memo[0] = owner.0;
        }
        Some(owner)
    }

    #[inline]
    fn touch(&mut self, index: usize) {
        if !self.touched.contains(&index) {
            self.touched.push(index);
        }
    }

    #[cold]
    fn connect(&mut self, to: EndpointId, destination: Qpn) -> Result<usize, Refusal> {
        if destination != Qpn::MULTICAST && owner(&self.directory, destination) != Some(to) {
            return Err(Refusal::NoRoute);
        }
        let added = uncancellable(|| self.broker.connect(to).map(|link| self.add(link)));
        added.map_err(|error| {
            if error.kind() == io::ErrorKind::WouldBlock {
                return Refusal::Busy;
            }
            log::warn!("cannot reach the owner of QP {destination}: {error}");
            Refusal::NoRoute
        })
    }

    #[inline]
    fn send_to(
        &mut self,
        to: EndpointId,
        route: &mut Route,
        header: &Header,
        payload: &[Memory],
    ) -> Result<(), Refusal> {
        let index = match self.outgoing.get(&to) {
            Some(&index) => index,
            None => self.connect(to, header.destination)?,
        };
        self.touch(index);
        let link = &mut self.links[index];
        if link.ride(route, header) {
            return Ok(());
        }
        link.write(route, header, payload, false)?;
        if !header.operation.is_response() {
            link.note_request(&mut route.flight);
        }
        Ok(())
    }

    /// A member without room misses the packet, so that it cannot hold up the others.
    fn multicast(
        &mut self,
        route: &mut Route,
        header: &Header,
        payload: &[Memory],
    ) -> Result<(), Refusal> {
        let (generation, group) = (Directory(&self.directory).generation(), route.path.dgid);
        if std::mem::replace(&mut self.groups.0, generation) != generation {
            self.groups.1.clear();
        }
        let (lrh, port, pkey) = (route.path.lrh, &route.port, header.pkey);
        let sender = lrh.map(|lrh| GroupSender {
            device: port.device(),
            port: port.number(),
            mlid: lrh.dlid,
            pkey,
        });
        let members = match self.groups.1.entry((group, sender)) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(unknown) => unknown
                .insert(self.broker.members(group, sender).map_err(|_| Refusal::NoRoute)?.into())
                .clone(),
        };
        for &member in members.iter() {
            route.path.lrh = lrh.map(|lrh| Lrh { exit: member.lid, ..lrh });
            let sent = self.send_to(member.endpoint, route, header, payload);
            route.path.lrh = lrh;
            match sent {
                Err(Refusal::Fault) => return Err(Refusal::Fault),
                Err(Refusal::Busy) => route.port.count(Counter::DroppedNoReceive, 1),
                _ => {}
            }
        }
        Ok(())
    }

    /// Stops sending on a link.
    fn disconnect(&mut self, index: usize) {
        self.outgoing.retain(|_, link| *link != index);
        self.crossed.retain(|_, link| *link != index);
        self.touched.retain(|link| *link != index);
    }

    #[cold]
    fn remove(&mut self, index: usize) {
        self.disconnect(index);
        self.closing.retain(|link| *link != index);
        uncancellable(|| self.links.remove(index).retract(None));
    }
}

#[inline]
fn owner(directory: &Page, qpn: Qpn) -> Option<EndpointId> {
    Directory(directory).owner(Block::of(qpn.get()))
}

impl Backend for Shm {
    #[inline]
    fn profile(&mut self, _: &mut Route) -> Profile {
        Profile { burst: MAX_BURST, lossy: false, receive_buffer: None }
    }

    #[inline]
    fn transmit(
        &mut self,
        route: &mut Route,
        header: &Header,
        payload: &[Memory],
    ) -> Result<(), Refusal> {
        if header.destination == Qpn::MULTICAST {
            return self.multicast(route, header, payload);
        }
        let to = self
            .endpoint(route, header.destination, header.service != Service::Ud)
            .ok_or(Refusal::NoRoute)?;
        self.send_to(to, route, header, payload)
    }

    #[inline]
    fn flush(&mut self) {
        while let Some(index) = self.touched.pop() {
            self.links[index].announce();
        }
    }

    #[inline]
    fn receive(&mut self, deliver: &mut impl FnMut(&Arrival)) -> bool {
        let (mut any, mut corrupt) = (false, None);
        for (index, link) in &mut self.links {
            any |= link.help();
            if !link.is_ready() {
                continue;
            }
            any = true;
            let peer = link.peer.endpoint;
            // A QP number without an owner is let through: its process may have sent and exited.
            let read = link.read(|arrival| {
                let owner = arrival.source.and_then(|source| owner(&self.directory, source));
                if owner.is_none_or(|owner| owner == peer) {
                    deliver(arrival);
                }
            });
            if read.is_err() {
                corrupt = Some(index);
            }
        }
        if let Some(index) = corrupt {
            log::warn!("a peer damaged the memory that it shares with this process; link closed");
            self.remove(index);
        }
        any
    }

    fn arm(&mut self, wake: bool) {
        self.armed = wake;
        self.links.iter_mut().for_each(|(_, link)| link.arm(wake));
    }

    /// It has no file descriptor: a [`Doorbell`] wakes its owner.
    fn woken(&mut self, _: u32) {}

    #[inline]
    fn direct(&mut self, route: &mut Route, peer: Qpn) -> Option<&mut dyn Direct> {
        let index = *self.outgoing.get(&self.endpoint(route, peer, true)?)?;
        self.chosen = index;
        if self.links[index].is_direct() { Some(self) } else { None }
    }

    fn inquire(&mut self, route: &mut Route, peer: Qpn) -> Inquiry {
        let Some(endpoint) = self.endpoint(route, peer, true) else { return Inquiry::default() };
        let mut closing = self.closing.iter().map(|&index| &self.links[index]);
        if let Some(link) = closing.find(|it| it.peer.endpoint == endpoint && it.has_written()) {
            return link.inquire(route, peer, false);
        }
        let is_listed = owner(&self.directory, peer) == Some(endpoint);
        match self.outgoing.get(&endpoint).map(|&index| &self.links[index]) {
            Some(link) => link.inquire(route, peer, link.is_peer_alive().unwrap_or(is_listed)),
            None => {
                route.flight.before.get_or_insert(0);
                let responder = if is_listed { Responder::Silent } else { Responder::Gone };
                Inquiry { acknowledged: None, responder }
            }
        }
    }

    fn retract(&mut self, scope: Scope) {
        self.links.iter_mut().for_each(|(_, link)| link.retract(Some(scope)));
    }

    fn expects_work(&mut self) -> bool {
        self.links.iter().any(|(_, link)| link.has_loans())
    }

    fn prod(&mut self) -> bool {
        self.close_unless(|link| link.is_peer_alive() != Some(false));
        self.links.iter_mut().for_each(|(_, link)| link.prod());
        let Ok(cpu) = nix::sched::sched_getcpu() else { return false };
        self.links.iter().filter(|(_, link)| link.shares_cpu(cpu)).count() > 0
    }
}

impl Direct for Shm {
    fn lend(
        &mut self,
        route: &mut Route,
        header: &Header,
        payload: Memory,
        key: u32,
    ) -> Result<(), Refusal> {
        self.touch(self.chosen);
        self.links[self.chosen].lend(route, header, payload, key)
    }

    fn grant(&mut self, route: &Route, peer: Qpn, grant: &Grant) {
        let Some(site) = Site::of_owner(route, Directory(&self.directory)) else { return };
        let index = self.crossed.get(&self.links[self.chosen].peer.endpoint);
        self.links[*index.unwrap_or(&self.chosen)].grant(route, site, peer, grant);
    }

    fn access(
        &mut self,
        route: &Route,
        peer: Qpn,
        reth: &Reth,
        write: bool,
        local: &[Memory],
    ) -> bool {
        Site::of_user(route, Directory(&self.directory)).is_some_and(|site| {
            self.links[self.chosen].access(route, site, peer, reth, write, local)
        })
    }
}
