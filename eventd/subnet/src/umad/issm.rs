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
    pub fn holder(&self, port: PortId) -> Option<FileId> {
        self.0.get(&port)?.front().copied()
    }

    /// Gives the file the port, or a place in the line for it.
    pub fn open(&mut self, fabric: &mut Fabric, port: PortId, file: FileId, now: Instant) {
        let line = self.0.entry(port).or_default();
        line.push_back(file);
        if line.len() == 1 {
            fabric.set_is_sm(port, true, now);
        }
    }

    /// Gives the file that gets the port by this.
    pub fn close(
        &mut self,
        fabric: &mut Fabric,
        port: PortId,
        file: FileId,
        now: Instant,
    ) -> Option<FileId> {
        let had_it = self.holder(port) == Some(file);
        self.0.get_mut(&port)?.retain(|other| *other != file);
        if !had_it {
            return None;
        }
        // Also if another waits, so that the master hears of the new manager.
        fabric.set_is_sm(port, false, now);
        self.holder(port).inspect(|_| fabric.set_is_sm(port, true, now))
    }
}
