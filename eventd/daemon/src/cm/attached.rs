//! The InfiniBand devices of drivers. They are in this host, so their ports stand beside the
//! Ethernet ones. Only the IP interface over a port can find the path to an address behind it.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use uhca_cm::{Lookup, Manager, PortView};
use uhca_control::cm::{FoundPath, Handle, Route};
use uhca_pages::device::{DeviceId, DevicePort};
use uhca_subnet::fabric::Packet;
use uhca_wire::Gid;
use uhca_wire::cm::Mad;

use super::hca_ports::{HcaPorts, Interface, Partition};
use super::host::{CHECK_INTERVAL, Search};
use crate::peer::ConnectionId;

#[derive(Default)]
pub struct AttachedHcas {
    pub all: BTreeMap<DeviceId, HcaPorts>,
    searches: Vec<Search>,
}

impl AttachedHcas {
    pub fn views(&self) -> impl Iterator<Item = PortView> {
        self.all.values().flat_map(|ports| ports.views.iter().cloned())
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.searches.iter().map(|search| search.next_check).min()
    }

    /// Finds the interface that a look-up is for, and the source address that goes with it.
    fn interface_for(&self, lookup: Lookup) -> Option<(&Interface, &PortView, IpAddr)> {
        let Lookup { source, destination, ifindex, .. } = lookup;
        let interfaces = self.all.values().flat_map(HcaPorts::live_interfaces);
        let candidates = interfaces
            .filter(|(.., view)| ifindex == 0 || ifindex == view.ifindex)
            .flat_map(|(_, it, view)| it.netdev.addresses.iter().map(move |own| (it, view, own)))
            .filter(|(.., own)| source.map_or(own.covers(destination), |source| source == own.ip));
        let best = candidates.max_by_key(|(.., own)| own.prefix_len);
        best.map(|(interface, view, own)| (interface, view, own.ip))
    }

    /// Begins a search, and says whether the address is behind one of these ports.
    pub fn look_up(&mut self, handle: Handle, lookup: Lookup, now: Instant) -> bool {
        let is_ours = self.interface_for(lookup).is_some();
        if is_ours {
            let end = now + Duration::from_millis(lookup.timeout_millis.into());
            self.searches.push(Search { handle, lookup, next_check: now, end });
        }
        is_ours
    }

    /// Carries the searches on. Gives the interfaces to ask, each with the address to ask for.
    pub fn search(&mut self, manager: &mut Manager, now: Instant) -> Vec<(ConnectionId, IpAddr)> {
        self.searches.retain(|search| manager.is_resolving(search.handle));
        let due: Vec<_> = self.searches.extract_if(.., |it| it.next_check <= now).collect();
        let mut questions = Vec::new();
        for search in due {
            let destination = search.lookup.destination;
            let outcome = match self.interface_for(search.lookup) {
                None => Err(libc::ENETUNREACH),
                Some((_, view, source)) if destination.is_multicast() => {
                    view.subnet_route().map(|route| (route, source)).ok_or(libc::ENODEV)
                }
                Some((_, view, source))
                    if view.gids.iter().any(|it| it.1 == destination.into()) =>
                {
                    let own = view
                        .membership
                        .and_then(|it| view.route_to(it.gid, it.lid, view.mtu, it.rate));
                    own.map(|route| (route, source)).ok_or(libc::ENODEV)
                }
                Some(_) if search.end <= now => Err(libc::ETIMEDOUT),
                Some((interface, ..)) => {
                    if !questions.contains(&(interface.owner, destination)) {
                        questions.push((interface.owner, destination));
                    }
                    let next_check = search.end.min(now + CHECK_INTERVAL);
                    self.searches.push(Search { next_check, ..search });
                    continue;
                }
            };
            manager.on_path_resolved(search.handle, outcome);
        }
        questions
    }

    /// Takes the answer of the interface that the connection `from` has.
    pub fn found(&self, manager: &mut Manager, from: ConnectionId, path: FoundPath) {
        for search in self.searches.iter().filter(|it| it.lookup.destination == path.address) {
            if let Some((interface, view, source)) = self.interface_for(search.lookup)
                && interface.owner == from
                && let Some(route) = view.route_to(Gid(path.gid), path.lid, path.mtu, path.rate)
            {
                manager.on_path_resolved(search.handle, Ok((route, source)));
            }
        }
    }

    /// Takes a datagram of the connection manager's class.
    pub fn receive(&self, manager: &mut Manager, at: DevicePort, packet: &Packet, now: Duration) {
        let partition = Partition::new(at.number, packet.pkey);
        if let Some(view) = self.all.get(&at.device).and_then(|ports| ports.view(partition))
            && let Some(own) = view.membership.filter(|_| view.active)
            && let Some(mad) = Mad::parse(&packet.mad.0)
            && let Some(back) = view.route_to(
                manager.gid_of_sender(at, packet.slid, &mad),
                packet.slid,
                view.mtu,
                own.rate,
            )
        {
            manager.receive_by(back, mad, now);
        }
    }
}

/// Makes the packet that takes a datagram along an InfiniBand route.
pub fn packet(route: &Route, mad: &Mad) -> Option<(DevicePort, Box<Packet>)> {
    let path = route.subnet?;
    let packet = Packet::new(path.slid, path.dlid, uhca_wire::mad::Mad(mad.emit()));
    let port = DevicePort { device: route.device, number: route.port };
    Some((port, Box::new(Packet { pkey: path.pkey, sl: path.sl, ..packet })))
}
