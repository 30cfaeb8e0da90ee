//! Sums of endpoints' counters.

use std::collections::BTreeMap;

use uhca_pages::counters::{Counter, CounterPage};
use uhca_pages::device::DeviceId;

type Sums = [u64; Counter::ALL.len()];

/// Every counter of each port. Sums saturate, since a page can hold any number.
#[derive(Clone, Default)]
pub struct Totals(BTreeMap<(DeviceId, u8), Sums>);

impl Totals {
    /// Adds the page's rows of the devices that are `wanted`.
    pub fn add(&mut self, page: CounterPage, wanted: impl Fn(DeviceId) -> bool) {
        for (device, port, row) in page.rows().filter(|(device, ..)| wanted(*device)) {
            let sums = self.0.entry((device, port)).or_insert([0; Counter::ALL.len()]);
            for (sum, &counter) in sums.iter_mut().zip(Counter::ALL) {
                *sum = sum.saturating_add(row.get(counter));
            }
        }
    }

    pub fn merge(&mut self, other: &Self) {
        for (port, more) in &other.0 {
            let sums = self.0.entry(*port).or_insert([0; Counter::ALL.len()]);
            sums.iter_mut().zip(more).for_each(|(sum, more)| *sum = sum.saturating_add(*more));
        }
    }

    pub fn subtract(&mut self, other: &Self) {
        for (port, sums) in &mut self.0 {
            let less = other.sums(port.0, port.1);
            sums.iter_mut().zip(less).for_each(|(sum, less)| *sum = sum.saturating_sub(*less));
        }
    }

    /// Takes the sums of `other` for the ports that are `wanted`.
    pub fn take_from(&mut self, other: Self, wanted: impl Fn(DeviceId, u8) -> bool) {
        self.0.extend(other.0.into_iter().filter(|((device, port), _)| wanted(*device, *port)));
    }

    pub fn count(&mut self, device: DeviceId, port: u8, counter: Counter) {
        let sum =
            &mut self.0.entry((device, port)).or_insert([0; Counter::ALL.len()])[counter as usize];
        *sum = sum.saturating_add(1);
    }

    pub fn retain(&mut self, wanted: impl Fn(DeviceId) -> bool) {
        self.0.retain(|(device, _), _| wanted(*device));
    }

    /// A port's counters, in the order of [`Counter::ALL`].
    pub fn sums(&self, device: DeviceId, port: u8) -> &Sums {
        self.0.get(&(device, port)).unwrap_or(&[0; Counter::ALL.len()])
    }

    /// A port's counters, each with its name.
    pub fn of(&self, device: DeviceId, port: u8) -> Vec<(String, u64)> {
        let sums = self.sums(device, port);
        Counter::ALL.iter().zip(sums).map(|(counter, sum)| (counter.name().into(), *sum)).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicU64;

    use super::*;

    #[test]
    fn sums_saturate_stay_with_their_port_and_go_with_their_device() {
        let words: Vec<_> = (0..CounterPage::WORDS).map(|_| AtomicU64::new(0)).collect();
        let page = CounterPage(&words);
        for (row, (device, port, amount)) in
            [(1, 1, u64::MAX - 1), (1, 2, 3), (2, 1, 5)].into_iter().enumerate()
        {
            page.row(row)
                .label(uhca_pages::device::DevicePort { device: DeviceId(device), number: port });
            page.row(row).add(Counter::ALL[0], amount);
        }
        let first = |totals: &Totals| {
            [(1, 1), (1, 2), (2, 1)].map(|(device, port)| totals.of(DeviceId(device), port)[0].1)
        };
        let mut totals = Totals::default();
        totals.add(page, |_| true);
        totals.add(page, |device| device == DeviceId(1));
        assert_eq!(first(&totals), [u64::MAX, 6, 5]);
        totals.retain(|device| device == DeviceId(2));
        assert_eq!(first(&totals), [0, 0, 5]);
    }
}
