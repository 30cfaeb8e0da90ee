//! The queue for peers on one daemon: rings in shared memory.

mod cma;
mod direct;
mod gather;
mod grants;
mod lending;
mod link;
mod lookups;
mod moderation;
mod receipts;
mod ring;
mod wakeup;

use std::io;
use std::sync::Arc;

use nix::unistd::Pid;
use rustc_hash::{FxHashMap, FxHashSet};
use slab::Slab;
use uhca_control::message::{GroupSender, Peer, Recipient};
use uhca_pages::counters::Counter;
use uhca_pages::directory::{Block, Directory, EndpointId};
use uhca_pages::link::MAX_BURST;
use uhca_pages::shared::Page;
use uhca_sys::cancel::uncancellable;
use uhca_wire::{Gid, Header, QpType, Qpn};

use self::grants::{GrantName, GrantScope};
pub use self::link::Link;
use self::lookups::Lookups;
pub use self::lookups::{Ask, Lookup};
use self::moderation::Moderation;
use self::ring::Corrupt;
use crate::cable_loss;
use uhca_hal::direct::{Batch, Direct, Grant, MappedRequest, Scope};
use uhca_hal::memory::memcheck;
use uhca_hal::receipt::{Inquiry, ReceiptBook, Responder};
use uhca_hal::{Arrival, LocalPeers, Memory, Queue, Route, RouteLimits, TxError};

/// One link made by each side, and as many again that are being closed.
const MAX_PER_PEER: usize = 4;
/// Each link takes two of the 65,530 mappings that Linux allows a process of eight endpoints.
const MAX_OF_OTHER_USERS: usize = 3072;

/// One endpoint's links.
pub struct Shm {
    directory: Arc<Page>,
    lookups: Lookups,
    links: Slab<Link>,
    /// The link that carries all traffic to a peer. Two endpoints that call each other at once
    /// have two links, and each keeps to the one that it knew first.
    outgoing: FxHashMap<EndpointId, usize>,
    /// The entry of `outgoing` that was last looked up.
    last_outgoing: Option<(EndpointId, usize)>,
    /// The second of two such links. The peer may send, and look for grants, on either.
    crossed: FxHashMap<EndpointId, usize>,
    /// The link that [`Queue::direct`] last agreed to.
    chosen: usize,
    /// This numbers the multicast packets, for the pattern of their loss.
    multicasts: u64,
    /// The link last written to since the last flush, and the others.
    last_touched: Option<usize>,
    touched: Vec<usize>,
    /// Links whose peer has gone. They stay until all that it wrote has been read, and
    /// [`Self::forget_departed`] is called.
    closing: Vec<usize>,
    armed: bool,
    moderation: Moderation,
    /// Whether peers of the same user may reach this process's memory, and it theirs.
    pub allows_direct: bool,
    /// The thread whose id peers use to access this process's memory. It must live as long as this
    /// queue.
    pub anchor: Pid,
}

