//! Link addresses on both sides, and the groups that stand for IP's.

use std::net::IpAddr;

use uhca_wire::{Gid, Qpn};

pub const FULL_MEMBER: u16 = 0x8000;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Mac(pub [u8; 6]);

impl Mac {
    pub const BROADCAST: Self = Self([0xff; 6]);
    /// The source of frames from a peer that has not yet told its address.
    pub const STRANGER: Self = Self([2, 0, 0, 0, 0, 0]);

    /// What a port is known as in one partition: the same on every node, and after a restart.
    pub fn of(gid: Gid, pkey: u16) -> Self {
        let guid = u128::from_be_bytes(gid.0) as u64;
        let mixed =
            (guid ^ u64::from(pkey & !FULL_MEMBER) << 40).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let [a, b, c, d, e, f, ..] = mixed.to_be_bytes();
        // Locally administered, and no group.
        Self([a & !1 | 2, b, c, d, e, f])
    }

    pub fn of_group(group: IpAddr) -> Self {
        match group {
            IpAddr::V4(group) => {
                let [_, b, c, d] = group.octets();
                Self([1, 0, 0x5e, b & 0x7f, c, d])
            }
            IpAddr::V6(group) => {
                let [.., a, b, c, d] = group.octets();
                Self([0x33, 0x33, a, b, c, d])
            }
        }
    }

    pub fn is_group(self) -> bool {
        self.0[0] & 1 != 0
    }
}

/// The 20 bytes of RFC 4391, section 9.1.1. The flags of connected mode are ignored.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LinkAddress {
    pub qpn: Qpn,
    pub gid: Gid,
}

impl LinkAddress {
    pub const LEN: usize = 20;

    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (qpn, gid) = bytes.split_first_chunk()?;
        Some(Self { qpn: Qpn::new(u32::from_be_bytes(*qpn)), gid: Gid(*gid.first_chunk()?) })
    }

    pub fn bytes(self) -> [u8; Self::LEN] {
        let mut bytes = [0; Self::LEN];
        bytes[..4].copy_from_slice(&self.qpn.get().to_be_bytes());
        bytes[4..].copy_from_slice(&self.gid.0);
        bytes
    }
}

pub fn broadcast_group(pkey: u16) -> Gid {
    mgid(0x401b, pkey, u32::MAX.into())
}

/// RFC 4391, section 4.
pub fn group_of(address: IpAddr, pkey: u16) -> Gid {
    match address {
        IpAddr::V4(group) => mgid(0x401b, pkey, (group.to_bits() & 0x0fff_ffff).into()),
        IpAddr::V6(group) => mgid(0x601b, pkey, group.to_bits() & u128::MAX >> 48),
    }
}

fn mgid(signature: u16, pkey: u16, group: u128) -> Gid {
    let head = 0xff12 << 32 | u128::from(signature) << 16 | u128::from(pkey | FULL_MEMBER);
    Gid((head << 80 | group).to_be_bytes())
}
