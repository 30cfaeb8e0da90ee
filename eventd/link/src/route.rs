//! The host's routes and neighbours, for resolving an address as the kernel's RDMA stack does.

use std::io;
use std::net::{IpAddr, SocketAddr, SocketAddrV6, UdpSocket};

use netlink_packet_core::{NLM_F_REQUEST, NetlinkMessage};
use netlink_packet_route::neighbour::{NeighbourAddress, NeighbourAttribute, NeighbourMessage};
use netlink_packet_route::route::{RouteAttribute, RouteMessage};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};
use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_ROUTE;

use crate::rtnetlink::{Message, encode, ip_address, messages};
use crate::source::receive;

/// The size of `struct rtmsg` and of `struct ndmsg`.
const HEADER_LEN: usize = 12;
const DISCARD_PORT: u16 = 9;

/// The first step toward an address.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Hop {
    pub source: IpAddr,
    pub ifindex: u32,
    /// The gateway or the destination, if that has a link-layer address to be found.
    neighbour: Option<IpAddr>,
}

fn family(ip: IpAddr) -> AddressFamily {
    if ip.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 }
}

fn ask<T>(
    question: RouteNetlinkMessage,
    read: impl FnOnce(&Message) -> Option<T>,
) -> io::Result<T> {
    let (socket, mut buffer) = (Socket::new(NETLINK_ROUTE)?, Vec::with_capacity(4096));
    socket.send(&encode(NetlinkMessage::from(question), NLM_F_REQUEST), 0)?;
    receive(&socket, &mut buffer)?;
    let unreachable = || io::Error::from_raw_os_error(libc::ENETUNREACH);
    let answer = messages(&buffer).next().ok_or_else(unreachable)?;
    answer.outcome().transpose()?;
    read(&answer).ok_or_else(unreachable)
}

impl Hop {
    /// `ifindex` is the netdev that packets must leave by, or 0.
    pub fn toward(destination: IpAddr, source: Option<IpAddr>, ifindex: u32) -> io::Result<Self> {
        let mut route = RouteMessage::default();
        let prefix = if destination.is_ipv4() { 32 } else { 128 };
        (route.header.address_family, route.header.destination_prefix_length) =
            (family(destination), prefix);
        route.header.source_prefix_length = source.map_or(0, |_| prefix);
        route.attributes.push(RouteAttribute::Destination(destination.into()));
        route.attributes.extend(source.map(|source| RouteAttribute::Source(source.into())));
        route.attributes.extend((ifindex != 0).then_some(RouteAttribute::Oif(ifindex)));
        ask(RouteNetlinkMessage::GetRoute(route), |answer| {
            let [preferred, netdev, gateway] = answer
                .attributes(HEADER_LEN, [libc::RTA_PREFSRC, libc::RTA_OIF, libc::RTA_GATEWAY]);
            let is_unicast =
                *answer.payload().get(7)? == libc::RTN_UNICAST && !destination.is_multicast();
            Some(Self {
                source: source.or_else(|| ip_address(preferred?))?,
                ifindex: u32::from_ne_bytes(netdev?.try_into().ok()?),
                neighbour: is_unicast.then(|| gateway.and_then(ip_address).unwrap_or(destination)),
            })
        })
    }

    /// Whether the neighbour's link-layer address is known, or none is needed.
    pub fn is_resolved(&self) -> bool {
        let Some(ip) = self.neighbour else { return true };
        let mut entry = NeighbourMessage::default();
        (entry.header.family, entry.header.ifindex) = (family(ip), self.ifindex);
        entry.attributes.push(NeighbourAttribute::Destination(match ip {
            IpAddr::V4(ip) => NeighbourAddress::Inet(ip),
            IpAddr::V6(ip) => NeighbourAddress::Inet6(ip),
        }));
        let state =
            |answer: &Message| Some(u16::from_ne_bytes(*answer.payload().get(8..)?.first_chunk()?));
        match ask(RouteNetlinkMessage::GetNeighbour(entry), state) {
            Ok(state) => state & !(libc::NUD_INCOMPLETE | libc::NUD_FAILED) != 0,
            // A kernel that cannot be asked does not stand in the way.
            Err(error) => error.raw_os_error() != Some(libc::ENOENT),
        }
    }

    /// Has the kernel look for the neighbour. Without privilege, the way is to send it something:
    /// an empty datagram to the discard port.
    pub fn solicit(&self) {
        let scoped = |ip, port| match ip {
            IpAddr::V4(ip) => SocketAddr::from((ip, port)),
            IpAddr::V6(ip) => SocketAddrV6::new(ip, port, 0, self.ifindex).into(),
        };
        if let (Some(neighbour), Ok(socket)) =
            (self.neighbour, UdpSocket::bind(scoped(self.source, 0)))
        {
            let _ = socket.send_to(&[], scoped(neighbour, DISCARD_PORT));
        }
    }
}
