//! Flaps that netlink never showed, worked out from the kernel's carrier counters.

use crate::netdev::Netdev;

/// More flaps than a consumer's backlog holds would tell it nothing further.
const MOST: i64 = 4096;

/// Carrier changes that the kernel has counted and the flags have not shown.
///
/// The kernel reads flags and counters at slightly different moments, so either may be one change
/// ahead. The differences are therefore carried from message to message, and a flap is taken as
/// real only once both its halves have been counted.
#[derive(Debug, Default)]
pub struct Flaps {
    ups: i64,
    downs: i64,
}

impl Flaps {
    /// How many whole flaps lie between two sights of one netdev, beyond what its flags show.
    pub fn between(&mut self, old: &Netdev, new: &Netdev) -> u32 {
        let since = |new: u32, old: u32| i64::from(new.wrapping_sub(old).cast_signed());
        let ups = since(new.carrier_ups, old.carrier_ups);
        let downs = since(new.carrier_downs, old.carrier_downs);
        // Carrier means nothing to a netdev that is down; counters that fall are another netdev's.
        if !old.admin_up || ups < 0 || downs < 0 {
            *self = Self::default();
            return 0;
        }
        self.ups += ups - i64::from(new.lower_up && !old.lower_up);
        self.downs += downs - i64::from(old.lower_up && !new.lower_up);
        let whole = self.ups.min(self.downs).max(0);
        self.ups -= whole;
        self.downs -= whole;
        whole.min(MOST) as u32
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The flaps found in each step of a series of (flag, ups, downs).
    fn found(series: &[(bool, u32, u32)]) -> Vec<u32> {
        let sight = |&(lower_up, carrier_ups, carrier_downs): &_| Netdev {
            admin_up: true,
            lower_up,
            carrier_ups,
            carrier_downs,
            ..Netdev::default()
        };
        let mut flaps = Flaps::default();
        series.windows(2).map(|pair| flaps.between(&sight(&pair[0]), &sight(&pair[1]))).collect()
    }

    #[test]
    fn counters_that_run_ahead_or_behind_neither_invent_nor_lose_a_flap() {
        assert_eq!(found(&[(true, 0, 0), (true, 0, 1), (false, 0, 1), (true, 1, 1)]), [0, 0, 0]);
        assert_eq!(found(&[(true, 0, 0), (false, 0, 0), (false, 1, 1), (true, 1, 1)]), [0, 0, 0]);
        assert_eq!(found(&[(true, 0, 0), (true, 0, 1), (true, 1, 1)]), [0, 1]);
        assert_eq!(found(&[(true, u32::MAX, u32::MAX), (false, 1, 2), (false, 0, 0)]), [2, 0]);
    }
}
