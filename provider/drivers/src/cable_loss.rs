//! Picks the packets that the lossy cables of an InfiniBand subnet lose.

use rustc_hash::FxHashMap;
use uhca_hal::Route;
use uhca_pages::faults::PacketFaults;
use uhca_pages::flows::RouteLoss;

/// Each pair of a port and a DLID has a pattern of its own, which other traffic does not shift.
#[derive(Default)]
pub struct CableLoss(FxHashMap<(u64, u16), (RouteLoss, fastrand::Rng)>);

impl CableLoss {
    /// Draws for the route's next packet.
    pub fn loses(&mut self, route: &Route) -> bool {
        let loss = route.cable_loss();
        let Some(lrh) = route.path.lrh.filter(|_| loss.chance != 0) else { return false };
        let start = || (loss, fastrand::Rng::with_seed(loss.seed.into()));
        let pattern = self.0.entry((route.port.id().to_word(), lrh.dlid)).or_insert_with(start);
        if pattern.0 != loss {
            *pattern = start();
        }
        pattern.1.u32(..PacketFaults::CERTAIN) < loss.chance
    }
}

/// Draws for one copy of a multicast packet. Members behind the same cables miss the same packets.
#[cold]
pub fn loses_copy(loss: RouteLoss, packet: u64) -> bool {
    let seed = (u64::from(loss.seed) << 32 ^ packet).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    fastrand::Rng::with_seed(seed).u32(..PacketFaults::CERTAIN) < loss.chance
}
