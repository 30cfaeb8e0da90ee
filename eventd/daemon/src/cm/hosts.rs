//! Joins the hosts of the fabric: it finds the one that has an address, and carries datagrams.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use uhca_cm::{Lookup, Manager, Output, PortView};
use uhca_control::cm::Route;
use uhca_control::fabric::{NodeId, PortId};
use uhca_pages::device::{DeviceId, DeviceInfo};
use uhca_subnet::fabric::{Fabric, Packet};
use uhca_wire::Gid;
use uhca_wire::cm::Mad;

use super::clients::IdOwners;
use super::hca_ports::{HcaPorts, Partition};
use super::host::{CHECK_INTERVAL, Hca, Home, Host, Search};
use super::questions::Questions;

fn common_bits(one: IpAddr, other: IpAddr) -> u32 {
    let bits = |ip| u128::from_be_bytes(Gid::from(ip).0);
    (bits(one) ^ bits(other)).leading_zeros()
}

/// The hosts that have had ids or interfaces.
pub struct Hosts {
    pub all: BTreeMap<Home, Host>,
    /// These are the HCAs of all those hosts.
    pub hcas: BTreeMap<DeviceId, Hca>,
    /// The managers count their time from here.
    epoch: Instant,
}

impl Hosts {
    pub fn new(epoch: Instant) -> Self {
        Self { all: BTreeMap::new(), hcas: BTreeMap::new(), epoch }
    }

    pub fn add(&mut self, home: Home, manager: Manager, hcas: &[(NodeId, &DeviceInfo)]) {
        for &(node, info) in hcas {
            let new = || Hca { ports: HcaPorts::new(node, info.clone()), is_present: true };
            let hca = self.hcas.entry(info.id).or_insert_with(new);
            for route in manager.routes().filter(|route| route.device == info.id) {
                hca.ports.add_partition(Partition::new(route.port, route.pkey()));
            }
        }
        self.all.insert(home.clone(), Host::new(manager, home));
    }

    /// Gives a host whose manager knows the ports as they are now.
    pub fn refreshed(
        &mut self,
        home: &Home,
        fabric: Option<&Fabric>,
        now: Instant,
    ) -> Option<&mut Host> {
        let host = self.all.get_mut(home)?;
        host.refresh(&mut self.hcas, fabric, now - self.epoch);
        Some(host)
    }

    /// Refreshes each host that has this HCA.
    pub fn refresh_hca(&mut self, device: DeviceId, fabric: Option<&Fabric>, now: Instant) {
        for (_, host) in self.all.iter_mut().filter(|(home, _)| home.contains(&device)) {
            host.refresh(&mut self.hcas, fabric, now - self.epoch);
        }
    }

    /// `exists` says which HCAs are still devices. A host that has lost one stays while it `is_used`.
    pub fn set_devices(
        &mut self,
        exists: impl Fn(DeviceId) -> bool,
        is_used: impl Fn(&Home) -> bool,
        fabric: Option<&Fabric>,
        now: Instant,
    ) {
        for (&device, hca) in &mut self.hcas {
            hca.is_present = exists(device);
        }
        self.all.retain(|home, host| {
            host.refresh(&mut self.hcas, fabric, now - self.epoch);
            home.iter().all(|&device| exists(device)) || is_used(home)
        });
        let in_hosts: BTreeSet<_> = self.all.keys().flatten().collect();
        self.hcas.retain(|device, _| in_hosts.contains(device));
    }

    pub fn deadline(&self) -> Option<Instant> {
        let protocol = self.all.values().filter_map(|host| host.manager.deadline());
        let searches = self.all.values().flat_map(|host| &host.searches).map(|it| it.next_check);
        protocol.map(|time| self.epoch + time).chain(searches).min()
    }

    fn host(&mut self, home: &Home) -> &mut Host {
        self.all.get_mut(home).expect("no host ends while the hosts run")
    }

    fn fabric_port(&self, device: DeviceId, number: u8) -> Option<PortId> {
        let Hca { ports, is_present } = self.hcas.get(&device)?;
        let exists = *is_present && (1..=ports.info.ports).contains(&number);
        exists.then_some(PortId { node: ports.node, number })
    }

    /// Carries out all that the hosts have to do now.
    pub fn run(
        &mut self,
        owners: &mut IdOwners,
        questions: &mut Questions,
        mut fabric: Option<&mut Fabric>,
        now: Instant,
    ) {
        let time = now - self.epoch;
        let mut busy: Vec<_> = self.all.keys().cloned().collect();
        while let Some(ref home) = busy.pop() {
            let host = self.host(home);
            host.manager.expire(time);
            host.searches.retain(|search| host.manager.is_resolving(search.handle));
            let due: Vec<_> = host.searches.extract_if(.., |it| it.next_check <= now).collect();
            for search in due {
                busy.extend(self.search(home, search, fabric.as_deref(), now));
            }
            while let Some(output) = self.host(home).manager.output() {
                match output {
                    Output::Event(owner, event) => {
                        owners.queue_event(&mut self.host(home).manager, owner, event, time);
                    }
                    Output::Forward(route, mad) => {
                        if let Some(fabric) = fabric.as_deref_mut() {
                            busy.extend(self.forward(fabric, &route, mad, time));
                        }
                    }
                    Output::Lookup(handle, lookup) => {
                        let end = now + Duration::from_millis(lookup.timeout_millis.into());
                        let search = Search { handle, lookup, next_check: now, end };
                        busy.extend(self.search(home, search, fabric.as_deref(), now));
                    }
                    Output::AskSa { question, from, mad, timeout_millis } => {
                        questions.ask(Some(home.clone()), question, from, *mad, timeout_millis);
                    }
                    // No port of a host is on Ethernet.
                    Output::Send(..) => {}
                }
            }
        }
    }

