//! The sandbox's network: a veth for each port, whose far ends meet in a bridge.
//!
//! A veth has a carrier that its far end can take away, and every kernel that runs containers has
//! the driver. The kernel loads the module by itself, also for an ordinary user.

use std::net::{IpAddr, Ipv4Addr, SocketAddrV6, UdpSocket};
use std::time::{Duration, Instant};
use std::{fs, io};

use anyhow::{Context, Result, anyhow, ensure};
use netlink_packet_core::{
    NLM_F_ACK, NLM_F_CREATE, NLM_F_EXCL, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload,
};
use netlink_packet_route::address::{AddressAttribute, AddressMessage};
use netlink_packet_route::link::{
    InfoData, InfoKind, InfoVeth, LinkAttribute, LinkFlags, LinkInfo, LinkMessage,
};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};
use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_ROUTE;
use nix::ifaddrs::{InterfaceAddress, getifaddrs};
use nix::libc::EOPNOTSUPP;
use nix::net::if_::{InterfaceFlags, if_nametoindex};

/// With jumbo frames a port's MTU is 4096, as it is on `lo`.
const MTU: u32 = 9000;
const PREFIX_LEN: u8 = 24;
const BRIDGE: &str = "switch";
const LINK_TIMEOUT: Duration = Duration::from_secs(10);

/// A new namespace inherits some of these from the host. The links are all in one subnet of one
/// host, so each must answer ARP only for itself, and accept packets from the others' addresses.
const SYSCTLS: [(&str, &str); 7] = [
    ("ipv4/conf/all/rp_filter", "0"),
    ("ipv4/conf/default/rp_filter", "0"),
    ("ipv4/conf/all/accept_local", "1"),
    ("ipv4/conf/all/arp_ignore", "1"),
    ("ipv6/conf/all/accept_dad", "0"),
    ("ipv6/conf/default/accept_dad", "0"),
    ("ipv6/conf/default/router_solicitations", "0"),
];

pub fn netdev(link: u8) -> String {
    format!("eth{link}")
}

pub fn set_up(links: u8) -> Result<()> {
    for (name, value) in SYSCTLS {
        set_sysctl(name, value)?;
    }
    let socket = Socket::new(NETLINK_ROUTE).context("cannot open a netlink socket")?;
    set_link_up(&socket, "lo", None)?;
    let bridge = (links > 1).then(|| add_bridge(&socket)).transpose()?;
    for link in 0..links {
        add_veth(&socket, link, bridge)?;
    }
    await_links(links)
}

fn set_sysctl(name: &str, value: &str) -> Result<()> {
    match fs::write(format!("/proc/sys/net/{name}"), value) {
        // A kernel may have no IPv6.
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result.with_context(|| format!("cannot set the sandbox's net/{name}")),
    }
}

fn add_bridge(socket: &Socket) -> Result<u32> {
    add_link(socket, named(BRIDGE), InfoKind::Bridge, None)?;
    set_switch_side_up(socket, BRIDGE, None)?;
    Ok(if_nametoindex(BRIDGE)?)
}

fn add_veth(socket: &Socket, link: u8, bridge: Option<u32>) -> Result<()> {
    let (name, far_name) = (netdev(link), format!("sw{link}"));
    let (mut near, mut far) = (named(&name), named(&far_name));
    // A fixed address gives the same GUID and the same GIDs in every run.
    near.attributes.push(LinkAttribute::Address(vec![2, 0, 0, 0, 0, link + 1]));
    near.attributes.push(LinkAttribute::Mtu(MTU));
    far.attributes.push(LinkAttribute::Mtu(MTU));
    add_link(socket, near, InfoKind::Veth, Some(InfoData::Veth(InfoVeth::Peer(far))))?;
    set_switch_side_up(socket, &far_name, bridge)?;

    let mut address = AddressMessage::default();
    address.header.family = AddressFamily::Inet;
    address.header.prefix_len = PREFIX_LEN;
    address.header.index = if_nametoindex(name.as_str())?;
    let ip = IpAddr::from(Ipv4Addr::new(192, 0, 2, link + 1));
    address.attributes.push(AddressAttribute::Local(ip));
    address.attributes.push(AddressAttribute::Broadcast(Ipv4Addr::new(192, 0, 2, 255)));
    request(socket, RouteNetlinkMessage::NewAddress(address), NLM_F_CREATE | NLM_F_EXCL)
        .with_context(|| format!("cannot give the sandbox's {name} an address"))?;
    set_link_up(socket, &name, None)
}

