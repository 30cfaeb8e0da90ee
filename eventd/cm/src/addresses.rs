//! Binding an id to an address, and finding the port that leads to its peer's.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use uhca_control::cm::{
    Address, CmEvent, CmEventKind as Kind, Handle, IbAddress, Route, SubnetPath,
};
use uhca_wire::Gid;

use crate::bindings::{is_wildcard, port_space_of};
use crate::id::IdState;
use crate::network::{Lookup, PortView};
use crate::{Error, Manager, Output, require};

const NO_DEVICE: Error = Error(libc::ENODEV, "no device of this program has that address");

impl Manager {
    pub(crate) fn bind(&mut self, handle: Handle, mut address: Address) -> Result<(), Error> {
        let id = &self.ids[&handle];
        require(id.state == IdState::Idle, "the id is bound already")?;
        if let (IpAddr::V6(ip), None) = (address.ip, address.ib) {
            let is_scoped = !ip.is_unicast_link_local() || address.scope != 0;
            require(is_scoped, "a link-local address needs a scope")?;
            if ip.to_ipv4_mapped().is_some() {
                return Err(Error(libc::EADDRNOTAVAIL, "an IPv4 address needs AF_INET"));
            }
        }
        let route = match address.ib {
            Some(_) if is_wildcard(address) => None,
            Some(ib) => self.network.route_from_gid(&id.devices, address.ip.into(), ib.pkey),
            None => self.network.route_from(&id.devices, address),
        };
        if route.is_none() && !is_wildcard(address) {
            return Err(NO_DEVICE);
        }
        let port_space =
            address.ib.map_or(Ok(id.port_space), |it| port_space_of(it, id.port_space))?;
        if address.port == 0 {
            address.port = self.bindings.free_port(port_space, &mut self.random)?;
        }
        if let Some(ib) = &mut address.ib {
            ib.service_id = u64::from(port_space) << 16 | u64::from(address.port);
            ib.service_mask = u64::MAX;
        }
        self.bindings.check(&self.ids, handle, address, id.reuses_address)?;
        self.bindings.add(address.service_id(port_space), handle);
        let id = self.id(handle);
        id.state = IdState::Bound;
        id.source = Some(address);
        id.route = route;
        id.pkey = address.ib.map(|ib| ib.pkey);
        Ok(())
    }

    pub(crate) fn resolve_address(
        &mut self,
        handle: Handle,
        source: Option<Address>,
        mut destination: Address,
        timeout_millis: u32,
    ) -> Result<(), Error> {
        if self.id(handle).state == IdState::Idle {
            let ib = destination.ib.map(|it| IbAddress { pkey: it.pkey, ..IbAddress::default() });
            self.bind(handle, source.unwrap_or(Address { ib, ..destination.wildcard() }))?;
        }
        let id = self.id(handle);
        require(matches!(id.state, IdState::Bound | IdState::ServiceResolved), "the id is in use")?;
        let source = id.source.unwrap_or(Address::ANY);
        require(source.family() == destination.family(), "the addresses are of two families")?;
        if let Some(ib) = destination.ib {
            return self.resolve_gid(handle, source, destination, ib.pkey);
        }
        if destination.ip.is_unspecified() {
            destination.ip = if destination.ip.is_ipv4() {
                Ipv4Addr::LOCALHOST.into()
            } else {
                Ipv6Addr::LOCALHOST.into()
            };
        }
        id.state = IdState::Resolving;
        id.destination = Some(destination);
        let id = &self.ids[&handle];
        let own_source = (!source.ip.is_unspecified()).then_some(source.ip);
        let from = id.route.and_then(|route| self.network.port(&route));
        let is_local = self.network.0.iter().any(|to| {
            let is_apart = |from: &PortView| from != to && (from.has_driver || to.has_driver);
            to.has_on_ethernet(destination.ip.into()) && !from.is_some_and(is_apart)
        });
        if destination.ip.is_loopback() {
            let route = id.route.or_else(|| self.network.loopback(&id.devices, destination));
            let route = route.map(|route| {
                let subnet = route.subnet.map(|path| SubnetPath { dlid: path.slid, ..path });
                Route { dgid: route.sgid, subnet, ..route }
            });
            self.resolved(
                handle,
                route
                    .map(|route| (route, own_source.unwrap_or(destination.ip)))
                    .ok_or(libc::ENODEV),
            );
        } else if is_local
            || destination.ip.is_multicast() && id.route.is_some_and(|it| it.subnet.is_none())
        {
            // No look-up is needed within the daemon.
            let route = id.route.or_else(|| self.network.loopback(&id.devices, destination));
            let route =
                route.filter(|route| Gid(route.sgid).ip().is_ipv4() == destination.ip.is_ipv4());
            self.resolved_by(handle, route.ok_or(libc::ENODEV));
        } else {
            let ifindex = id
                .route
                .and_then(|route| self.network.port(&route))
                .map_or(destination.scope, |port| port.ifindex);
            let lookup =
                Lookup { source: own_source, destination: destination.ip, ifindex, timeout_millis };
            self.outputs.push_back(Output::Lookup(handle, lookup));
        }
        Ok(())
    }

