//! Joins the hosts of the fabric: it finds the one that has an address, and carries datagrams.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use uhca_cm::{Lookup, Manager, Output, PortView};
use uhca_control::cm::Route;
use uhca_control::device::DeviceId;
use uhca_control::fabric::PortId;
use uhca_subnet::fabric::Traffic;
use uhca_wire::Gid;
use uhca_wire::cm::{MAD_LEN, Mad};

use super::host::{Host, Partition, Search};
use super::seed;
use crate::connection::ConnectionId;
use crate::server::Daemon;

/// How often an address that nobody answers for is looked for again.
const LOOK_INTERVAL: Duration = Duration::from_millis(50);
/// With the LRH, BTH, DETH and ICRC.
const DATAGRAM: Traffic = Traffic { packets: 1, bytes: 8 + 12 + 8 + MAD_LEN as u64 + 4 };

fn common_bits(one: IpAddr, other: IpAddr) -> u32 {
    let bits = |ip| u128::from_be_bytes(Gid::from(ip).0);
    (bits(one) ^ bits(other)).leading_zeros()
}

impl Daemon {
    /// The HCA whose host has the connection's ids. That outlasts the fabric, so that they can
    /// still be destroyed.
    pub(super) fn cm_home(&mut self, id: ConnectionId) -> Option<DeviceId> {
        if let Some(device) = self.cm.homes.get(&id) {
            return Some(*device);
        }
        let (node, device) = self.connection(id).node.zip(self.hca_of(id))?;
        let info = &self.devices.get(device)?.info;
        self.cm.hosts.entry(device).or_insert_with(|| {
            let manager = self.cm.dormant.remove(&device).unwrap_or_else(|| Manager::new(seed()));
            Host::new(manager, node, info.clone())
        });
        self.cm.homes.insert(id, device);
        Some(device)
    }

    pub(crate) fn refresh_host(&mut self, device: DeviceId) {
        let subnet = self.fabric.as_ref().filter(|_| self.devices.get(device).is_some());
        if let Some(host) = self.cm.hosts.get_mut(&device) {
            self.has_chores |= host.refresh(subnet.map(|it| &it.fabric), self.cm.epoch.elapsed());
        }
    }

    pub(super) fn refresh_hosts(&mut self) {
        let devices: Vec<_> = self.cm.hosts.keys().copied().collect();
        devices.into_iter().for_each(|device| self.refresh_host(device));
    }

    /// Carries out all that the hosts have to do now.
    pub(super) fn run_hosts(&mut self) {
        let now = Instant::now();
        let mut busy: Vec<_> = self.cm.hosts.keys().copied().collect();
        while let Some(device) = busy.pop() {
            let time = self.cm.epoch.elapsed();
            let host = self.cm.host(device);
            host.manager.expire(time);
            host.searches.retain(|search| host.manager.is_resolving(search.handle));
            let due: Vec<_> = host.searches.extract_if(.., |it| it.next_look <= now).collect();
            due.into_iter().for_each(|search| self.search(device, search, now));
            while let Some(output) = self.cm.host(device).manager.output() {
                match output {
                    Output::Event(owner, event) => self.tell_within_share(owner, event),
                    Output::Forward(route, mad) => busy.extend(self.forward(&route, mad)),
                    Output::Lookup(handle, lookup) => {
                        let end = now + Duration::from_millis(lookup.timeout_millis.into());
                        self.search(device, Search { handle, lookup, next_look: now, end }, now);
                    }
                    // No port of a host is on Ethernet.
                    Output::Send(..) => {}
                }
            }
        }
    }

    fn search(&mut self, device: DeviceId, search: Search, now: Instant) {
        self.refresh_hosts();
        let outcome = self.resolve(device, search.lookup);
        let host = self.cm.host(device);
        if outcome == Err(libc::ETIMEDOUT) && now < search.end {
            host.searches.push(Search { next_look: search.end.min(now + LOOK_INTERVAL), ..search });
        } else {
            host.manager.found(search.handle, outcome);
        }
    }

    /// The route to the interface that has an address, and the source address that goes with it.
    fn resolve(&self, device: DeviceId, lookup: Lookup) -> Result<(Route, IpAddr), i32> {
        let Lookup { source, destination, ifindex, .. } = lookup;
        if destination.is_multicast() {
            return Err(libc::EOPNOTSUPP);
        }
        let mut sources: Vec<_> = (self.cm.hosts[&device].live_interfaces())
            .filter(|(.., view)| ifindex == 0 || ifindex == view.ifindex)
            .flat_map(|(at, interface, view)| interface.addresses().map(move |ip| (ip, at, view)))
            .filter(|(ip, ..)| ip.is_ipv4() == destination.is_ipv4())
            .filter(|(ip, ..)| source.is_none_or(|source| source == *ip))
            .collect();
        sources.sort_by_key(|(ip, ..)| std::cmp::Reverse(common_bits(*ip, destination)));
        let holders: Vec<_> = (self.cm.hosts.values().flat_map(Host::live_interfaces))
            .filter(|(_, interface, _)| interface.addresses().any(|ip| ip == destination))
            .collect();
        let found = sources.iter().find_map(|&(ip, own, from)| {
            let mut peers = holders.iter().filter(|(theirs, ..)| theirs.pkey == own.pkey);
            // The answer to ARP has to get back.
            let route = peers.find_map(|(.., to)| self.route(to, from).and(self.route(from, to)));
            Some((route?, ip))
        });
        found.ok_or(if sources.is_empty() { libc::ENETUNREACH } else { libc::ETIMEDOUT })
    }

    /// The path record, if packets get through.
    fn route(&self, from: &PortView, to: &PortView) -> Option<Route> {
        let (own, peer) = from.membership.zip(to.membership)?;
        let start = self.fabric_port(from.device, from.number)?;
        let way = self.fabric.as_ref()?.fabric.way(start, peer.lid, own.pkey)?;
        from.route_to(peer.gid, peer.lid, way.mtu, way.rate)
    }

    /// Takes a datagram where the switches would, and gives the host that has got it.
    fn forward(&mut self, route: &Route, mad: Mad) -> Option<DeviceId> {
        let (path, from) = route.subnet.zip(self.fabric_port(route.device, route.port))?;
        let fabric = &mut self.fabric.as_mut()?.fabric;
        fabric.account(from, path.dlid, path.pkey, DATAGRAM);
        let way = fabric.way(from, path.dlid, path.pkey)?;
        let PortId { node, number } = way.end;
        let mut hosts = self.cm.hosts.iter().filter(|(_, host)| host.node == node);
        let (&device, _) = hosts.find(|(device, _)| self.devices.get(**device).is_some())?;
        self.refresh_host(device);
        let now = self.cm.epoch.elapsed();
        let host = self.cm.host(device);
        let port = host.view(Partition::new(number, path.pkey)).filter(|port| port.active)?;
        let back = port.route_to(Gid(route.sgid), path.slid, way.mtu, way.rate)?;
        host.manager.receive_by(back, mad, now);
        Some(device)
    }
}
