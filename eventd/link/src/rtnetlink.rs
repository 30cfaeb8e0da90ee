//! The few rtnetlink messages that ports depend on.
//!
//! Only the attributes in use are decoded. Decoding a whole link message fails on any attribute
//! that a newer kernel has extended, and the link change would be lost with it.

use std::io;
use std::net::IpAddr;

use netlink_packet_core::{
    NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer,
    NetlinkMessage, NlasIterator, parse_i32, parse_u32,
};
use netlink_packet_route::address::{AddressHeader, AddressMessage};
use netlink_packet_route::link::{LinkFlags, LinkHeader, LinkMessage};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};

use crate::netdev::{Address, Netdev, Update};

/// A value of IFLA_EVENT.
const BONDING_FAILOVER: u32 = 3;

#[derive(Debug, Clone, Copy)]
pub enum Query {
    AllLinks,
    AllAddresses,
    Link(u32),
}

impl Query {
    pub fn encode(self) -> Vec<u8> {
        let mut link = LinkMessage::default();
        let (payload, flags) = match self {
            Self::AllLinks => (RouteNetlinkMessage::GetLink(link), NLM_F_DUMP),
            Self::AllAddresses => {
                (RouteNetlinkMessage::GetAddress(AddressMessage::default()), NLM_F_DUMP)
            }
            Self::Link(ifindex) => {
                link.header.index = ifindex;
                (RouteNetlinkMessage::GetLink(link), 0)
            }
        };
        encode(NetlinkMessage::from(payload), NLM_F_REQUEST | flags)
    }
}

pub fn encode(mut message: NetlinkMessage<RouteNetlinkMessage>, flags: u16) -> Vec<u8> {
    message.header.flags = flags;
    message.finalize();
    let mut bytes = vec![0; message.buffer_len()];
    message.serialize(&mut bytes);
    bytes
}

/// An attribute that holds an address of either family.
pub fn ip_address(bytes: &[u8]) -> Option<IpAddr> {
    <[u8; 4]>::try_from(bytes)
        .map(IpAddr::from)
        .or(<[u8; 16]>::try_from(bytes).map(IpAddr::from))
        .ok()
}

/// An attribute that holds a C string.
pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
}

pub struct Message<'a>(NetlinkBuffer<&'a [u8]>);

/// The messages of one datagram.
pub fn messages(mut datagram: &[u8]) -> impl Iterator<Item = Message<'_>> {
    std::iter::from_fn(move || {
        let len = NetlinkBuffer::new_checked(datagram).ok()?.length() as usize;
        let message = NetlinkBuffer::new(&datagram[..len]);
        datagram = datagram.get(len.next_multiple_of(4)..).unwrap_or_default();
        Some(Message(message))
    })
}

impl Message<'_> {
    /// Whether this is part of a dump that may have skipped entries.
    pub fn is_interrupted(&self) -> bool {
        self.0.flags() & NLM_F_DUMP_INTR != 0
    }

    /// The outcome of a query, if this message ends its answer.
    pub fn outcome(&self) -> Option<io::Result<()>> {
        matches!(self.0.message_type(), NLMSG_DONE | NLMSG_ERROR).then(|| {
            match self.payload().get(..4).and_then(|code| parse_i32(code).ok()) {
                Some(code @ ..0) => Err(io::Error::from_raw_os_error(-code)),
                _ => Ok(()),
            }
        })
    }

    /// Whether this answers a query from the socket with this address.
    pub fn is_for(&self, port: u32) -> bool {
        self.0.port_number() == port
    }

    pub fn update(&self) -> Option<Update> {
        match self.0.message_type() {
            libc::RTM_NEWLINK => self.link().map(Update::Link),
            libc::RTM_DELLINK => self.link().map(|link| Update::LinkGone(link.ifindex)),
            libc::RTM_NEWADDR => self.address().map(|(i, it)| Update::Address(i, it)),
            libc::RTM_DELADDR => self.address().map(|(i, it)| Update::AddressGone(i, it)),
            _ => None,
        }
    }

    pub fn payload(&self) -> &[u8] {
        NetlinkBuffer::new(self.0.clone().into_inner()).payload()
    }

    /// The attributes of these kinds, found in one pass: a link has some dozens.
    pub fn attributes<const N: usize>(
        &self,
        header_len: usize,
        kinds: [u16; N],
    ) -> [Option<&[u8]>; N] {
        let mut found = [None; N];
        let body = self.payload().get(header_len..).unwrap_or_default();
        for attribute in NlasIterator::new(body).map_while(Result::ok) {
            if let Some(index) = kinds.iter().position(|&kind| kind == attribute.kind()) {
                let len = attribute.length().into();
                found[index] = attribute.into_inner().get(4..len);
            }
        }
        found
    }

    fn link(&self) -> Option<Netdev> {
        let header = LinkHeader::parse(self.payload()).ok()?;
        // A bridge reports on its ports in the same group, with RTM_DELLINK when one only leaves.
        if header.interface_family != AddressFamily::Unspec {
            return None;
        }
        let kinds = [
            libc::IFLA_IFNAME,
            libc::IFLA_ADDRESS,
            libc::IFLA_MTU,
            libc::IFLA_CARRIER_UP_COUNT,
            libc::IFLA_CARRIER_DOWN_COUNT,
            libc::IFLA_LINK,
            libc::IFLA_LINK_NETNSID,
            libc::IFLA_MASTER,
            libc::IFLA_EVENT,
            libc::IFLA_OPERSTATE,
        ];
        let [name, mac, mtu, ups, downs, lower, lower_namespace, master, event, operstate] =
            self.attributes(size_of::<libc::ifinfomsg>(), kinds);
        let number =
            |bytes: Option<&[u8]>| bytes.and_then(|bytes| parse_u32(bytes).ok()).unwrap_or(0);
        let lower_up = header.flags.contains(LinkFlags::LowerUp);
        // The flag follows the carrier at once, the operational state only when the watcher runs.
        let operstate = operstate.and_then(<[u8]>::first).map(|&state| i32::from(state));
        let oper_down =
            matches!(operstate, Some(libc::IF_OPER_DOWN | libc::IF_OPER_LOWERLAYERDOWN));
        Some(Netdev {
            ifindex: header.index,
            name: text(name?),
            mac: mac.unwrap_or_default().to_vec(),
            // Wireless extensions send link messages with little but the name; they say nothing.
            mtu: parse_u32(mtu?).ok()?,
            admin_up: header.flags.contains(LinkFlags::Up),
            lower_up,
            watcher_lags: lower_up && oper_down,
            carrier_ups: number(ups),
            carrier_downs: number(downs),
            is_loopback: header.flags.contains(LinkFlags::Loopback),
            lower: if lower_namespace.is_none() { number(lower) } else { 0 },
            master: number(master),
            failovers: (number(event) == BONDING_FAILOVER).into(),
            addresses: Vec::new(),
        })
    }

    fn address(&self) -> Option<(u32, Address)> {
        const HEADER_LEN: usize = 8;
        let header = AddressHeader::parse(self.payload()).ok()?;
        // On a point-to-point link IFA_ADDRESS is the peer's.
        let [local, address] = self.attributes(HEADER_LEN, [libc::IFA_LOCAL, libc::IFA_ADDRESS]);
        let is_ip = matches!(header.family, AddressFamily::Inet | AddressFamily::Inet6);
        let ip = ip_address(local.or(address).filter(|_| is_ip)?)?;
        Some((header.index, Address { ip, prefix_len: header.prefix_len }))
    }
}
