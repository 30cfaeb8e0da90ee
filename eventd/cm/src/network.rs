//! The ports, and which of them an address belongs to.

use std::net::IpAddr;

use uhca_control::cm::{Address, Route, SubnetPath};
use uhca_pages::device::{DEFAULT_PKEY, DeviceId, FULL_MEMBER};
use uhca_wire::Gid;
use uhca_wire::mad::sa::PathRecord;

/// This code stands for 537 ms, as Linux has it for RoCE.
const ACK_TIMEOUT: u8 = 17;

pub(crate) fn is_same_partition(one: u16, other: u16) -> bool {
    (one ^ other) & !FULL_MEMBER == 0
}

/// Gives `route` what a path record says on any link layer.
pub(crate) fn with_qos_of(record: &PathRecord, route: Route) -> Route {
    let PathRecord { mtu, flow_label, traffic_class, hop_limit, .. } = *record;
    let ack_timeout = (record.packet_life + 1).min(31);
    Route { mtu, flow_label, traffic_class, hop_limit, ack_timeout, ..route }
}

/// An InfiniBand port in one partition.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Membership {
    pub gid: Gid,
    pub lid: u16,
    /// The port has two to this power of LIDs.
    pub lmc: u8,
    pub pkey: u16,
    pub pkey_index: u16,
    /// The rate is an `enum ibv_rate`.
    pub rate: u8,
    /// The lifetime is two to this power, times 4.096 µs.
    pub packet_life: u8,
}

/// What the manager needs to know of a port. An InfiniBand port has one for each partition.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PortView {
    pub device: DeviceId,
    pub guid: u64,
    pub number: u8,
    pub ifindex: u32,
    pub active: bool,
    /// The MTU is an `enum ibv_mtu`.
    pub mtu: u8,
    /// Each GID has its index. On InfiniBand they only stand for the addresses of the IP interface.
    pub gids: Vec<(u8, Gid)>,
    /// This differs after the hardware address has changed, or a bond has failed over.
    pub hardware: (Vec<u8>, u32),
    pub membership: Option<Membership>,
    /// A driver's port reaches only those on its link. Any other reaches all others of its daemon.
    pub has_driver: bool,
}

impl PortView {
    pub(crate) fn has(&self, gid: Gid) -> bool {
        self.gids.iter().any(|(_, own)| *own == gid)
    }

    pub(crate) fn has_on_ethernet(&self, gid: Gid) -> bool {
        self.membership.is_none() && self.has(gid)
    }

    pub(crate) fn carries(&self, route: &Route) -> bool {
        (self.device, self.number) == (route.device, route.port)
            && self.membership.is_none_or(|own| is_same_partition(own.pkey, route.pkey()))
    }

    /// An Ethernet port has only the default partition.
    fn is_in(&self, pkey: u16) -> bool {
        is_same_partition(self.membership.map_or(DEFAULT_PKEY, |own| own.pkey), pkey)
    }

    /// The GIDs that `ibv_query_gid` shows, with their indexes.
    fn own_gids(&self) -> impl Iterator<Item = (u8, Gid)> {
        let of_addresses = self.gids.iter().copied().filter(|_| self.membership.is_none());
        self.membership.map(|own| (0, own.gid)).into_iter().chain(of_addresses)
    }

    /// Returns the route that a path record describes, if that starts at this InfiniBand port.
    fn route_along(&self, record: &PathRecord) -> Option<Route> {
        let own =
            self.membership.filter(|own| own.gid == record.sgid && self.is_in(record.pkey))?;
        let route = self.route_to(record.dgid, record.dlid, record.mtu, record.rate)?;
        // As in Linux, only these bits of the source LID count.
        let path_bits = record.slid & ((1 << own.lmc.min(7)) - 1);
        let slid = own.lid | path_bits;
        let path = SubnetPath { slid, path_bits: path_bits as u8, sl: record.sl, ..route.subnet? };
        Some(Route { subnet: Some(path), ..with_qos_of(record, route) })
    }

    /// A route that starts at the first GID that is `wanted`, and has no peer yet.
    pub(crate) fn route_from(&self, wanted: impl Fn(Gid) -> bool) -> Option<Route> {
        let &(sgid_index, sgid) = self.gids.iter().find(|(_, gid)| wanted(*gid))?;
        self.subnet_route().or(Some(self.route(sgid_index, sgid)))
    }

    /// Returns the route from an InfiniBand port to another, over links of this MTU and rate.
    pub fn route_to(&self, dgid: Gid, dlid: u16, mtu: u8, rate: u8) -> Option<Route> {
        let own = self.membership?;
        let Membership { lid: slid, pkey, pkey_index, .. } = own;
        Some(Route {
            dgid: dgid.0,
            mtu,
            hop_limit: 0,
            // An ACK takes twice the lifetime of a packet.
            ack_timeout: (own.packet_life + 1).min(31),
            subnet: Some(SubnetPath { slid, path_bits: 0, dlid, pkey, pkey_index, sl: 0, rate }),
            ..self.route(0, own.gid)
        })
    }

