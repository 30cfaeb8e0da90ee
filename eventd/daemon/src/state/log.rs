//! One service's file.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use super::file;
use super::persistent::LogFile;

/// A log may grow this far beyond twice the size of its snapshot.
const SLACK: usize = 1 << 20;

pub struct Log {
    spec: LogFile,
    file: Option<File>,
    /// So many bytes may be appended before the next snapshot. Before the first, there is no room.
    room: usize,
    /// Whether the file lacks a change, because a write has failed.
    pub has_failed: bool,
}

impl Log {
    pub fn new(spec: LogFile) -> Self {
        Self { spec, file: None, room: 0, has_failed: false }
    }

    pub fn has_room_for(&self, bytes: &[u8]) -> bool {
        bytes.len() <= self.room
    }

    pub fn append(&mut self, dir: &Path, bytes: &[u8]) {
        self.room -= bytes.len();
        let written = match &mut self.file {
            Some(file) => file.write_all(bytes),
            None => {
                let opened = File::options().append(true).open(dir.join(self.spec.name));
                opened.and_then(|mut file| file.write_all(bytes))
            }
        };
        if let Err(error) = written {
            self.fail(dir, &error);
        }
    }

    pub fn rewrite(&mut self, dir: &Path, snapshot: Option<Vec<u8>>) {
        *self = Self::new(self.spec);
        let Some(bytes) = snapshot else {
            let _ = fs::remove_file(dir.join(self.spec.name));
            return;
        };
        match file::replace(dir, self.spec.name, &bytes) {
            Ok(file) => {
                self.file = self.spec.stays_open.then_some(file);
                self.room = bytes.len() + SLACK;
            }
            Err(error) => self.fail(dir, &error),
        }
    }

    fn fail(&mut self, dir: &Path, error: &io::Error) {
        tracing::warn!("cannot save {} for a restart: {error}", self.spec.name);
        self.has_failed = true;
        self.file = None;
        if self.spec.must_be_current {
            let _ = fs::remove_file(dir.join(self.spec.name));
        }
    }
}
