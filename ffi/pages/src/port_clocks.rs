//! The page by which the processes of one user share the rate of a port.
//!
//! All of them write it, so no other user gets it.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::device::DevicePort;

/// A view of the page. After the version stamp it has pairs of a port and its clock: the monotonic
/// time, in nanoseconds, until which the port is taken.
#[derive(Clone, Copy)]
pub struct PortClocks<'a>(pub &'a [AtomicU64]);

impl PortClocks<'_> {
    const PORTS: usize = 2047;
    pub const WORDS: usize = 1 + 2 * Self::PORTS;

    /// Gives the word of the page that is the port's clock, unless other ports have taken all.
    pub fn enter(self, port: DevicePort) -> Option<usize> {
        let name = port.to_word();
        let is_ours = |&at: &usize| match self.0[at].compare_exchange(0, name, Relaxed, Relaxed) {
            Ok(_) => true,
            Err(other) => other == name,
        };
        (1..Self::WORDS).step_by(2).find(is_ours).map(|at| at + 1)
    }
}
