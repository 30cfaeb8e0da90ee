//! What `uhca inject packets` has a port do to the packets that it sends.

use std::ops::RangeInclusive;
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
    pub corrupt: u32,
    /// The most that the port sends, headers included, in kbit/s. With 0 there is no limit.
    pub rate_kbit: u32,
}

impl PacketFaults {
    pub const CERTAIN: u32 = 1_000_000;
    pub const LONGEST_DELAY: Duration = Duration::from_secs(60);
    pub const RATES_KBIT: RangeInclusive<u32> = 100..=1_000_000_000;

    /// Whether every packet is left alone.
    pub fn is_none(&self) -> bool {
        *self == Self { seed: self.seed, ..Self::default() }
    }

    /// Whether the packets that the rate lets pass are left alone.
    pub fn is_rate_only(&self) -> bool {
        Self { rate_kbit: 0, ..*self }.is_none()
    }

    pub fn is_in_range(&self) -> bool {
        self.loss.max(self.duplicate).max(self.reorder).max(self.corrupt) <= Self::CERTAIN
            && (self.rate_kbit == 0 || Self::RATES_KBIT.contains(&self.rate_kbit))
            && self.delay() <= Self::LONGEST_DELAY
    }

    pub fn delay(&self) -> Duration {
        Duration::from_micros(self.delay_micros.into())
    }
}