impl Shm {
    pub fn new(directory: Arc<Page>, ask: Ask) -> Self {
        Self {
            directory,
            lookups: Lookups::new(ask),
            links: Slab::new(),
            outgoing: FxHashMap::default(),
            last_outgoing: None,
            crossed: FxHashMap::default(),
            chosen: 0,
            multicasts: 0,
            last_touched: None,
            touched: Vec::new(),
            closing: Vec::new(),
            armed: false,
            moderation: Moderation::default(),
            // Memcheck would not see what a peer writes, and take it for undefined.
            allows_direct: !memcheck::is_watching(),
            anchor: Pid::this(),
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

    pub fn has_link(&self, to: EndpointId) -> bool {
        self.outgoing.contains_key(&to)
    }

    /// Takes the outcome of an attempt to make a link. `None` means that there is one already, and
    /// `WouldBlock` that one may be had later.
    pub fn finish_link(&mut self, to: EndpointId, outcome: io::Result<Option<Link>>) {
        match outcome {
            Ok(link) => {
                self.lookups.link_made(to);
                if let Some(link) = link {
                    self.add(link);
                }
            }
            Err(error) => self.lookups.link_failed(to, error.kind() == io::ErrorKind::WouldBlock),
        }
    }

    /// Takes the members of a group, with the directory's generation from before the question.
    /// After `None` the next packet asks again.
    pub fn finish_members(
        &mut self,
        group: Gid,
        sender: GroupSender,
        answer: Option<(u64, Vec<Recipient>)>,
    ) {
        self.lookups.set_members(group, sender, answer);
    }

    /// Notes the peers that have gone, and says whether there are any. No doorbell is rung for one
    /// that dies, so the driver calls this periodically.
    pub fn find_departed(&mut self) -> bool {
        self.lookups.forget_failures();
        let directory = self.directory.clone();
        let mut listed = None;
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
        if self.allows_direct && link.peer.same_user {
            link.direct.offer_memory(self.anchor);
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
        let owner = recipient(&self.directory, route, destination)?;
        if connected {
            route.memo[0] = owner.0;
        }
        Some(owner)
    }

    #[inline(always)]
    fn link_to(&mut self, to: EndpointId) -> Option<usize> {
        if self.last_outgoing.is_none_or(|last| last.0 != to) {
            self.last_outgoing = self.outgoing.get(&to).map(|&index| (to, index));
        }
        self.last_outgoing.map(|last| last.1)
    }

    #[inline(always)]
    fn touch(&mut self, index: usize) {
        if let Some(earlier) = self.last_touched.replace(index).filter(|&it| it != index)
            && !self.touched.contains(&earlier)
        {
            self.touched.push(earlier);
        }
    }

    #[cold]
    fn want_link(&mut self, to: EndpointId, route: &Route, destination: Qpn) -> TxError {
        if recipient(&self.directory, route, destination) != Some(to) {
            return TxError::NoRoute;
        }
        self.lookups.want_link(to)
    }

    #[inline]
    fn send_to(
        &mut self,
        to: EndpointId,
        route: &mut Route,
        header: &Header,
        payload: &[Memory],
    ) -> Result<(), TxError> {
        let Some(index) = self.link_to(to) else {
            return Err(self.want_link(to, route, header.destination));
        };
        self.touch(index);
        let link = &mut self.links[index];
        if link.piggyback_ack(route, header) {
            return Ok(());
        }
        link.write(route, header, payload, false)?;
        if !header.operation.is_response() {
            link.note_request(&mut route.flight);
            self.moderation.on_request_sent();
        }
        Ok(())
    }

    /// Gives the members of the route's group, once a link to each has been tried.
    pub(crate) fn members(
        &mut self,
        route: &Route,
        header: &Header,
    ) -> Result<Arc<[Recipient]>, TxError> {
        let mlid = route.path.lrh.map_or(0, |lrh| lrh.dlid);
        let sender = GroupSender { port: route.port.id(), mlid, pkey: header.pkey };
        let generation = Directory(&self.directory).generation();
        let members = self.lookups.members(route.path.dgid, sender, generation)?;
        let mut is_resolved = true;
        let endpoints = members.iter().map(|it| it.member.endpoint);
        for endpoint in endpoints.filter(|it| !self.outgoing.contains_key(it)) {
            is_resolved &= self.lookups.want_link(endpoint) != TxError::Unresolved;
        }
        if is_resolved { Ok(members) } else { Err(TxError::Unresolved) }
    }

    /// A member without room misses the packet, so that it cannot hold up the others.
    pub(crate) fn multicast(
        &mut self,
        members: &[Recipient],
        route: &Route,
        header: &Header,
        payload: &[Memory],
    ) -> Result<(), TxError> {
        self.multicasts += 1;
        for Recipient { member, loss } in members {
            if loss.chance != 0 && cable_loss::loses_copy(*loss, self.multicasts) {
                continue;
            }
            let Some(&index) = self.outgoing.get(&member.endpoint) else {
                route.port.count(Counter::DroppedNoReceive, 1);
                continue;
            };
            self.touch(index);
            match self.links[index].write(route, header, payload, false) {
                Ok(_) => self.links[index].set_ingress(member.port),
                Err(TxError::Fault) => return Err(TxError::Fault),
                Err(_) => route.port.count(Counter::DroppedNoReceive, 1),
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn wanted_grant(&self, route: &Route, owner: Qpn, key: u32) -> Option<GrantName> {
        let scope = GrantScope::of_user(route, Directory(&self.directory))?;
        Some(GrantName { owner, key, user: route.source, scope, pkey: 0 })
    }

    /// Stops sending on a link.
    fn disconnect(&mut self, index: usize) {
        self.outgoing.retain(|_, link| *link != index);
        self.crossed.retain(|_, link| *link != index);
        self.touched.retain(|link| *link != index);
        self.last_touched.take_if(|link| *link == index);
        self.last_outgoing = None;
    }

    #[cold]
    fn remove(&mut self, index: usize) {
        self.disconnect(index);
        self.closing.retain(|link| *link != index);
        uncancellable(|| self.links.remove(index).direct.revoke(None));
    }
}

#[inline]
fn owner(directory: &Page, qpn: Qpn) -> Option<EndpointId> {
    Directory(directory).owner(Block::of(qpn.get()))
}

/// An XRC request whose SRQ is nobody's goes to its QP, which refuses it.
#[inline]
fn recipient(directory: &Page, route: &Route, destination: Qpn) -> Option<EndpointId> {
    route.srqn.and_then(|srqn| owner(directory, srqn)).or_else(|| owner(directory, destination))
}

/// Whether the peer may speak for the sending QP. A QP number without an owner is let through: its
/// process may have sent and exited.
#[inline]
fn is_authentic(directory: &Page, peer: Peer, arrival: &Arrival) -> bool {
    let Some(source) = arrival.source else { return true };
    owner(directory, source).is_none_or(|owner| owner == peer.endpoint)
        || Directory(directory).domain_user(Block::of(source.get())) == Some(peer.user)
}

impl Queue for Shm {
    #[inline(always)]
    fn route_limits(&mut self, _: &mut Route) -> RouteLimits {
        RouteLimits { burst: MAX_BURST, lossy: false, receive_buffer: None }
    }

    #[inline]
    fn transmit(
        &mut self,
        route: &mut Route,
        header: &Header,
        payload: &[Memory],
    ) -> Result<(), TxError> {
        if header.destination == Qpn::MULTICAST {
            let members = self.members(route, header)?;
            return self.multicast(&members, route, header, payload);
        }
        let to = self
            .endpoint(route, header.destination, header.qp_type != QpType::Ud)
            .ok_or(TxError::NoRoute)?;
        self.send_to(to, route, header, payload)
    }

    #[inline(always)]
    fn transmit_at_once(&mut self, route: &mut Route, header: &Header, payload: Memory) -> bool {
        let Some(index) = self.link_to(EndpointId(route.memo[0])) else { return false };
        self.touch(index);
        if !header.operation.is_response() {
            self.moderation.on_request_sent();
        }
        self.links[index].write_at_once(route, header, payload)
    }

    fn transmit_corrupt(
        &mut self,
        route: &mut Route,
        header: &Header,
        _: &[Memory],
    ) -> Result<(), TxError> {
        let marked_route = &mut Route { source: Arrival::CORRUPT, ..route.clone() };
        let marked = Header { destination: Arrival::CORRUPT, ..*header };
        if header.destination == Qpn::MULTICAST {
            let members = self.members(route, header)?;
            return self.multicast(&members, marked_route, &marked, &[]);
        }
        let to = self
            .endpoint(route, header.destination, header.qp_type != QpType::Ud)
            .ok_or(TxError::NoRoute)?;
        if !self.has_link(to) {
            return Err(self.want_link(to, route, header.destination));
        }
        self.send_to(to, marked_route, &marked, &[])
    }

    fn is_resolved(&mut self, route: &mut Route, header: &Header) -> bool {
        if header.destination == Qpn::MULTICAST {
            return self.members(route, header).err() != Some(TxError::Unresolved);
        }
        self.endpoint(route, header.destination, header.qp_type != QpType::Ud).is_none_or(|to| {
            self.has_link(to)
                || self.want_link(to, route, header.destination) != TxError::Unresolved
        })
    }

    #[inline(always)]
    fn flush(&mut self) {
        while let Some(index) = self.last_touched.take().or_else(|| self.touched.pop()) {
            self.links[index].announce();
        }
    }

    #[inline(always)]
    fn receive(&mut self, deliver: &mut impl FnMut(&Arrival)) -> bool {
        let mut any = false;
        let mut corrupt = None;
        self.moderation.wait();
        for (index, link) in &mut self.links {
            link.pay_fence();
            any |= link.direct.help();
            if !link.is_ready() {
                continue;
            }
            any = true;
            let peer = link.peer;
            let read = link.read(
                #[inline(always)]
                |arrival| {
                    if is_authentic(&self.directory, peer, arrival) {
                        deliver(arrival);
                    }
                },
            );
            match read {
                Ok(batch) => self.moderation.on_read(batch),
                Err(Corrupt) => corrupt = Some(index),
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

    /// This queue has no file descriptor: a doorbell wakes its owner.
    fn woken(&mut self, _: u32) {}

    #[inline(always)]
    fn direct(&mut self, route: &mut Route, peer: Qpn) -> Option<&mut dyn Direct> {
        let index = self.link_to(self.endpoint(route, peer, true)?)?;
        self.chosen = index;
        if self.links[index].direct.is_offered() { Some(self) } else { None }
    }

    fn inquire(&mut self, route: &mut Route, peer: Qpn) -> Inquiry {
        let Some(endpoint) = self.endpoint(route, peer, true) else { return Inquiry::default() };
        let mut closing = self.closing.iter().map(|&index| &self.links[index]);
        if let Some(link) = closing.find(|it| it.peer.endpoint == endpoint && it.has_written()) {
            return link.inquire(route, peer, false);
        }
        let is_listed = recipient(&self.directory, route, peer) == Some(endpoint);
        match self.outgoing.get(&endpoint).map(|&index| &self.links[index]) {
            Some(link) => link.inquire(route, peer, link.is_peer_alive().unwrap_or(is_listed)),
            None => {
                route.flight.before.get_or_insert(0);
                let responder = if is_listed { Responder::Silent } else { Responder::Gone };
                Inquiry { acknowledged: None, responder }
            }
        }
    }

    fn mark_backlog(&mut self) {
        self.links.iter_mut().for_each(|(_, link)| link.mark_backlog());
    }

    fn has_backlog(&self) -> bool {
        self.links.iter().any(|(_, link)| link.has_backlog())
    }

    #[inline(always)]
    fn local_peers(&mut self) -> Option<&mut dyn LocalPeers> {
        Some(self)
    }
}

impl LocalPeers for Shm {
    #[inline]
    fn count(&self) -> usize {
        self.links.len()
    }

    #[inline]
    fn has_departed(&self) -> bool {
        self.closing.iter().any(|&index| self.links[index].is_drained())
    }

    fn forget_departed(&mut self) {
        while let Some(&index) = self.closing.iter().find(|&&it| self.links[it].is_drained()) {
            self.remove(index);
        }
    }

    fn revoke(&mut self, scope: Scope) {
        self.links.iter_mut().for_each(|(_, link)| link.direct.revoke(Some(scope)));
    }

    fn with_receipts(
        &mut self,
        route: &mut Route,
        peer: Qpn,
        leave: &mut dyn FnMut(&dyn ReceiptBook),
    ) {
        let Some(endpoint) = self.endpoint(route, peer, true) else { return };
        for &index in self.outgoing.get(&endpoint).into_iter().chain(self.crossed.get(&endpoint)) {
            self.links[index].with_receipts(&mut *leave);
        }
    }

    fn expects_work(&self) -> bool {
        self.links.iter().any(|(_, link)| link.direct.has_loans())
    }

    fn kick(&mut self) -> bool {
        self.close_unless(|link| link.is_peer_alive() != Some(false));
        self.links.iter_mut().for_each(|(_, link)| link.kick());
        let Ok(cpu) = nix::sched::sched_getcpu() else { return false };
        self.links.iter().filter(|(_, link)| link.shares_cpu(cpu)).count() > 0
    }
}

impl Direct for Shm {
    #[inline]
    fn has_cma(&mut self) -> bool {
        self.links[self.chosen].direct.has_cma()
    }

    fn lend(
        &mut self,
        route: &mut Route,
        header: &Header,
        payload: Memory,
        key: u32,
    ) -> Result<(), TxError> {
        self.touch(self.chosen);
        self.links[self.chosen].lend(route, header, payload, key)
    }

    fn grant(&mut self, route: &Route, peer: Qpn, grant: &Grant) {
        let Some(scope) = GrantScope::of_owner(route, Directory(&self.directory)) else { return };
        let (owner, pkey) = (route.source, route.port_cache.pkey);
        let name = GrantName { owner, key: grant.key, user: peer, scope, pkey };
        let second = self.crossed.get(&self.links[self.chosen].peer.endpoint).copied();
        for index in [self.chosen].into_iter().chain(second) {
            self.links[index].direct.grant(name, grant);
        }
    }

    fn access(&mut self, route: &Route, peer: Qpn, batch: &Batch) -> usize {
        let name = self.wanted_grant(route, peer, batch.rkey);
        name.map_or(0, |name| self.links[self.chosen].direct.access(route, name, batch))
    }

    fn access_mapped(&mut self, route: &Route, peer: Qpn, request: &MappedRequest) -> bool {
        let name = self.wanted_grant(route, peer, request.rkey);
        let link = &mut self.links[self.chosen];
        // The pages outlive their process, and no system call would notice that it has ended.
        link.is_peer_alive() == Some(true)
            && name.is_some_and(|name| link.direct.access_mapped(route, name, request))
    }
}
