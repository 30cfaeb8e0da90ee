//! What `uhca inject packets` has a port do to the packets that it sends.

use std::time::Duration;

use borsh::{BorshDeserialize, BorshSerialize};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The chances are for each packet, in parts of [`Self::CERTAIN`].
#[derive(
    Debug,
    Clone,
    Copy,
    Default,
    PartialEq,
    Eq,
    BorshSerialize,
    BorshDeserialize,
    FromBytes,
    IntoBytes,
    Immutable,
)]
#[repr(C)]
pub struct PacketFaults {
    pub loss: u32,
    pub duplicate: u32,
    pub reorder: u32,
    pub delay_micros: u32,
    pub seed: u64,
}

impl PacketFaults {
    pub const CERTAIN: u32 = 1_000_000;
    pub const LONGEST_DELAY: Duration = Duration::from_secs(60);

    /// Whether every packet is left alone.
    pub fn is_none(&self) -> bool {
        *self == Self { seed: self.seed, ..Self::default() }
    }

    pub fn is_in_range(&self) -> bool {
        self.loss.max(self.duplicate).max(self.reorder) <= Self::CERTAIN
            && self.delay() <= Self::LONGEST_DELAY
    }

    pub fn delay(&self) -> Duration {
        Duration::from_micros(self.delay_micros.into())
    }
}
