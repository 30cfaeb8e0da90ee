//! Injected loss: on the cable that leads to a port, and in the agents behind it.

use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;
use uhca_control::fabric::{PortId, PortLoss};
use uhca_pages::faults::PacketFaults;
use uhca_pages::flows::RouteLoss;
use uhca_wire::mad::Mad;

const CERTAIN: u32 = PacketFaults::CERTAIN;

#[derive(Clone)]
struct LossyPort {
    loss: PortLoss,
    /// Each port has its own, so that the two directions of a cable have different patterns.
    seed: u64,
    mads: fastrand::Rng,
    /// This is the part of a packet, in millionths, that [`Losses::share`] has yet to hand out.
    remainder: u64,
}

#[derive(Clone, Default)]
pub struct Losses(std::collections::BTreeMap<PortId, LossyPort>);

impl Losses {
    pub fn set(&mut self, port: PortId, loss: Option<PortLoss>) {
        let Some(loss) = loss else {
            self.0.remove(&port);
            return;
        };
        let seed = FxBuildHasher.hash_one((loss.seed, port));
        let mads = fastrand::Rng::with_seed(seed);
        self.0.insert(port, LossyPort { loss, seed, mads, remainder: 0 });
    }

    pub fn affect_data(&self) -> bool {
        self.0.values().any(|it| it.loss.data != 0)
    }

    /// Draws whether a datagram is corrupted on its way into `port`.
    pub fn corrupts(&mut self, port: PortId) -> bool {
        self.draw(port, |loss| loss.attribute.is_none())
    }

    /// Draws whether the agents drop a request that has come in by `port`. The loss of a switch's
    /// port 0 is for all that the switch takes, unless that port has its own.
    pub fn agent_drops(&mut self, port: PortId, mad: &Mad) -> bool {
        let inner = PortId { number: 0, ..port };
        let is_named = |loss: &PortLoss| loss.attribute == Some(mad.attribute());
        if port != inner && self.0.contains_key(&port) {
            self.draw(port, is_named)
        } else {
            self.draw(inner, |loss| loss.attribute.is_none() || is_named(loss))
        }
    }

    fn draw(&mut self, port: PortId, applies: impl Fn(&PortLoss) -> bool) -> bool {
        let lossy = self.0.get_mut(&port).filter(|it| applies(&it.loss));
        lossy.is_some_and(|it| it.mads.u32(..CERTAIN) < it.loss.mads)
    }

    /// Returns what is lost of data that has lost `before` and then goes into `port`.
    pub fn after(&self, before: RouteLoss, port: PortId) -> RouteLoss {
        let Some(lossy) = self.0.get(&port).filter(|it| it.loss.data != 0) else { return before };
        let more = u64::from(CERTAIN - before.chance) * u64::from(lossy.loss.data);
        RouteLoss {
            chance: before.chance + (more / u64::from(CERTAIN)) as u32,
            seed: FxBuildHasher.hash_one((before.seed, lossy.seed)) as u32,
        }
    }

    /// Of `packets` that stand for the chance `whole`, returns those that the way into `port` loses.
    pub fn share(&mut self, port: PortId, packets: u64, whole: u32) -> u64 {
        let Some(lossy) = self.0.get_mut(&port).filter(|_| whole != 0) else { return 0 };
        let certain = u128::from(CERTAIN);
        let chance = u128::from(lossy.loss.data) * certain / u128::from(whole);
        let millionths = u128::from(packets) * chance + u128::from(lossy.remainder);
        lossy.remainder = (millionths % certain) as u64;
        (millionths / certain).min(packets.into()) as u64
    }
}
