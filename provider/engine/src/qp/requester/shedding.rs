//! Receivers that UC and UD no longer wait for, such as stopped processes.
//!
//! A send queue is in order, so one of them would hold up the datagrams to all others.

use uhca_pages::directory::Block;
use uhca_wire::Qpn;

/// Even an empty burst takes this many bytes of room.
const LEAST_ROOM: usize = 64;

#[derive(Debug)]
struct Stalled {
    /// The QPs of one block belong to one receiver.
    receiver: Block,
    /// The receiver must take this many bytes to show that it reads again. A small burst may still
    /// fit where a large one did not.
    bytes_to_recover: usize,
}

#[derive(Debug, Default)]
pub(super) struct Shedding(Vec<Stalled>);

impl Shedding {
    fn find(&self, destination: Qpn) -> Option<usize> {
        self.0.iter().position(|stalled| stalled.receiver == Block::of(destination.get()))
    }

    pub fn begin(&mut self, destination: Qpn) {
        if self.find(destination).is_none() {
            self.0.push(Stalled { receiver: Block::of(destination.get()), bytes_to_recover: 0 });
        }
    }

    /// Whether a burst that found no room is to be lost.
    pub fn sheds(&mut self, destination: Qpn, len: usize) -> bool {
        let found = self.find(destination);
        found
            .inspect(|&index| {
                self.0[index].bytes_to_recover = self.0[index].bytes_to_recover.max(len)
            })
            .is_some()
    }

    #[inline]
    pub fn on_accepted(&mut self, destination: Qpn, len: usize) {
        if let Some(index) = self.find(destination) {
            match self.0[index].bytes_to_recover.saturating_sub(len.max(LEAST_ROOM)) {
                0 => _ = self.0.swap_remove(index),
                bytes_to_recover => self.0[index].bytes_to_recover = bytes_to_recover,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_stalled_receivers_own_reading_ends_the_shedding() {
        let [stopped, live] = [0x1000, 0x2000].map(Qpn::new);
        let mut shedding = Shedding::default();
        shedding.begin(stopped);
        assert!(shedding.sheds(stopped, 4096) && !shedding.sheds(live, 4096));
        shedding.on_accepted(live, 4096);
        shedding.on_accepted(stopped, 100);
        assert!(shedding.sheds(stopped, 4096));
        shedding.on_accepted(stopped, 4096);
        assert!(!shedding.sheds(stopped, 4096));
    }
}