    /// Returns a route from an InfiniBand port, with no peer yet.
    pub fn subnet_route(&self) -> Option<Route> {
        self.route_to(Gid::default(), 0, self.mtu, self.membership?.rate)
    }

    fn route(&self, sgid_index: u8, sgid: Gid) -> Route {
        Route {
            device: self.device,
            guid: self.guid,
            port: self.number,
            sgid_index,
            sgid: sgid.0,
            dgid: [0; 16],
            mtu: self.mtu,
            flow_label: 0,
            traffic_class: 0,
            hop_limit: uhca_wire::DEFAULT_HOP_LIMIT,
            ack_timeout: ACK_TIMEOUT,
            subnet: None,
        }
    }
}

/// A question for the host's routing and neighbour tables.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Lookup {
    pub source: Option<IpAddr>,
    pub destination: IpAddr,
    /// The netdev that packets must leave by, or 0.
    pub ifindex: u32,
    pub timeout_millis: u32,
}

#[derive(Debug, Default)]
pub(crate) struct Network(pub Vec<PortView>);

impl Network {
    /// The ports of these devices, in their order. Within a device the active ones come first,
    /// since its ports on lo have the same addresses.
    pub fn of<'a>(&'a self, devices: &'a [DeviceId]) -> impl Iterator<Item = &'a PortView> {
        devices.iter().flat_map(|device| {
            let ports = self.0.iter().filter(move |port| port.device == *device);
            ports.clone().filter(|port| port.active).chain(ports.filter(|port| !port.active))
        })
    }

    pub fn port(&self, route: &Route) -> Option<&PortView> {
        self.0.iter().find(|port| port.carries(route))
    }

    pub fn route_from(&self, devices: &[DeviceId], address: Address) -> Option<Route> {
        let in_scope = |port: &&PortView| address.scope == 0 || address.scope == port.ifindex;
        self.of(devices)
            .filter(in_scope)
            .find_map(|port| port.route_from(|gid| gid == address.ip.into()))
    }

    /// Returns the route to this host itself. With no device on lo, any active port talks to itself.
    pub fn loopback(&self, devices: &[DeviceId], address: Address) -> Option<Route> {
        let any = |wanted: &dyn Fn(Gid) -> bool| {
            self.of(devices).filter(|port| port.active).find_map(|port| port.route_from(wanted))
        };
        (self.route_from(devices, address))
            .or_else(|| any(&|gid| gid.ip().is_ipv6() == address.ip.is_ipv6()))
            .or_else(|| any(&|_| true))
            .or_else(|| self.first_subnet_port(devices))
    }

    /// Returns a route from the first active InfiniBand port, in its first partition.
    pub fn first_subnet_port(&self, devices: &[DeviceId]) -> Option<Route> {
        let routes = self.of(devices).filter(|port| port.active).filter_map(PortView::subnet_route);
        routes.min_by_key(|route| route.subnet.is_some_and(|path| path.pkey_index != 0))
    }

    /// Returns a route from the InfiniBand port that has this GID, in that partition if it is in it.
    pub fn route_from_gid(&self, devices: &[DeviceId], gid: Gid, pkey: u16) -> Option<Route> {
        let ports = self.of(devices).filter(|it| it.membership.is_some_and(|own| own.gid == gid));
        ports.min_by_key(|port| !port.is_in(pkey))?.subnet_route()
    }

    /// Chooses a port as `cma_resolve_ib_dev` does: the first in the partition that has the GID
    /// itself, or is active and has its prefix.
    pub fn route_towards(&self, devices: &[DeviceId], dgid: Gid, pkey: u16) -> Option<Route> {
        self.of(devices).filter(|port| port.is_in(pkey)).find_map(|port| {
            let fits = |gid: Gid| gid == dgid || port.active && gid.0[..8] == dgid.0[..8];
            let (index, gid) = port.own_gids().find(|(_, gid)| fits(*gid))?;
            port.subnet_route().or(Some(port.route(index, gid)))
        })
    }

    /// Moves a route that has no path yet into a partition, if its port is in that.
    pub fn in_partition(&self, route: Route, pkey: u16) -> Route {
        let moved = self.route_from_gid(&[route.device], Gid(route.sgid), pkey);
        Route { dgid: route.dgid, ..moved.unwrap_or(route) }
    }

    /// Returns the route that a path record describes, if that starts at a port of this HCA.
    pub fn route_along(&self, device: DeviceId, record: &PathRecord) -> Option<Route> {
        self.0.iter().filter(|port| port.device == device).find_map(|it| it.route_along(record))
    }
}
