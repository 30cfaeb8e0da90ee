//! The page through which the daemon publishes the state of a device's ports.

use std::sync::atomic::{AtomicU64, Ordering, fence};

use super::{Carrier, PortState, SubnetState};
use crate::faults::PacketFaults;
use crate::flows::RouteLoss;
use crate::speed::LinkSpeed;

/// The LIDs below the first multicast LID.
const UNICAST_LIDS: usize = 0xc000;
/// A port has a table of what it reaches, and one of what is lost on the way.
const TABLE_WORDS: usize = 2 * UNICAST_LIDS;
/// These bits of the fault status word lie below its generation.
const PACKET_FAULTS: u64 = 1;
const LOSSY_ROUTES: u64 = 2;
const MOVED_GIDS: u64 = 4;
const STATE_WORDS: usize = size_of::<PortState>() / 8;
const FAULT_WORDS: usize = size_of::<PacketFaults>() / 8;
/// The two status words come first, side by side, since the data path loads both.
const STATES: usize = 2;
const FAULTS: usize = STATES + 2 * STATE_WORDS;
const CARRIER: usize = FAULTS + 2 * FAULT_WORDS;
const SPEED: usize = CARRIER + 2;
const PORT_WORDS: usize = SPEED + 1;
const REMOVED: usize = 1;
const FIRST_PORT: usize = 2;

/// A view of a device's page. The daemon writes it and providers map it read-only.
///
/// Each port has a status word (a generation count above one "active" bit) and two copies of its
/// [`PortState`]. The daemon fills the copy that is not current and then moves the generation on,
/// so a reader never waits for a daemon that died in the middle of a write. Its
/// [`PacketFaults`] are kept in the same way, under a status word of their own.
///
/// The page of an InfiniBand device ends with tables for each port, the first port's last, of
/// what the port [reaches](Self::reach) and [loses](Self::route_loss). Only the parts that are used
/// take memory.
///
/// Ports count from 1. Methods panic on a port that the page has no room for.
#[derive(Clone, Copy)]
pub struct DevicePage<'a>(pub &'a [AtomicU64]);

/// The words of a port that every packet depends on: its status, and that of its faults.
#[derive(Clone, Copy)]
pub struct PortStatus<'a>(pub &'a [AtomicU64; 2]);

impl PortStatus<'_> {
    #[inline(always)]
    pub fn is_active(self) -> bool {
        self.0[0].load(Ordering::Acquire) & 1 != 0
    }

    #[inline(always)]
    pub fn generation(self) -> u64 {
        self.0[0].load(Ordering::Acquire) >> 1
    }

    #[inline(always)]
    pub fn has_faults(self) -> bool {
        self.0[1].load(Ordering::Relaxed) & (PACKET_FAULTS | LOSSY_ROUTES | MOVED_GIDS) != 0
    }
}

impl<'a> DevicePage<'a> {
    /// The size of the page of an Ethernet device with so many ports.
    pub const fn words(ports: u8) -> usize {
        FIRST_PORT + ports as usize * PORT_WORDS
    }

    pub const fn infiniband_words(ports: u8) -> usize {
        Self::words(ports) + ports as usize * TABLE_WORDS
    }

    /// The entries of an InfiniBand port's P_Key table, as a mask, under which the subnet takes
    /// its packets to `dlid`. One load, for the data path.
    #[inline]
    pub fn reach(self, port: u8, dlid: u16) -> u64 {
        self.reach_table(port).get(usize::from(dlid)).map_or(0, |it| it.load(Ordering::Acquire))
    }

    /// Does nothing unless `dlid` is a unicast LID.
    pub fn set_reach(self, port: u8, dlid: u16, mask: u64) {
        if let Some(word) = self.reach_table(port).get(usize::from(dlid)) {
            word.store(mask, Ordering::Release);
        }
    }

