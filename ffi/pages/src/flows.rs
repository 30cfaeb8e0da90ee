//! The part of an endpoint's counter page that counts what it sends into an InfiniBand subnet, by
//! destination. The daemon enters that into the counters of the switches on the way.

use std::sync::atomic::{AtomicU64, Ordering};

use borsh::{BorshDeserialize, BorshSerialize};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// What the cables on one way through the subnet lose, all together.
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
pub struct RouteLoss {
    /// The chance is for each packet, in parts of a million.
    pub chance: u32,
    pub seed: u32,
}

/// The packets that take one way through the subnet.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Flow {
    /// The sending port's row in the counter page.
    pub row: u16,
    pub dlid: u16,
    pub pkey: u16,
    /// The packets go the other way, from the port with `dlid`: they are its answers to what this
    /// endpoint did under a grant.
    pub inbound: bool,
}

impl Flow {
    #[inline]
    fn key(self) -> u64 {
        u64::from(self.inbound) << 48
            | u64::from(self.row) << 32
            | u64::from(self.dlid) << 16
            | u64::from(self.pkey)
    }
}

/// A flow's totals, which only grow. Lost packets count too.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Totals {
    pub packets: u64,
    /// From the LRH to the ICRC.
    pub bytes: u64,
}

impl Totals {
    #[inline(always)]
    fn add_to(self, packets: &AtomicU64, bytes: &AtomicU64) {
        for (word, amount) in [(packets, self.packets), (bytes, self.bytes)] {
            word.store(word.load(Ordering::Relaxed).wrapping_add(amount), Ordering::Relaxed);
        }
    }
}

/// Where a flow is counted.
#[derive(Debug, Clone, Copy)]
pub struct FlowSlot(u16);

/// A key, packets and bytes, and then the packets and bytes that cables have lost.
const ENTRY_WORDS: usize = 5;
/// The writer's hash table of entry numbers, which is never more than half full.
const INDEX: usize = 1 + FlowTable::FLOWS * ENTRY_WORDS;
const INDEX_WORDS: usize = 2 * FlowTable::FLOWS;

/// A count of entries, the entries, and an index. It has one writer at a time.
#[derive(Clone, Copy)]
pub struct FlowTable<'a>(pub(crate) &'a [AtomicU64]);

impl<'a> FlowTable<'a> {
    /// Further flows are not counted.
    pub const FLOWS: usize = 8192;
    pub(crate) const WORDS: usize = INDEX + INDEX_WORDS;

    /// Every flow so far. Each keeps its place, and new ones come last.
    pub fn iter(self) -> impl Iterator<Item = (Flow, Totals)> + 'a {
        let len = self.0[0].load(Ordering::Acquire).min(Self::FLOWS as u64) as usize;
        (0..len).map(move |place| {
            let [key, packets, bytes, ..] =
                self.entry(place).each_ref().map(|word| word.load(Ordering::Relaxed));
            let [inbound, row, dlid, pkey] = [48, 32, 16, 0].map(|shift| (key >> shift) as u16);
            (Flow { row, dlid, pkey, inbound: inbound != 0 }, Totals { packets, bytes })
        })
    }

    #[inline(always)]
    pub fn add(self, FlowSlot(place): FlowSlot, more: Totals) {
        let [_, packets, bytes, ..] = self.entry(place.into());
        more.add_to(packets, bytes);
    }

    /// Notes what a cable loses of a flow. It is [added](Self::add) as well, a little later.
    pub fn add_lost(self, FlowSlot(place): FlowSlot, more: Totals) {
        let [.., packets, bytes] = self.entry(place.into());
        more.add_to(packets, bytes);
    }

    /// What cables have lost of the flow that has this place in [`Self::iter`].
    pub fn lost(self, place: usize) -> Totals {
        let [.., packets, bytes] = self.entry(place);
        Totals { packets: packets.load(Ordering::Relaxed), bytes: bytes.load(Ordering::Relaxed) }
    }

    #[inline(always)]
    fn entry(self, place: usize) -> &'a [AtomicU64; ENTRY_WORDS] {
        let start = 1 + place % Self::FLOWS * ENTRY_WORDS;
        self.0[start..].first_chunk().expect("a place inside the table")
    }

    /// The flow's place, which it gets now if it has none and there is room.
    pub fn enter(self, flow: Flow) -> Option<FlowSlot> {
        let key = flow.key();
        let mut probe = (key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 48) as usize;
        loop {
            let slot = &self.0[INDEX + probe % INDEX_WORDS];
            let Some(place) = slot.load(Ordering::Relaxed).checked_sub(1) else {
                return self.append(key, slot);
            };
            if self.entry(place as usize)[0].load(Ordering::Relaxed) == key {
                return Some(FlowSlot(place as u16));
            }
            probe += 1;
        }
    }

    #[cold]
    fn append(self, key: u64, slot: &AtomicU64) -> Option<FlowSlot> {
        let len = self.0[0].load(Ordering::Relaxed);
        let entry = (len < Self::FLOWS as u64).then(|| self.entry(len as usize))?;
        entry[0].store(key, Ordering::Relaxed);
        slot.store(len + 1, Ordering::Relaxed);
        self.0[0].store(len + 1, Ordering::Release);
        Some(FlowSlot(len as u16))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flows_keep_their_places_and_a_full_table_still_counts_them() {
        let words: Vec<_> = (0..FlowTable::WORDS).map(|_| AtomicU64::new(0)).collect();
        let table = FlowTable(&words);
        let flow = |n: usize| Flow {
            row: n as u16 % 2,
            dlid: n as u16 / 2,
            pkey: 0xffff,
            inbound: n % 3 == 1,
        };
        for n in (0..FlowTable::FLOWS + 9).chain(0..FlowTable::FLOWS + 9) {
            if let Some(place) = table.enter(flow(n)) {
                table.add(place, Totals { packets: 1, bytes: n as u64 });
            }
        }
        let totals = |n| Totals { packets: 2, bytes: 2 * n as u64 };
        assert!(table.iter().eq((0..FlowTable::FLOWS).map(|n| (flow(n), totals(n)))));
    }
}
