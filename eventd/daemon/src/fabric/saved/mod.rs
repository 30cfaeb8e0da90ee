//! Keeps the fabric for the next daemon, and takes it over from the last.

mod format;

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use uhca_ipc::location::FABRIC;

pub(super) use self::format::Change;
use self::format::{Restored, Snapshot, VERSION};
use super::Subnet;
use crate::devices::Devices;
use crate::state::file;

/// So many changes are appended to one snapshot. System calls for each further Set would slow the
/// sweep of a large fabric.
const MOST_CHANGES: usize = 4096;
/// How long no change must come before a snapshot takes the place of many.
const QUIET: Duration = Duration::from_millis(250);

pub struct Record {
    dir: PathBuf,
    /// Not after a write has failed.
    has_file: bool,
    changes: usize,
    has_gap: bool,
    /// When the next snapshot is made.
    pub due: Option<Instant>,
}

impl Record {
    pub fn new(dir: &Path) -> Self {
        Self { dir: dir.to_owned(), has_file: false, changes: 0, has_gap: false, due: None }
    }

    pub(super) fn append(&mut self, changes: impl IntoIterator<Item = Change>) {
        let mut lines = Vec::new();
        for change in changes {
            lines.extend(line(&change));
            self.changes += 1;
        }
        // Opened each time, so that a fabric out of use costs no file descriptor.
        let write = || File::options().append(true).open(self.dir.join(FABRIC))?.write_all(&lines);
        if let Some(Err(error)) = self.has_file.then(write) {
            self.give_up(&error);
        }
        if self.changes > MOST_CHANGES / 2 || !self.has_file {
            self.due = Some(Instant::now() + QUIET);
        }
    }

    /// No fabric is better than one that differs from what its manager believes.
    fn give_up(&mut self, error: &std::io::Error) {
        tracing::warn!("cannot save the fabric for a restart: {error}");
        self.remove();
    }

    pub fn remove(&mut self) {
        self.has_file = false;
        let _ = fs::remove_file(self.dir.join(FABRIC));
    }
}

fn line(value: &impl serde::Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(value).expect("the format has no maps");
    line.push(b'\n');
    line
}

impl Subnet {
    /// The fabric that the last daemon has left in `dir`, if any.
    pub fn take_over(dir: &Path, all: &mut Devices) -> Option<Self> {
        let now = Instant::now();
        let Restored { fabric, pulls, devices } =
            file::load(dir, FABRIC, |bytes| format::parse(bytes, now))?;
        tracing::info!("took over a fabric of {} nodes", fabric.nodes().len());
        let mut subnet = Self::new(fabric, dir);
        subnet.pulls = pulls.into_iter().map(|end| (end, None)).collect();
        subnet.reach.awaited = devices.keys().copied().collect();
        devices.values().for_each(|&id| all.reserve(id));
        subnet.device_ids = devices;
        subnet.umad.await_managers(&subnet.fabric, now);
        subnet.save();
        Some(subnet)
    }

    /// Begins the file anew, with a snapshot.
    pub fn save(&mut self) {
        let lasting = self.pulls.iter().filter(|(_, holder)| holder.is_none());
        let snapshot = Snapshot {
            version: VERSION,
            fabric: self.fabric.image(),
            pulls: lasting.map(|&(end, _)| end.into()).collect(),
            devices: self.device_ids.iter().map(|(node, id)| (node.0, id.0)).collect(),
        };
        self.fabric.take_writes().for_each(drop);
        self.record = Record::new(&self.record.dir);
        match file::replace(&self.record.dir, FABRIC, &line(&snapshot)) {
            Ok(()) => self.record.has_file = true,
            Err(error) => self.record.give_up(&error),
        }
    }

    /// Call it before anyone learns what the manager has written.
    pub(super) fn record_writes(&mut self) {
        let (writes, record) = (self.fabric.take_writes(), &mut self.record);
        if writes.len() == 0 {
            return;
        }
        if record.has_gap {
            record.due = Some(Instant::now() + QUIET);
        } else if record.changes < MOST_CHANGES {
            record.append(writes.map(Change::Set));
        } else {
            record.has_gap = true;
            record.append([Change::Gap]);
        }
    }
}