    #[inline]
    fn reach_table(self, port: u8) -> &'a [AtomicU64] {
        &self.0[self.0.len() - usize::from(port) * TABLE_WORDS..][..UNICAST_LIDS]
    }

    /// What the cables between an InfiniBand port and the unicast `dlid` lose.
    pub fn route_loss(self, port: u8, dlid: u16) -> RouteLoss {
        if !self.has_lossy_routes(port) {
            return RouteLoss::default();
        }
        let word = self.loss_table(port).get(usize::from(dlid));
        zerocopy::transmute!(word.map_or(0, |it| it.load(Ordering::Relaxed)))
    }

    /// This counts only while the port [has lossy routes](Self::set_lossy_routes).
    pub fn set_route_loss(self, port: u8, dlid: u16, loss: RouteLoss) {
        if let Some(word) = self.loss_table(port).get(usize::from(dlid)) {
            word.store(zerocopy::transmute!(loss), Ordering::Relaxed);
        }
    }

    fn has_lossy_routes(self, port: u8) -> bool {
        self.fault_status(port).load(Ordering::Acquire) & LOSSY_ROUTES != 0
    }

    pub fn set_lossy_routes(self, port: u8, any: bool) {
        // A store would take the line out of the cache of every sender.
        if any != self.has_lossy_routes(port) {
            self.fault_status(port).fetch_xor(LOSSY_ROUTES, Ordering::Release);
        }
    }

    fn loss_table(self, port: u8) -> &'a [AtomicU64] {
        &self.0[self.0.len() - usize::from(port) * TABLE_WORDS..][UNICAST_LIDS..TABLE_WORDS]
    }

    /// Whether the device has been deleted.
    pub fn is_removed(self) -> bool {
        self.0[REMOVED].load(Ordering::Acquire) != 0
    }

    pub fn set_removed(self) {
        self.0[REMOVED].store(1, Ordering::Release);
    }

    /// Whether the port carries traffic. One load, for the data path.
    #[inline]
    pub fn is_active(self, port: u8) -> bool {
        self.port_status(port).is_active()
    }

    /// A number that changes whenever the port's state does.
    #[inline]
    pub fn generation(self, port: u8) -> u64 {
        self.port_status(port).generation()
    }

    pub fn read(self, port: u8) -> PortState {
        zerocopy::transmute!(self.inspect(port, load::<STATE_WORDS>))
    }

    /// [`PortState::ifindex`], without copying the rest.
    #[inline]
    pub fn ifindex(self, port: u8) -> u32 {
        let [a, b, c, d, ..] = self.first_word(port);
        u32::from_ne_bytes([a, b, c, d])
    }

    /// [`PortState::active_mtu`], without copying the rest.
    #[inline]
    pub fn active_mtu(self, port: u8) -> u8 {
        self.first_word(port)[std::mem::offset_of!(PortState, active_mtu)]
    }

    pub fn is_infiniband(self, port: u8) -> bool {
        self.first_word(port)[std::mem::offset_of!(PortState, link_layer)] == PortState::INFINIBAND
    }

    /// [`PortState::subnet`], without copying the rest.
    pub fn subnet(self, port: u8) -> SubnetState {
        const WORDS: usize = size_of::<SubnetState>() / 8;
        let start = std::mem::offset_of!(PortState, subnet) / 8;
        zerocopy::transmute!(self.inspect(port, |copy| load::<WORDS>(&copy[start..])))
    }

    #[inline]
    fn first_word(self, port: u8) -> [u8; 8] {
        self.inspect(port, |copy| copy[0].load(Ordering::Relaxed)).to_ne_bytes()
    }

    /// One slot of the port's GID table, without copying the rest. Beyond the table it is empty.
    pub fn gid(self, port: u8, index: u8) -> [u8; 16] {
        let start = std::mem::offset_of!(PortState, gids) / 8 + 2 * usize::from(index);
        let slot = |copy: &[AtomicU64]| copy.get(start..start + 2).map_or([0; 2], load::<2>);
        zerocopy::transmute!(self.inspect(port, slot))
    }

    /// Whether the port's GID table holds `gid`, without copying the table.
    pub fn has_gid(self, port: u8, gid: &[u8; 16]) -> bool {
        let wanted: [u64; 2] = zerocopy::transmute!(*gid);
        let is_wanted = |slot: &[AtomicU64]| {
            slot.iter().zip(wanted).all(|(word, half)| word.load(Ordering::Relaxed) == half)
        };
        let table = std::mem::offset_of!(PortState, gids) / 8;
        wanted != [0; 2] && self.inspect(port, |copy| copy[table..].chunks_exact(2).any(is_wanted))
    }

    #[inline]
    fn inspect<T>(self, port: u8, look: impl Fn(&[AtomicU64]) -> T) -> T {
        read_consistent(|| self.generation(port), |generation| look(self.copy(port, generation)))
    }

    /// Where a new page's generations start. They must differ from those of a page that it replaces.
    pub fn start_generations(self, port: u8, first: u64) {
        self.status(port).store(first << 1, Ordering::Release);
    }

    pub fn publish(self, port: u8, state: &PortState) {
        let generation = self.generation(port) + 1;
        let words: [u64; STATE_WORDS] = zerocopy::transmute!(state.clone());
        store(self.copy(port, generation), &words);
        let active = u64::from(state.state == PortState::ACTIVE);
        self.status(port).store(generation << 1 | active, Ordering::Release);
    }

    /// The carrier as of the last event. Its two words are written separately, so they are sure to
    /// agree only once the daemon has ended.
    pub fn carrier(self, port: u8) -> Carrier {
        let [link, counts] = load(&self.0[Self::words(port - 1) + CARRIER..]);
        let ups = (counts >> 32) as u32;
        let downs = counts as u32;
        Carrier { ifindex: link as u32, is_on: link >> 32 != 0, ups, downs }
    }

    pub fn set_carrier(self, port: u8, Carrier { ifindex, is_on, ups, downs }: Carrier) {
        let pair = |high: u32, low: u32| u64::from(high) << 32 | u64::from(low);
        let words = [pair(is_on.into(), ifindex), pair(ups, downs)];
        store(&self.0[Self::words(port - 1) + CARRIER..], &words);
    }

    /// The speed that the port reports.
    pub fn speed(self, port: u8) -> LinkSpeed {
        let SubnetState { width, speed, .. } = self.subnet(port);
        let is_on_netdev = width == 0 && !self.is_infiniband(port);
        let own = if is_on_netdev { LinkSpeed::NOMINAL } else { LinkSpeed::of_lanes(width, speed) };
        self.injected_speed(port).unwrap_or(own)
    }

    pub fn injected_speed(self, port: u8) -> Option<LinkSpeed> {
        LinkSpeed::from_word(self.0[Self::words(port - 1) + SPEED].load(Ordering::Acquire))
    }

    pub fn set_injected_speed(self, port: u8, speed: Option<LinkSpeed>) {
        let word = speed.map_or(0, LinkSpeed::to_word);
        self.0[Self::words(port - 1) + SPEED].store(word, Ordering::Release);
    }

    /// Whether a GID has been moved, so that a sender has to check the index of its own.
    pub fn has_moved_gids(self, port: u8) -> bool {
        self.fault_status(port).load(Ordering::Acquire) & MOVED_GIDS != 0
    }

    pub fn set_moved_gids(self, port: u8, any: bool) {
        let others = self.fault_status(port).load(Ordering::Relaxed) & !MOVED_GIDS;
        let bit = if any { MOVED_GIDS } else { 0 };
        self.fault_status(port).store(others | bit, Ordering::Release);
    }

    /// Whether the port has packet faults, a lossy route or a moved GID. One load, for the data path.
    #[inline]
    pub fn has_faults(self, port: u8) -> bool {
        self.port_status(port).has_faults()
    }

    pub fn has_packet_faults(self, port: u8) -> bool {
        self.fault_status(port).load(Ordering::Relaxed) & PACKET_FAULTS != 0
    }

    /// A number that changes whenever the port's packet faults are set, even to what they were.
    pub fn faults_generation(self, port: u8) -> u64 {
        self.fault_status(port).load(Ordering::Acquire) >> 3
    }

    /// Gives the generation of the port's packet faults, and the faults.
    pub fn faults(self, port: u8) -> (u64, PacketFaults) {
        let (generation, words): (_, [u64; FAULT_WORDS]) = read_consistent(
            || self.faults_generation(port),
            |generation| (generation, load(self.fault_copy(port, generation))),
        );
        (generation, zerocopy::transmute!(words))
    }

    pub fn set_faults(self, port: u8, faults: PacketFaults) {
        let generation = self.faults_generation(port) + 1;
        let words: [u64; FAULT_WORDS] = zerocopy::transmute!(faults);
        store(self.fault_copy(port, generation), &words);
        let any = u64::from(!faults.is_none());
        let others = self.fault_status(port).load(Ordering::Relaxed) & (LOSSY_ROUTES | MOVED_GIDS);
        self.fault_status(port).store(generation << 3 | others | any, Ordering::Release);
    }

    #[inline]
    fn fault_status(self, port: u8) -> &'a AtomicU64 {
        &self.port_status(port).0[1]
    }

    fn fault_copy(self, port: u8, generation: u64) -> &'a [AtomicU64] {
        &self.0[Self::words(port - 1) + FAULTS + (generation & 1) as usize * FAULT_WORDS..]
            [..FAULT_WORDS]
    }

    #[inline]
    pub fn port_status(self, port: u8) -> PortStatus<'a> {
        PortStatus(&self.0[Self::words(port - 1)..].as_chunks().0[0])
    }

    #[inline]
    fn status(self, port: u8) -> &'a AtomicU64 {
        &self.port_status(port).0[0]
    }

    fn copy(self, port: u8, generation: u64) -> &'a [AtomicU64] {
        &self.0[Self::words(port - 1) + STATES + (generation & 1) as usize * STATE_WORDS..]
            [..STATE_WORDS]
    }
}