    /// Looks for an address once. Returns the hosts whose ports have turned out to be new.
    fn search(
        &mut self,
        home: &Home,
        search: Search,
        fabric: Option<&Fabric>,
        now: Instant,
    ) -> Vec<Home> {
        let mut changed = Vec::new();
        for (id, host) in &mut self.all {
            if host.refresh(&mut self.hcas, fabric, now - self.epoch) {
                changed.push(id.clone());
            }
        }
        let outcome = self.resolve(fabric, home, search.lookup);
        let host = self.host(home);
        if outcome == Err(libc::ETIMEDOUT) && now < search.end {
            host.searches
                .push(Search { next_check: search.end.min(now + CHECK_INTERVAL), ..search });
        } else {
            host.manager.on_path_resolved(search.handle, outcome);
        }
        changed
    }

    /// Returns the route to the interface that has an address, and the source address that goes with it.
    fn resolve(
        &self,
        fabric: Option<&Fabric>,
        home: &Home,
        lookup: Lookup,
    ) -> Result<(Route, IpAddr), i32> {
        let Lookup { source, destination, ifindex, .. } = lookup;
        let mut sources: Vec<_> = (home
            .iter()
            .flat_map(|it| self.hcas[it].ports.live_interfaces()))
        .filter(|(.., view)| ifindex == 0 || ifindex == view.ifindex)
        .flat_map(|(at, interface, view)| interface.addresses().map(move |ip| (ip, at, view)))
        .filter(|(ip, ..)| ip.is_ipv4() == destination.is_ipv4())
        .filter(|(ip, ..)| source.is_none_or(|source| source == *ip))
        .collect();
        sources.sort_by_key(|(ip, ..)| std::cmp::Reverse(common_bits(*ip, destination)));
        if destination.is_multicast() {
            // A group has a path only once it has been joined.
            let found = sources.iter().find_map(|&(ip, _, from)| Some((from.subnet_route()?, ip)));
            return found.ok_or(libc::ENETUNREACH);
        }
        let candidates: Vec<_> = (self.hcas.values().flat_map(|hca| hca.ports.live_interfaces()))
            .filter(|(_, interface, _)| interface.addresses().any(|ip| ip == destination))
            .collect();
        let found = sources.iter().find_map(|&(ip, own, from)| {
            let mut peers = candidates.iter().filter(|(theirs, ..)| theirs.pkey == own.pkey);
            // The answer to ARP has to get back.
            let route = peers.find_map(|(.., to)| {
                self.route(fabric?, to, from).and(self.route(fabric?, from, to))
            });
            Some((route?, ip))
        });
        found.ok_or(if sources.is_empty() { libc::ENETUNREACH } else { libc::ETIMEDOUT })
    }

    /// Returns the path record, if packets get through.
    fn route(&self, fabric: &Fabric, from: &PortView, to: &PortView) -> Option<Route> {
        let (own, peer) = from.membership.zip(to.membership)?;
        let start = self.fabric_port(from.device, from.number)?;
        let links = fabric.unicast_path(start, peer.lid, own.pkey)?;
        from.route_to(peer.gid, peer.lid, links.mtu, links.rate)
    }

    /// Takes a datagram where the switches would, and gives the host that has got it.
    fn forward(
        &mut self,
        fabric: &mut Fabric,
        route: &Route,
        mad: Mad,
        now: Duration,
    ) -> Option<Home> {
        let (path, from) = route.subnet.zip(self.fabric_port(route.device, route.port))?;
        let packet = Packet::new(path.slid, path.dlid, uhca_wire::mad::Mad(mad.emit()));
        if !fabric.lets_through(from, Packet { pkey: path.pkey, sl: path.sl, ..packet }) {
            return None;
        }
        let links = fabric.unicast_path(from, path.dlid, path.pkey)?;
        let PortId { node, number } = links.end;
        let (&device, _) =
            self.hcas.iter().find(|(_, it)| it.ports.node == node && it.is_present)?;
        let mut hosts: Vec<_> =
            self.all.iter_mut().filter(|(home, _)| home.contains(&device)).collect();
        for (_, host) in &mut hosts {
            host.refresh(&mut self.hcas, Some(fabric), now);
        }
        let port = self.hcas[&device].ports.view(Partition::new(number, path.pkey));
        let port = port.filter(|port| port.active)?;
        let back = port.route_to(Gid(route.sgid), path.slid, links.mtu, links.rate)?;
        // Only one may answer, or the others would reject what is not theirs.
        let (home, host) = hosts.into_iter().reduce(|best, next| {
            let interest = |host: &Host| host.manager.interest_in(&back, &mad);
            if interest(next.1) > interest(best.1) { next } else { best }
        })?;
        host.manager.receive_by(back, mad, now);
        Some(home.clone())
    }
}
