//! When to try again what is worth doing only while the program keeps to a pattern.

/// Each failure doubles the number of occasions that are skipped, and a success ends the skipping.
#[derive(Debug, Default)]
pub struct Backoff {
    skips_left: u32,
    interval: u32,
}

impl Backoff {
    /// Says whether to try on this occasion.
    #[inline]
    pub fn is_due(&mut self) -> bool {
        let is_due = self.skips_left == 0;
        self.skips_left = self.skips_left.saturating_sub(1);
        is_due
    }

    pub fn on_success(&mut self) {
        self.interval = 0;
    }

    /// `skips` is the least and the most to skip. The more a failure costs, the higher both are.
    pub fn on_failure(&mut self, skips: std::ops::RangeInclusive<u32>) {
        self.skips_left = self.interval.clamp(*skips.start(), *skips.end());
        self.interval = (2 * self.skips_left).max(1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn failures_space_the_tries_out_up_to_a_bound_until_one_succeeds() {
        let mut backoff = Backoff::default();
        let mut skips_after = |is_success| {
            if is_success {
                backoff.on_success()
            } else {
                backoff.on_failure(0..=4)
            }
            (0..).find(|_| backoff.is_due()).unwrap()
        };
        let outcomes = [false, false, false, false, false, true, false];
        assert_eq!(outcomes.map(&mut skips_after), [0, 1, 2, 4, 4, 0, 0]);
    }
}
