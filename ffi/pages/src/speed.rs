//! The speed that a port reports.

use std::fmt;
use std::ops::RangeInclusive;

use borsh::{BorshDeserialize, BorshSerialize};

/// Each `active_width` with its lanes, the most common first.
const WIDTHS: [(u8, u32); 5] = [(2, 4), (1, 1), (16, 2), (4, 8), (8, 12)];
/// Each `active_speed` with its name, and the Mbit/s that the kernel counts for a lane.
const SPEEDS: [(u8, &str, u32); 8] = [
    (1, "SDR", 2500),
    (2, "DDR", 5000),
    (4, "QDR", 10_000),
    (8, "FDR10", 10_000),
    (16, "FDR", 14_000),
    (32, "EDR", 25_000),
    (64, "HDR", 50_000),
    (128, "NDR", 100_000),
];

#[derive(Debug, Clone, Copy, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct LinkSpeed {
    /// This and `speed` are as in `ibv_port_attr`.
    pub width: u8,
    pub speed: u8,
    /// What `ibv_query_port_speed` reports. As on a bond, it need not be that of the lanes.
    pub mbit: u32,
}

impl LinkSpeed {
    /// A port on a netdev has no signalling rate, but programs size things by it. This is 4X EDR.
    pub const NOMINAL: Self = Self { width: 2, speed: 32, mbit: 100_000 };
    /// The unit of `ibv_query_port_speed`.
    pub const STEP_MBIT: u32 = 100;
    pub const RANGE_MBIT: RangeInclusive<u32> = Self::STEP_MBIT..=1_200_000;

    pub fn of_lanes(width: u8, speed: u8) -> Self {
        Self { width, speed, mbit: lanes(width) * lane(speed).1 }
    }

    /// Takes the fastest lanes that do not exceed `mbit`, or else the slowest.
    pub fn of_mbit(mbit: u32) -> Self {
        let fastest = Self::all().filter(|it| it.mbit <= mbit).min_by_key(|it| mbit - it.mbit);
        Self { mbit, ..fastest.unwrap_or(Self::of_lanes(1, 1)) }
    }

    /// Reads a name such as `4xEDR`.
    pub fn named(name: &str) -> Option<Self> {
        let name_of = |it: &Self| format!("{}x{}", lanes(it.width), lane(it.speed).0);
        Self::all().find(|it| name_of(it).eq_ignore_ascii_case(name))
    }

    fn all() -> impl Iterator<Item = Self> {
        WIDTHS.into_iter().flat_map(|(width, _)| SPEEDS.map(|it| Self::of_lanes(width, it.0)))
    }

    pub fn is_in_range(self) -> bool {
        Self::all().any(|it| (it.width, it.speed) == (self.width, self.speed))
            && Self::RANGE_MBIT.contains(&self.mbit)
            && self.mbit.is_multiple_of(Self::STEP_MBIT)
    }

    /// Packs it into one word of shared memory, which is not zero.
    pub(crate) fn to_word(self) -> u64 {
        u64::from(self.mbit) << 32 | u64::from(self.width) << 8 | u64::from(self.speed)
    }

    pub(crate) fn from_word(word: u64) -> Option<Self> {
        let [speed, width, ..] = word.to_le_bytes();
        (word != 0).then_some(Self { width, speed, mbit: (word >> 32) as u32 })
    }
}

/// As in sysfs's `rate`, which knows only the lanes.
impl fmt::Display for LinkSpeed {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let lanes = lanes(self.width);
        let (name, mbit) = lane(self.speed);
        write!(f, "{} Gb/sec ({lanes}X {name})", f64::from(lanes * mbit) / 1000.0)
    }
}

fn lanes(width: u8) -> u32 {
    WIDTHS.iter().find(|it| it.0 == width).map_or(1, |it| it.1)
}

fn lane(speed: u8) -> (&'static str, u32) {
    let (_, name, mbit) = SPEEDS.into_iter().find(|it| it.0 == speed).unwrap_or(SPEEDS[0]);
    (name, mbit)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_reads_like_the_kernels() {
        let rate = |width, speed| LinkSpeed::of_lanes(width, speed).to_string();
        assert_eq!(rate(1, 1), "2.5 Gb/sec (1X SDR)");
        assert_eq!(rate(2, 16), "56 Gb/sec (4X FDR)");
        assert_eq!(rate(16, 64), "100 Gb/sec (2X HDR)");
    }

    #[test]
    fn a_speed_gets_the_usual_lanes_or_the_next_slower() {
        assert_eq!(LinkSpeed::of_mbit(100_000), LinkSpeed::NOMINAL);
        for (mbit, name) in
            [(100, "1xSDR"), (25_000, "1xEDR"), (40_000, "4xQDR"), (75_000, "12xDDR")]
        {
            let lanes = LinkSpeed::named(name).unwrap();
            assert_eq!(LinkSpeed::of_mbit(mbit), LinkSpeed { mbit, ..lanes });
        }
    }
}
