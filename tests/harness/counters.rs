//! The counters of `uhca statistic`.

use std::collections::BTreeMap;

use crate::host::Host;

impl Host {
    /// Each counter, summed over the ports. There are none without a device.
    #[track_caller]
    pub fn counters(&self) -> BTreeMap<String, u64> {
        let ports = self.uhca(["statistic", "--json"]).succeed().json();
        let mut sums = BTreeMap::new();
        for port in ports.as_array().expect("ports") {
            for (name, value) in port["counters"].as_object().expect("counters") {
                *sums.entry(name.clone()).or_default() += value.as_u64().expect("a count");
            }
        }
        sums
    }

    /// One of [`Self::counters`], which must exist.
    #[track_caller]
    pub fn counter(&self, name: &str) -> u64 {
        let counters = self.counters();
        match counters.get(name) {
            Some(&count) => count,
            None => panic!("no counter {name} in {counters:?}"),
        }
    }
}
