//! The page that says who owns which QP numbers, and which GIDs are local.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU64, Ordering};

use borsh::{BorshDeserialize, BorshSerialize};

/// A place that packets are delivered to: one shard of one process. A random number that is never
/// zero, so a later process is never mistaken for an earlier one.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, BorshSerialize, BorshDeserialize,
)]
pub struct EndpointId(pub u64);

impl EndpointId {
    /// The most endpoints that a process can tell apart on its doorbell.
    pub const PER_PROCESS: usize = 8;

    /// The id of a process's endpoint number `index`.
    pub fn new(random: u64, index: usize) -> Self {
        Self((random | Self::PER_PROCESS as u64) & !(Self::PER_PROCESS as u64 - 1) | index as u64)
    }

    /// What a peer sets in the doorbell of the endpoint's process.
    pub fn doorbell_bit(self) -> u32 {
        1 << (self.0 % Self::PER_PROCESS as u64)
    }
}

/// A range of [`Block::LEN`] QP numbers. All devices of a daemon share one number space.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, BorshSerialize, BorshDeserialize,
)]
pub struct Block(pub u16);

impl Block {
    pub const LEN: u32 = 4096;
    pub const COUNT: usize = (1 << 24) / Self::LEN as usize;
    /// The first block holds QP0 and QP1, and the last the multicast QP number.
    pub const ASSIGNABLE: std::ops::Range<u16> = 1..Self::COUNT as u16 - 1;

    #[inline]
    pub const fn of(qpn: u32) -> Self {
        Self(((qpn & 0xff_ffff) / Self::LEN) as u16)
    }

    pub const fn first_qpn(self) -> u32 {
        self.0 as u32 * Self::LEN
    }
}

const GENERATION: usize = 1;
const UDP_PORT: usize = 2;
const WIRE_FORCED: usize = 3;
/// How many slots of the GID table have ever been used.
const GID_SLOTS_USED: usize = 4;
const OWNERS: usize = 8;
const DOMAIN_USERS: usize = OWNERS + Block::COUNT;
const GIDS: usize = DOMAIN_USERS + Block::COUNT;

/// A view of the directory. The daemon writes it and providers map it read-only.
#[derive(Clone, Copy)]
pub struct Directory<'a>(pub &'a [AtomicU64]);

impl<'a> Directory<'a> {
    /// The most distinct GIDs that count as local. Further ones are reached by RoCE.
    pub const MAX_GIDS: usize = 16_384;
    pub const WORDS: usize = GIDS + 2 * Self::MAX_GIDS;

    fn gid_slots(self) -> &'a [[AtomicU64; 2]] {
        let used = self.0[GID_SLOTS_USED].load(Ordering::Acquire) as usize;
        &self.0[GIDS..].as_chunks().0[..used.min(Self::MAX_GIDS)]
    }

    /// Whether an Ethernet port of the daemon has this GID.
    pub fn has_gid(self, gid: &[u8; 16]) -> bool {
        let wanted = u128::from_be_bytes(*gid);
        wanted != 0 && self.gid_slots().iter().any(|slot| load_gid(slot) == wanted)
    }

    /// Replaces the local GIDs. One that stays keeps its slot, so no reader ever misses it.
    pub fn set_gids(self, gids: impl IntoIterator<Item = [u8; 16]>) {
        let mut missing: BTreeSet<_> = gids.into_iter().map(u128::from_be_bytes).collect();
        for slot in self.gid_slots() {
            if !missing.remove(&load_gid(slot)) {
                slot[1].store(0, Ordering::Release);
                slot[0].store(0, Ordering::Release);
            }
        }
        let slots = self.0[GIDS..].as_chunks().0.iter().enumerate();
        for (gid, (index, slot)) in missing.iter().zip(slots.filter(|(_, it)| load_gid(it) == 0)) {
            // In this order, half a GID is a prefix with no interface id, which names no port.
            slot[0].store((gid >> 64) as u64, Ordering::Release);
            slot[1].store(*gid as u64, Ordering::Release);
            self.0[GID_SLOTS_USED].fetch_max(index as u64 + 1, Ordering::Release);
        }
    }

    #[inline]
    pub fn owner(self, block: Block) -> Option<EndpointId> {
        let id = self.0[OWNERS + usize::from(block.0)].load(Ordering::Acquire);
        (id != 0).then_some(EndpointId(id))
    }

    pub fn set_owner(self, block: Block, owner: Option<EndpointId>) {
        self.0[OWNERS + usize::from(block.0)].store(owner.map_or(0, |id| id.0), Ordering::Release);
    }

    /// The user whose XRC domain has the block. Any process of that user may answer for its QPs.
    pub fn domain_user(self, block: Block) -> Option<u32> {
        let word = self.0[DOMAIN_USERS + usize::from(block.0)].load(Ordering::Acquire);
        word.checked_sub(1).map(|user| user as u32)
    }

    pub fn set_domain_user(self, block: Block, user: Option<u32>) {
        let word = user.map_or(0, |user| u64::from(user) + 1);
        self.0[DOMAIN_USERS + usize::from(block.0)].store(word, Ordering::Release);
    }

    /// Providers keep the daemon's answers about multicast groups until this number changes.
    #[inline]
    pub fn generation(self) -> u64 {
        self.0[GENERATION].load(Ordering::Acquire)
    }

    /// The port that RoCE packets go to and come to. It is set before any provider looks.
    pub fn udp_port(self) -> u16 {
        self.0[UDP_PORT].load(Ordering::Relaxed) as u16
    }

    pub fn set_udp_port(self, port: u16) {
        self.0[UDP_PORT].store(port.into(), Ordering::Relaxed);
    }

    /// Whether some process reaches its local peers by RoCE.
    pub fn is_wire_forced(self) -> bool {
        self.0[WIRE_FORCED].load(Ordering::Acquire) != 0
    }

    pub fn set_wire_forced(self, forced: bool) {
        self.0[WIRE_FORCED].store(forced.into(), Ordering::Release);
    }

    /// A new directory's generations must differ from those of one that it replaces.
    pub fn start_generations(self, first: u64) {
        self.0[GENERATION].store(first, Ordering::Release);
    }

    pub fn advance_generation(self) {
        self.0[GENERATION].fetch_add(1, Ordering::Release);
    }
}

fn load_gid([high, low]: &[AtomicU64; 2]) -> u128 {
    u128::from(high.load(Ordering::Acquire)) << 64 | u128::from(low.load(Ordering::Acquire))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gid_that_stays_is_found_while_others_come_and_go() {
        let words: Vec<_> = (0..Directory::WORDS).map(|_| AtomicU64::new(0)).collect();
        let directory = Directory(&words);
        directory.set_gids([[1; 16], [200; 16]]);
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| {
                for count in (1..100).chain((1..100).rev()) {
                    directory.set_gids((1..=count).chain([200]).map(|byte| [byte; 16]));
                }
            });
            while !writer.is_finished() {
                assert!(directory.has_gid(&[200; 16]));
            }
        });
        assert!(directory.has_gid(&[1; 16]));
        assert!(!directory.has_gid(&[2; 16]) && !directory.has_gid(&[0; 16]));
    }
}
