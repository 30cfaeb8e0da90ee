//! Restores services from their logs, and keeps the logs up to date.

use std::collections::BTreeMap;
use std::fs;
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::errno::Errno;
use serde::{Deserialize, Serialize};
use uhca_control::restart::Incarnation;
use uhca_ipc::location::STATE;

use super::log::Log;
use super::persistent::{Changes, LogFile, Persistent};
use super::{file, migrate};
use crate::refusal::{self, Refusal};

const VERSION: u32 = 2;
/// A stopped process may sleep through so many restarts.
const MAX_INCARNATIONS: usize = 64;
/// After a change, a log whose write has failed is written anew this much later.
const RETRY_DELAY: Duration = Duration::from_millis(250);

/// The contents of `state.json`. The file tells clients and the standby that a daemon can take over.
#[derive(Serialize, Deserialize)]
struct Head {
    version: u32,
    /// The daemon that wrote the file comes first, and then those before it.
    incarnations: Vec<u64>,
}

pub struct Store {
    dir: PathBuf,
    incarnations: Vec<u64>,
    /// The logs that an older `state.json` stands for, until they are restored.
    migrated: migrate::Logs,
    logs: BTreeMap<&'static str, Log>,
    retry_at: Option<Instant>,
}

fn parse_head(bytes: &[u8]) -> Result<(Vec<u64>, migrate::Logs)> {
    if file::check_version(bytes, 1).is_ok() {
        return migrate::from_version_1(bytes);
    }
    file::check_version(bytes, VERSION)?;
    Ok((serde_json::from_slice::<Head>(bytes)?.incarnations, migrate::Logs::new()))
}

impl Store {
    pub fn open(dir: &Path) -> Self {
        let (mut incarnations, migrated) = file::load(dir, STATE, parse_head).unwrap_or_default();
        incarnations.insert(0, RandomState::new().hash_one(0));
        incarnations.truncate(MAX_INCARNATIONS);
        Self { dir: dir.to_owned(), incarnations, migrated, logs: BTreeMap::new(), retry_at: None }
    }

    /// Returns this daemon's incarnation, unless the client's `last` one is not among its ancestors.
    pub fn greet(&self, last: Option<Incarnation>) -> refusal::Result<Incarnation> {
        if last.is_some_and(|last| !self.incarnations[1..].contains(&last.0)) {
            return Err(Refusal::new(Errno::ESTALE, "this daemon did not take over from that one"));
        }
        Ok(Incarnation(self.incarnations[0]))
    }

    pub fn restore(&mut self, services: &mut [&mut dyn Persistent], now: Instant) {
        let takes_over = self.incarnations.len() > 1;
        for service in services {
            let LogFile { name, is_standalone, .. } = service.log_file();
            if let Some(log) = self.migrated.remove(name) {
                if let Err(error) = service.restore(&log, now) {
                    file::set_aside(&self.dir, STATE, &error);
                }
            } else if takes_over || is_standalone {
                file::load(&self.dir, name, |log| service.restore(log, now));
            } else {
                // This daemon's successor must not take an older daemon's log for its own.
                let _ = fs::remove_file(self.dir.join(name));
            }
        }
    }

    /// Writes all changes. The first call writes a snapshot of each service.
    pub fn save(&mut self, services: &mut [&mut dyn Persistent], now: Instant) {
        let retries = self.retry_at.take_if(|time| *time <= now).is_some();
        for service in services {
            self.write(*service, retries, now);
        }
        // The head comes last, so that a migration which is cut short is made again.
        if self.logs.get(STATE).is_none_or(|log| log.has_failed && retries) {
            let head = Head { version: VERSION, incarnations: self.incarnations.clone() };
            let mut log = Log::new(LogFile { stays_open: false, ..LogFile::new(STATE) });
            log.rewrite(&self.dir, Some(file::json_line(&head)));
            self.logs.insert(STATE, log);
        }
    }

    /// Writes the changes of one service.
    pub fn save_one(&mut self, service: &mut dyn Persistent, now: Instant) {
        self.write(service, false, now);
    }

    fn write(&mut self, service: &mut dyn Persistent, retries: bool, now: Instant) {
        let spec = service.log_file();
        let is_first = !self.logs.contains_key(spec.name);
        let log = self.logs.entry(spec.name).or_insert_with(|| Log::new(spec));
        let changes = service.take_changes();
        match &changes {
            _ if is_first || retries && log.has_failed => {
                log.rewrite(&self.dir, service.snapshot())
            }
            Changes::None => {}
            Changes::Append(_) if log.has_failed => {}
            Changes::Append(bytes) if log.has_room_for(bytes) => log.append(&self.dir, bytes),
            Changes::Append(_) | Changes::Snapshot => log.rewrite(&self.dir, service.snapshot()),
        }
        if changes != Changes::None && self.logs.values().any(|log| log.has_failed) {
            self.retry_at.get_or_insert(now + RETRY_DELAY);
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.retry_at
    }

    /// Makes the next [`Self::save`] write every log whose write has failed.
    pub fn retry_now(&mut self, now: Instant) {
        self.retry_at = Some(now);
    }

    /// Removes all files, so that the next daemon starts afresh.
    pub fn remove(&self) {
        for name in [STATE].iter().chain(self.logs.keys()) {
            let _ = fs::remove_file(self.dir.join(name));
        }
    }
}
