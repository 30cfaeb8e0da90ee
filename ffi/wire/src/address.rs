//! Network-layer addresses.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::ops::Range;

pub const MULTICAST_LIDS: Range<u16> = 0xc000..0xffff;

/// A global identifier. Under RoCE v2 it is an IPv6 address, or an IPv4 one mapped into IPv6.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Gid(pub [u8; 16]);

impl Gid {
    pub fn is_zero(&self) -> bool {
        self.0 == [0; 16]
    }

    pub fn ip(&self) -> IpAddr {
        Ipv6Addr::from(self.0).to_canonical()
    }

    pub fn is_multicast(&self) -> bool {
        self.ip().is_multicast()
    }
}

impl From<IpAddr> for Gid {
    fn from(address: IpAddr) -> Self {
        Self(match address {
            IpAddr::V4(v4) => v4.to_ipv6_mapped().octets(),
            IpAddr::V6(v6) => v6.octets(),
        })
    }
}

impl fmt::Debug for Gid {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(&self.ip(), f)
    }
}

/// The local route header of a packet in an InfiniBand subnet.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Lrh {
    pub slid: u16,
    pub dlid: u16,
    pub sl: u8,
    /// Whether a GRH follows. If none does, the rest of the [`Path`] is zero.
    pub is_global: bool,
}

/// What the LRH and the GRH, or the IP header that stands for both, say of a packet.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Path {
    pub sgid: Gid,
    pub dgid: Gid,
    pub flow_label: u32,
    pub traffic_class: u8,
    pub hop_limit: u8,
    /// Where the sender's port had `sgid`. No packet carries this.
    pub sgid_index: u8,
    /// Only an InfiniBand packet has an LRH.
    pub lrh: Option<Lrh>,
}

/// The hop limit that Linux uses for a route that has none of its own.
pub const DEFAULT_HOP_LIMIT: u8 = 64;

impl Path {
    /// The traffic class without its ECN bits, which would promise to slow down when marked.
    pub fn class_on_ip(&self) -> u8 {
        self.traffic_class & !3
    }
}