/// Runs `look` until the generation is the same before and after, as the reader of a seqlock does.
#[inline]
fn read_consistent<T>(current: impl Fn() -> u64, look: impl Fn(u64) -> T) -> T {
    loop {
        let generation = current();
        let seen = look(generation);
        fence(Ordering::Acquire);
        if current() == generation {
            return seen;
        }
    }
}

fn load<const N: usize>(copy: &[AtomicU64]) -> [u64; N] {
    std::array::from_fn(|i| copy[i].load(Ordering::Relaxed))
}

fn store(copy: &[AtomicU64], words: &[u64]) {
    fence(Ordering::Release);
    for (slot, word) in copy.iter().zip(words) {
        slot.store(*word, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::GID_TABLE_LEN;

    #[test]
    fn a_reader_never_sees_half_of_a_write() {
        let words: Vec<_> = (0..DevicePage::words(2)).map(|_| AtomicU64::new(0)).collect();
        let page = DevicePage(&words);
        let state = |n: u32| PortState {
            ifindex: n,
            state: PortState::ACTIVE,
            gids: [[n as u8; 16]; GID_TABLE_LEN],
            ..PortState::default()
        };
        page.publish(2, &state(0));
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| (1..=2000).for_each(|n| page.publish(2, &state(n))));
            while !writer.is_finished() {
                let seen = page.read(2);
                assert_eq!(seen, state(seen.ifindex));
            }
        });
        assert_eq!(page.read(2), state(2000));
        assert_eq!((page.ifindex(2), page.active_mtu(2)), (2000, 1));
        assert!(page.has_gid(2, &state(2000).gids[0]) && !page.has_gid(2, &[1; 16]));
        assert!(page.is_active(2) && !page.is_active(1));
    }
}
