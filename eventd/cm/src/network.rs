//! The ports, and which of them an address belongs to.

use std::net::IpAddr;

use uhca_control::cm::{Address, Route};
use uhca_control::device::DeviceId;
use uhca_wire::Gid;

/// 537 ms, as Linux has it for RoCE.
const ACK_TIMEOUT: u8 = 17;
const HOP_LIMIT: u8 = 64;

/// What the manager needs to know of a port.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PortView {
    pub device: DeviceId,
    pub guid: u64,
    pub number: u8,
    pub ifindex: u32,
    pub active: bool,
    /// As in `enum ibv_mtu`.
    pub mtu: u8,
    /// Each with its index.
    pub gids: Vec<(u8, Gid)>,
    /// Differs after the hardware address has changed, or a bond has failed over.
    pub hardware: (Vec<u8>, u32),
}

impl PortView {
    pub(crate) fn has(&self, gid: Gid) -> bool {
        self.gids.iter().any(|(_, own)| *own == gid)
    }

    pub(crate) fn carries(&self, route: &Route) -> bool {
        (self.device, self.number) == (route.device, route.port)
    }

    /// A route that starts at the first GID that is `wanted`, and has no peer yet.
    pub(crate) fn route_from(&self, wanted: impl Fn(Gid) -> bool) -> Option<Route> {
        self.gids.iter().find(|(_, gid)| wanted(*gid)).map(|&(sgid_index, sgid)| Route {
            device: self.device,
            guid: self.guid,
            port: self.number,
            sgid_index,
            sgid: sgid.0,
            dgid: [0; 16],
            mtu: self.mtu,
            flow_label: 0,
            traffic_class: 0,
            hop_limit: HOP_LIMIT,
            ack_timeout: ACK_TIMEOUT,
        })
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
    /// The ports of these devices, in their order.
    pub fn of<'a>(&'a self, devices: &'a [DeviceId]) -> impl Iterator<Item = &'a PortView> {
        devices.iter().flat_map(|device| self.0.iter().filter(move |port| port.device == *device))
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

    /// The way to this host itself. With no device on lo, any active port talks to itself.
    pub fn loopback(&self, devices: &[DeviceId], address: Address) -> Option<Route> {
        let any = |wanted: &dyn Fn(Gid) -> bool| {
            self.of(devices).filter(|port| port.active).find_map(|port| port.route_from(wanted))
        };
        (self.route_from(devices, address))
            .or_else(|| any(&|gid| gid.ip().is_ipv6() == address.ip.is_ipv6()))
            .or_else(|| any(&|_| true))
    }
}
