//! The packets that hold link addresses, in their Ethernet and their InfiniBand form.

mod arp;
mod dhcp;
mod discovery;
mod ip;

use std::net::IpAddr;

use rustc_hash::FxHashMap;
use uhca_wire::Qpn;

pub use self::arp::announcement;
pub use self::ip::destination;
use crate::address::{LinkAddress, Mac};
use crate::counters::Dropped;

pub const IPV4: u16 = 0x0800;
pub const ARP: u16 = 0x0806;
pub const IPV6: u16 = 0x86dd;
/// Above the 49,151 unicast LIDs of a subnet.
const MAX_NEIGHBOURS: usize = 1 << 16;

/// A packet in its other form, if that differs.
pub type Translated = Result<Option<Vec<u8>>, Dropped>;

/// All that a packet without a GRH tells of its sender.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Sender {
    pub lid: u16,
    pub qpn: Qpn,
}

pub struct Translator {
    pub own: LinkAddress,
    pub mac: Mac,
    pkey: u16,
    neighbours: FxHashMap<Mac, LinkAddress>,
    senders: FxHashMap<Sender, Mac>,
    transactions: dhcp::Transactions,
}

impl Translator {
    pub fn new(own: LinkAddress, pkey: u16) -> Self {
        Self {
            own,
            mac: Mac::of(own.gid, pkey),
            pkey,
            neighbours: Default::default(),
            senders: Default::default(),
            transactions: Default::default(),
        }
    }

    pub fn neighbour(&self, mac: Mac) -> Option<LinkAddress> {
        if mac == self.mac { Some(self.own) } else { self.neighbours.get(&mac).copied() }
    }

    pub fn mac_of(&self, sender: Sender) -> Mac {
        self.senders.get(&sender).copied().unwrap_or(Mac::STRANGER)
    }

    /// Gives the hardware address under which the host will know a peer.
    pub fn learn(&mut self, address: LinkAddress, sender: Option<Sender>) -> Mac {
        if address.gid == self.own.gid {
            return self.mac;
        }
        // The host asks again for those that are still in use.
        if self.neighbours.len().max(self.senders.len()) >= MAX_NEIGHBOURS {
            self.neighbours = FxHashMap::default();
            self.senders = FxHashMap::default();
        }
        let mac = Mac::of(address.gid, self.pkey);
        self.neighbours.insert(mac, address);
        self.senders.extend(sender.filter(|it| it.qpn == address.qpn).map(|it| (it, mac)));
        mac
    }

    /// Takes a packet of the host, without its link header.
    pub fn to_fabric(&mut self, protocol: u16, packet: &[u8]) -> Translated {
        match protocol {
            ARP => arp::to_fabric(self, packet).map(Some),
            IPV4 => dhcp::to_fabric(self, packet),
            IPV6 => discovery::to_fabric(self, packet),
            _ => Err(Dropped::UnknownProtocol),
        }
    }

    /// Takes a packet of the fabric, without its link header.
    pub fn to_host(&mut self, protocol: u16, packet: &[u8], sender: Sender) -> Translated {
        match protocol {
            ARP => arp::to_host(self, packet, sender).map(Some),
            IPV4 => dhcp::to_host(self, packet, sender),
            IPV6 => discovery::to_host(self, packet, sender),
            _ => Err(Dropped::UnknownProtocol),
        }
    }
}

/// The IP group that a packet is for, if it is for one.
pub fn group(protocol: u16, packet: &[u8]) -> Option<IpAddr> {
    destination(protocol, packet).filter(IpAddr::is_multicast)
}

fn array<const N: usize>(bytes: &[u8], at: usize) -> Result<[u8; N], Dropped> {
    bytes.get(at..).and_then(<[u8]>::first_chunk).copied().ok_or(Dropped::Malformed)
}

fn number(bytes: &[u8], at: usize) -> Result<u16, Dropped> {
    array(bytes, at).map(u16::from_be_bytes)
}

fn well_formed(condition: bool) -> Result<(), Dropped> {
    condition.then_some(()).ok_or(Dropped::Malformed)
}