    /// A GID needs no look-up, so this only chooses a port. As in Linux, that may be an Ethernet one.
    fn resolve_gid(
        &mut self,
        handle: Handle,
        source: Address,
        destination: Address,
        pkey: u16,
    ) -> Result<(), Error> {
        let id = &self.ids[&handle];
        let is_loopback = is_wildcard(destination);
        let chosen = id.route.or_else(|| match is_loopback {
            true => (self.network.first_subnet_port(&id.devices))
                .or_else(|| self.network.loopback(&id.devices, destination)),
            false => self.network.route_towards(&id.devices, destination.ip.into(), pkey),
        });
        let reason = "no active port of this program is in that subnet and partition";
        let route = chosen.ok_or(Error(libc::ENODEV, reason))?;
        let (ip, pkey) = match (id.route, is_loopback) {
            (Some(_), _) => (source.ip, id.pkey),
            (None, true) => (Ipv6Addr::LOCALHOST.into(), Some(route.pkey())),
            (None, false) => (Ipv6Addr::from(route.sgid).into(), id.pkey),
        };
        let dgid = if is_loopback { route.sgid } else { Gid::from(destination.ip).0 };
        let route = self.network.in_partition(Route { dgid, ..route }, pkey.unwrap_or(0));
        let id = self.id(handle);
        id.pkey = pkey;
        id.destination = Some(destination);
        self.resolved(handle, Ok((route, ip)));
        Ok(())
    }

    /// The [`Output::Lookup`] that the last call has caused, for one who can tell at once whether
    /// there is a route.
    pub fn take_lookup(&mut self) -> Option<(Handle, Lookup)> {
        let Some(&Output::Lookup(handle, lookup)) = self.outputs.back() else { return None };
        self.outputs.pop_back();
        Some((handle, lookup))
    }

    /// Ends a lookup with no event.
    pub fn cancel_lookup(&mut self, handle: Handle) {
        self.id(handle).state = IdState::Bound;
    }

    /// Takes the source address and netdev that lead to the destination, or an error number.
    pub fn on_address_resolved(&mut self, handle: Handle, outcome: Result<(IpAddr, u32), i32>) {
        let Some(id) = self.ids.get(&handle).filter(|id| id.state == IdState::Resolving) else {
            return;
        };
        let route = |(ip, scope)| {
            id.route.or_else(|| {
                self.network.route_from(&id.devices, Address { scope, ..Address::new(ip, 0) })
            })
        };
        self.resolved_by(handle, outcome.and_then(|found| route(found).ok_or(libc::ENODEV)));
    }

    /// Takes the whole InfiniBand route and the source address, or an error number.
    pub fn on_path_resolved(&mut self, handle: Handle, outcome: Result<(Route, IpAddr), i32>) {
        if self.is_resolving(handle) {
            self.resolved(handle, outcome);
        }
    }

    pub fn is_resolving(&self, handle: Handle) -> bool {
        self.ids.get(&handle).is_some_and(|id| id.state == IdState::Resolving)
    }

    fn resolved_by(&mut self, handle: Handle, route: Result<Route, i32>) {
        let dgid = Gid::from(self.id(handle).destination.unwrap_or(Address::ANY).ip).0;
        self.resolved(handle, route.map(|route| (Route { dgid, ..route }, Gid(route.sgid).ip())));
    }

    fn resolved(&mut self, handle: Handle, outcome: Result<(Route, IpAddr), i32>) {
        let id = self.id(handle);
        let event = match outcome {
            Ok((route, ip)) => {
                let scope = id.destination.map_or(0, |destination| destination.scope);
                id.source = id.source.map(|source| Address { ip, scope, ..source });
                id.state = IdState::AddressResolved;
                id.route = Some(route);
                CmEvent::new(handle, Kind::AddressResolved, 0)
            }
            Err(errno) => {
                id.state = IdState::Bound;
                CmEvent::new(handle, Kind::AddressError, -errno)
            }
        };
        self.emit_event(event);
    }
}
