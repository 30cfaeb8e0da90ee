//! The ports, and which of them an address belongs to.

use std::net::IpAddr;

use uhca_control::cm::{Address, Route, SubnetPath};
use uhca_pages::device::{DeviceId, FULL_MEMBER};
use uhca_wire::Gid;

/// This code stands for 537 ms, as Linux has it for RoCE.
const ACK_TIMEOUT: u8 = 17;

/// An InfiniBand port in one partition.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Membership {
    pub gid: Gid,
    pub lid: u16,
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
            && self.membership.is_none_or(|own| (own.pkey ^ route.pkey()) & !FULL_MEMBER == 0)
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
            subnet: Some(SubnetPath { slid, dlid, pkey, pkey_index, rate }),
            ..self.route(0, own.gid)
        })
    }

    /// Returns a route from an InfiniBand port, with no peer yet.
    fn subnet_route(&self) -> Option<Route> {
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
            .or_else(|| {
                self.of(devices).filter(|port| port.active).find_map(PortView::subnet_route)
            })
    }
}