/// With no address at all, the link is passed over by programs that look for a network.
fn set_switch_side_up(socket: &Socket, name: &str, bridge: Option<u32>) -> Result<()> {
    set_sysctl(&format!("ipv6/conf/{name}/disable_ipv6"), "1")?;
    set_link_up(socket, name, bridge)
}

fn named(name: &str) -> LinkMessage {
    let mut link = LinkMessage::default();
    link.attributes.push(LinkAttribute::IfName(name.into()));
    link
}

fn add_link(
    socket: &Socket,
    mut link: LinkMessage,
    kind: InfoKind,
    data: Option<InfoData>,
) -> Result<()> {
    let mut info = vec![LinkInfo::Kind(kind.clone())];
    info.extend(data.map(LinkInfo::Data));
    link.attributes.push(LinkAttribute::LinkInfo(info));
    let added = request(socket, RouteNetlinkMessage::NewLink(link), NLM_F_CREATE | NLM_F_EXCL);
    added.map_err(|error| match error.raw_os_error() {
        Some(EOPNOTSUPP) => anyhow!("a sandbox needs {kind} links; run `sudo modprobe {kind}`"),
        _ => anyhow!("cannot add a {kind} to the sandbox: {error}"),
    })
}

fn set_link_up(socket: &Socket, name: &str, bridge: Option<u32>) -> Result<()> {
    let mut link = named(name);
    link.header.flags = LinkFlags::Up;
    link.header.change_mask = LinkFlags::Up;
    link.attributes.extend(bridge.map(LinkAttribute::Controller));
    request(socket, RouteNetlinkMessage::SetLink(link), 0)
        .with_context(|| format!("cannot set the sandbox's {name} up"))
}

fn request(socket: &Socket, payload: RouteNetlinkMessage, flags: u16) -> io::Result<()> {
    let mut message = NetlinkMessage::from(payload);
    message.header.flags = NLM_F_REQUEST | NLM_F_ACK | flags;
    message.finalize();
    let mut bytes = vec![0; message.buffer_len()];
    message.serialize(&mut bytes);
    socket.send(&bytes, 0)?;
    let (answer, _) = socket.recv_from_full()?;
    let answer = NetlinkMessage::<RouteNetlinkMessage>::deserialize(&answer);
    match answer.map_err(io::Error::other)?.payload {
        NetlinkPayload::Error(error) if error.code.is_some() => Err(error.to_io()),
        _ => Ok(()),
    }
}

/// The kernel starts a link's queue, and gives it its IPv6 address, a moment after it is up. The
/// command must neither lose its first packets nor see its GID table grow.
fn await_links(links: u8) -> Result<()> {
    let disabled = fs::read_to_string("/proc/sys/net/ipv6/conf/default/disable_ipv6");
    let has_ipv6 = disabled.is_ok_and(|text| text.trim() == "0");
    let deadline = Instant::now() + LINK_TIMEOUT;
    loop {
        let all: Vec<_> = getifaddrs()?.collect();
        let is_ready = |name: String| {
            all.iter().any(|it| it.interface_name == name && (!has_ipv6 || is_bindable_ipv6(it)))
        };
        let mut veths = all.iter().filter(|it| it.interface_name != BRIDGE);
        if veths.all(|it| it.flags.contains(InterfaceFlags::IFF_RUNNING))
            && (0..links).map(netdev).all(is_ready)
        {
            return Ok(());
        }
        ensure!(Instant::now() < deadline, "the sandbox's links do not come up");
        std::thread::sleep(Duration::from_millis(1));
    }
}

fn is_bindable_ipv6(entry: &InterfaceAddress) -> bool {
    let address = entry.address.as_ref().and_then(|address| address.as_sockaddr_in6());
    address.is_some_and(|&address| UdpSocket::bind(SocketAddrV6::from(address)).is_ok())
}
