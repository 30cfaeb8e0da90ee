//! The issm files: a port has IsSM while one is open, and only one is at a time.

use std::collections::VecDeque;
use std::time::Instant;

use rustc_hash::FxHashMap;
use uhca_control::fabric::PortId;
use uhca_control::umad::FileId;

use crate::fabric::Fabric;

/// For each port, the file that has it and then those that wait.
#[derive(Default)]
pub struct Issm(FxHashMap<PortId, VecDeque<FileId>>);

impl Issm {
    pub fn owner(&self, port: PortId) -> Option<FileId> {
        self.0.get(&port)?.front().copied()
    }

    /// Gives the file the port, or a place in the queue for it.
    pub fn open(&mut self, fabric: &mut Fabric, port: PortId, file: FileId, now: Instant) {
        let queue = self.0.entry(port).or_default();
        queue.push_back(file);
        if queue.len() == 1 {
            fabric.set_is_sm(port, true, now);
        }
    }

    /// Returns the waiting file that gets the port now.
    pub fn close(
        &mut self,
        fabric: &mut Fabric,
        port: PortId,
        file: FileId,
        now: Instant,
    ) -> Option<FileId> {
        let had_it = self.owner(port) == Some(file);
        self.0.get_mut(&port)?.retain(|other| *other != file);
        if !had_it {
            return None;
        }
        // IsSM is cleared even if another file waits, so that the master hears of the new manager.
        fabric.set_is_sm(port, false, now);
        self.owner(port).inspect(|_| fabric.set_is_sm(port, true, now))
    }
}
