//! Decides which changes of the fabric are saved one by one, and when a snapshot replaces them.

use std::time::{Duration, Instant};

use uhca_subnet::fabric::replay::Write;

use super::format::Change;
use crate::state::{Changes, json_line};

/// So many changes are appended to one snapshot. System calls for each further Set would slow the
/// sweep of a large fabric.
const MOST_CHANGES: usize = 4096;
/// A snapshot takes the place of many changes once none has come for so long.
const QUIET: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct ChangeLog {
    unsaved: Vec<u8>,
    count: usize,
    has_gap: bool,
    /// Something has changed that only a snapshot records.
    pub is_stale: bool,
    pub snapshot_at: Option<Instant>,
}

impl ChangeLog {
    pub fn push(&mut self, change: Change, now: Instant) {
        self.unsaved.extend(json_line(&change));
        self.count += 1;
        if self.count > MOST_CHANGES / 2 {
            self.snapshot_at = Some(now + QUIET);
        }
    }

    pub fn push_writes(&mut self, writes: impl ExactSizeIterator<Item = Write>, now: Instant) {
        if writes.len() == 0 {
            return;
        }
        if self.has_gap {
            self.snapshot_at = Some(now + QUIET);
        } else if self.count < MOST_CHANGES {
            for write in writes {
                self.push(Change::Set(write), now);
            }
        } else {
            self.has_gap = true;
            self.push(Change::Gap, now);
        }
    }

    pub fn take(&mut self) -> Changes {
        if std::mem::take(&mut self.is_stale) {
            return Changes::Snapshot;
        }
        if self.unsaved.is_empty() {
            return Changes::None;
        }
        Changes::Append(std::mem::take(&mut self.unsaved))
    }
}
