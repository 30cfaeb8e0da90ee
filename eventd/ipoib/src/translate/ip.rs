//! As much of IP as it takes to replace a payload.

use std::net::IpAddr;

use uhca_wire::ip::checksum;

use super::{IPV4, IPV6, array, number, well_formed};
use crate::counters::Dropped;

pub const UDP: u8 = 17;
pub const ICMPV6: u8 = 58;
const IPV6_HEADER: usize = 40;

pub fn destination(protocol: u16, packet: &[u8]) -> Option<IpAddr> {
    match protocol {
        IPV4 => array::<4>(packet, 16).ok().map(IpAddr::from),
        IPV6 => array::<16>(packet, 24).ok().map(IpAddr::from),
        _ => None,
    }
}

/// A packet whose lengths have been checked.
pub struct Packet<'a> {
    header: &'a [u8],
    /// A fragment has no protocol.
    pub protocol: Option<u8>,
    pub payload: &'a [u8],
}

impl<'a> Packet<'a> {
    pub fn v4(bytes: &'a [u8]) -> Result<Self, Dropped> {
        let [first] = array(bytes, 0)?;
        let header_len = usize::from(first & 15) * 4;
        well_formed(first >> 4 == 4 && header_len >= 20)?;
        let (header, payload) = split(bytes, header_len, number(bytes, 2)?.into())?;
        let is_whole = number(header, 6)? & 0x3fff == 0;
        Ok(Self { header, protocol: is_whole.then_some(header[9]), payload })
    }

    pub fn v6(bytes: &'a [u8]) -> Result<Self, Dropped> {
        let total = IPV6_HEADER + usize::from(number(bytes, 4)?);
        let (header, payload) = split(bytes, IPV6_HEADER, total)?;
        well_formed(header[0] >> 4 == 6)?;
        Ok(Self { header, protocol: Some(header[6]), payload })
    }

    fn is_v4(&self) -> bool {
        self.header[0] >> 4 == 4
    }

    /// The checksum of UDP or ICMPv6: zero over a payload that holds the right one.
    pub fn checksum(&self, payload: &[u8]) -> u16 {
        let addresses = if self.is_v4() { &self.header[12..20] } else { &self.header[8..40] };
        let rest = [self.protocol.unwrap_or(0).into(), payload.len() as u16].map(u16::to_be_bytes);
        checksum(&[addresses, rest.as_flattened(), payload].concat())
    }

    /// The packet with another payload, whose checksum lies at `checksum_at`.
    pub fn with(&self, mut payload: Vec<u8>, checksum_at: usize) -> Vec<u8> {
        put(&mut payload, checksum_at, 0);
        // In UDP zero stands for no checksum.
        let sum = Some(self.checksum(&payload)).filter(|&sum| sum != 0).unwrap_or(u16::MAX);
        put(&mut payload, checksum_at, sum);
        let mut packet = [self.header, &payload].concat();
        if self.is_v4() {
            put(&mut packet, 2, (self.header.len() + payload.len()) as u16);
            put(&mut packet, 10, 0);
            let sum = checksum(&packet[..self.header.len()]);
            put(&mut packet, 10, sum);
        } else {
            put(&mut packet, 4, payload.len() as u16);
        }
        packet
    }
}

fn split(bytes: &[u8], header: usize, total: usize) -> Result<(&[u8], &[u8]), Dropped> {
    bytes.get(..total).and_then(|bytes| bytes.split_at_checked(header)).ok_or(Dropped::Malformed)
}

pub fn put(bytes: &mut [u8], at: usize, value: u16) {
    bytes[at..at + 2].copy_from_slice(&value.to_be_bytes());
}
