//! The counters of a port.

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Counter {
    LinkDowned,
    RelayErrors,
    XmitDiscards,
    XmitConstraintErrors,
    RcvConstraintErrors,
    /// Data is kept in bytes, and reported in units of four.
    XmitData,
    RcvData,
    XmitPackets,
    RcvPackets,
    UnicastXmitPackets,
    UnicastRcvPackets,
    MulticastXmitPackets,
    MulticastRcvPackets,
}

#[derive(Debug, Clone, Default)]
pub struct Counters([u64; Counter::MulticastRcvPackets as usize + 1]);

impl Counters {
    #[inline]
    pub fn add(&mut self, counter: Counter, amount: u64) {
        self.0[counter as usize] = self.0[counter as usize].saturating_add(amount);
    }

    pub(crate) fn clear(&mut self, counter: Counter) {
        self.0[counter as usize] = 0;
    }

    /// Returns a counter in the unit that the agent reports.
    pub fn get(&self, counter: Counter) -> u64 {
        let unit = if matches!(counter, Counter::XmitData | Counter::RcvData) { 4 } else { 1 };
        self.0[counter as usize] / unit
    }
}
