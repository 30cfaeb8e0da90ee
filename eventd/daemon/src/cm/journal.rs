//! The file from which the next daemon's connection manager carries on.
//!
//! Changes are appended, so a call costs the same however many ids there are. Each batch is one
//! Borsh value, and one that a kill has cut short counts as never made.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::Context;
use borsh::{BorshDeserialize, BorshSerialize};
use uhca_cm::{Owner, RECORD_VERSION, Record};
use uhca_control::cm::CmEvent;
use uhca_control::device::DeviceId;
use uhca_control::version::STAMP;

use super::clients::Profile;
use crate::state::file;

pub const JOURNAL: &str = "cm.journal";
/// The protocol's, since its types are in the file; that of the records; and that of [`Entry`].
const VERSIONS: (u64, u32, u32) = (STAMP, RECORD_VERSION, 1);
/// How far the file may grow beyond twice what it needs.
const SLACK: usize = 1 << 20;

#[derive(Debug, BorshSerialize, BorshDeserialize)]
pub enum Entry {
    Client(Owner, Option<Profile>),
    /// With its serial number. The client may or may not have got it.
    Told(Owner, u64, CmEvent),
    /// Of an HCA's manager, or else of that of the Ethernet devices.
    Record(Option<DeviceId>, Record),
}

pub struct Journal {
    dir: PathBuf,
    file: Option<File>,
    /// The bytes that may be added before it is written anew.
    room: usize,
    pub pending: Vec<Entry>,
}

fn parse(mut bytes: &[u8]) -> Option<Vec<Entry>> {
    BorshDeserialize::deserialize(&mut bytes).ok().filter(|it: &(_, _, _)| *it == VERSIONS)?;
    Some(std::iter::from_fn(|| Vec::<Entry>::deserialize(&mut bytes).ok()).flatten().collect())
}

impl Journal {
    /// Gives the last daemon's entries, if this one takes over from it.
    pub fn open(dir: &Path, takes_over: bool) -> (Self, Vec<Entry>) {
        if !takes_over {
            let _ = fs::remove_file(dir.join(JOURNAL));
        }
        let entries = file::load(dir, JOURNAL, |it| parse(it).context("it is of another version"));
        let journal = Self { dir: dir.to_owned(), file: None, room: 0, pending: Vec::new() };
        (journal, entries.unwrap_or_default())
    }

    /// Whether the next write must be one of the whole state.
    pub fn is_full(&self) -> bool {
        self.room == 0
    }

    /// Appends what is pending.
    pub fn append(&mut self) {
        let bytes = borsh::to_vec(&std::mem::take(&mut self.pending)).unwrap_or_default();
        self.room = self.room.saturating_sub(bytes.len());
        if let Some(Err(error)) = self.file.as_mut().map(|file| file.write_all(&bytes)) {
            self.give_up(&error);
        }
    }

    pub fn rewrite(&mut self, all: &[Entry]) {
        self.pending.clear();
        let bytes = borsh::to_vec(&(VERSIONS, all)).unwrap_or_default();
        self.room = bytes.len() + SLACK;
        let reopen = |()| File::options().append(true).open(self.dir.join(JOURNAL));
        match file::replace(&self.dir, JOURNAL, &bytes).and_then(reopen) {
            Ok(file) => self.file = Some(file),
            Err(error) => self.give_up(&error),
        }
    }

    /// No journal is better than one that is out of date.
    fn give_up(&mut self, error: &io::Error) {
        tracing::warn!("cannot write {JOURNAL}, so a restart would lose rdma_cm ids: {error}");
        self.file = None;
        let _ = fs::remove_file(self.dir.join(JOURNAL));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_batch_that_is_cut_short_is_left_out_whole() {
        let dir = tempfile::tempdir().unwrap();
        let (mut journal, _) = Journal::open(dir.path(), true);
        journal.rewrite(&[Entry::Client(Owner(1), None)]);
        let first = fs::read(dir.path().join(JOURNAL)).unwrap().len();
        journal.pending = vec![Entry::Client(Owner(2), None), Entry::Client(Owner(3), None)];
        journal.append();
        let mut bytes = fs::read(dir.path().join(JOURNAL)).unwrap();
        assert_eq!(parse(&bytes).unwrap().len(), 3);
        (first..bytes.len()).for_each(|len| assert_eq!(parse(&bytes[..len]).unwrap().len(), 1));
        bytes[8] ^= 1;
        assert!(parse(&bytes).is_none());
        assert!(Journal::open(dir.path(), false).1.is_empty());
    }
}
