//! What `uhca inject qp` does to the packets that one queue pair sends.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use uhca_pages::faults::PacketFaults;

/// These faults come on top of the port's.
#[derive(Debug)]
pub struct QpFaults {
    /// The chance is out of [`PacketFaults::CERTAIN`].
    pub loss: u32,
    pub delay: Duration,
    /// The script that has set the faults. Without one they last until they are cleared.
    pub script: Option<u64>,
    /// The lasting faults that return when the script's end.
    pub covered: Option<Arc<QpFaults>>,
    pub random: Mutex<fastrand::Rng>,
}

impl QpFaults {
    pub fn new(loss: u32, delay: Duration, seed: u64) -> Self {
        let random = Mutex::new(fastrand::Rng::with_seed(seed));
        Self { loss, delay, script: None, covered: None, random }
    }

    /// Draws whether the next packet is lost.
    pub fn loses_packet(&self) -> bool {
        let mut random = self.random.lock().unwrap_or_else(PoisonError::into_inner);
        random.u32(..PacketFaults::CERTAIN) < self.loss
    }

    /// Gives what is left of the faults without a script's.
    pub fn lasting(self: &Arc<Self>) -> Option<Arc<Self>> {
        if self.script.is_some() { self.covered.clone() } else { Some(self.clone()) }
    }
}
