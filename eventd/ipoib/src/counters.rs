//! What an interface has dropped, and why.

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Dropped {
    /// The packet is cut short, or a length or a checksum in it is wrong.
    Malformed,
    /// The packet is not IPv4, IPv6 or ARP.
    UnknownProtocol,
    TooLong,
    NoCarrier,
    /// No peer has told of that hardware address.
    UnknownNeighbour,
    /// The subnet administrator knows no path, or refuses the group.
    Unreachable,
    /// Too many packets already wait for the subnet administrator.
    QueueFull,
    /// The host's interface is down.
    HostRefused,
    /// A work request ended in error.
    CompletionError,
}

const NAMES: [&str; 9] = [
    "malformed",
    "unknown_protocol",
    "too_long",
    "no_carrier",
    "unknown_neighbour",
    "unreachable",
    "queue_full",
    "host_refused",
    "completion_error",
];

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Counters([u64; NAMES.len()]);

impl Counters {
    pub fn add(&mut self, reason: Dropped, packets: usize) {
        self.0[reason as usize] += packets as u64;
    }

    pub fn get(&self, reason: Dropped) -> u64 {
        self.0[reason as usize]
    }

    /// Returns each counter with the name that users see.
    pub fn named(&self) -> impl Iterator<Item = (&'static str, u64)> {
        NAMES.into_iter().zip(self.0)
    }
}
