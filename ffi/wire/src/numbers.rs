//! The 24-bit numbers of the transport header, and path MTUs.

use std::fmt;
use std::ops::Add;

const MASK: u32 = 0xff_ffff;

/// A packet sequence number. It wraps, so two are compared by [`Psn::since`].
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Psn(u32);

impl Psn {
    /// Drops the top eight bits, as hardware does.
    pub const fn new(value: u32) -> Self {
        Self(value & MASK)
    }

    pub const fn get(self) -> u32 {
        self.0
    }

    /// How far this lies after `other`; negative when it lies in the half of the circle before.
    pub const fn since(self, other: Self) -> i32 {
        (self.0.wrapping_sub(other.0) << 8) as i32 >> 8
    }

    pub const fn previous(self) -> Self {
        Self::new(self.0.wrapping_sub(1))
    }
}

impl Add<u32> for Psn {
    type Output = Self;

    #[inline]
    fn add(self, count: u32) -> Self {
        Self::new(self.0.wrapping_add(count))
    }
}

/// A queue pair number.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Qpn(u32);

impl Qpn {
    /// The destination of every multicast packet.
    pub const MULTICAST: Self = Self(MASK);

    /// Drops the top eight bits.
    pub const fn new(value: u32) -> Self {
        Self(value & MASK)
    }

    pub const fn get(self) -> u32 {
        self.0
    }
}

impl fmt::Display for Qpn {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:#08x}", self.0)
    }
}

/// The most payload that one packet carries.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mtu(u8);

impl Mtu {
    pub const MIN: Self = Self(1);
    pub const MAX: Self = Self(5);

    /// From the specification's code: 1 for 256 bytes, up to 5 for 4096.
    pub const fn from_code(code: u8) -> Option<Self> {
        if code >= Self::MIN.0 && code <= Self::MAX.0 { Some(Self(code)) } else { None }
    }

    pub const fn code(self) -> u8 {
        self.0
    }

    pub const fn bytes(self) -> usize {
        128 << self.0
    }

    /// The packets that `len` bytes take. An empty message takes one.
    pub const fn packets(self, len: usize) -> u32 {
        (len.saturating_sub(1) >> (7 + self.0)) as u32 + 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn psns_compare_across_the_wrap() {
        let last = Psn::new(0xff_ffff);
        assert_eq!(last + 3, Psn::new(2));
        assert_eq!((last + 3).since(last), 3);
        assert_eq!(last.since(last + 3), -3);
        assert_eq!((last + (1 << 23)).since(last), -(1 << 23));
        assert_eq!(Psn::new(0).previous(), last);
    }

    #[test]
    fn packets_are_counted_at_the_edges() {
        let counts = [0, 1, 256, 257, 1 << 31].map(|len| Mtu::MIN.packets(len));
        assert_eq!(counts, [1, 1, 1, 2, 1 << 23]);
    }
}
