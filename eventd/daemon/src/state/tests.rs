use std::fs;
use std::path::Path;
use std::time::Instant;

use serde::{Deserialize, Serialize};
use uhca_ipc::location::STATE;

use super::persistent::{Changes, LogFile, Persistent};
use super::store::Store;
use super::table::{Row, Table};

const NAME: &str = "notes.jsonl";

#[derive(PartialEq, Serialize, Deserialize)]
struct Note(u32, String);

impl Row for Note {
    type Key = u32;

    fn key(&self) -> u32 {
        self.0
    }
}

impl Persistent for Table<Note> {
    fn log_file(&self) -> LogFile {
        LogFile::new(NAME)
    }

    fn restore(&mut self, log: &[u8], _: Instant) -> anyhow::Result<()> {
        for note in Self::parse(log)? {
            self.put(note);
        }
        Ok(())
    }

    fn take_changes(&mut self) -> Changes {
        Table::take_changes(self)
    }

    fn snapshot(&mut self) -> Option<Vec<u8>> {
        Some(Table::snapshot(self))
    }
}

fn start(dir: &Path) -> (Store, Table<Note>) {
    let mut store = Store::open(dir);
    let mut notes = Table::default();
    store.restore(&mut [&mut notes], Instant::now());
    store.save(&mut [&mut notes], Instant::now());
    (store, notes)
}

#[test]
fn a_change_is_appended_and_one_that_is_cut_short_is_left_out() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join(NAME);
    let (mut store, mut notes) = start(dir.path());
    notes.put(Note(1, "a".into()));
    notes.put(Note(2, "b".into()));
    store.save(&mut [&mut notes], Instant::now());
    let before = fs::read_to_string(&path).unwrap();
    notes.delete(&1);
    store.save(&mut [&mut notes], Instant::now());
    assert_eq!(fs::read_to_string(&path).unwrap(), format!("{before}{{\"delete\":1}}\n"));
    assert_eq!(start(dir.path()).1.rows().len(), 1);
    fs::write(&path, format!("{before}{{\"delete\":1")).unwrap();
    assert_eq!(start(dir.path()).1.rows().len(), 2);
    fs::remove_file(dir.path().join(STATE)).unwrap();
    assert_eq!(start(dir.path()).1.rows().len(), 0);
}

#[test]
fn a_log_does_not_grow_without_bound() {
    let dir = tempfile::tempdir().unwrap();
    let (mut store, mut notes) = start(dir.path());
    for round in 0..300 {
        notes.put(Note(1, format!("{round:10000}")));
        store.save(&mut [&mut notes], Instant::now());
    }
    assert!(fs::metadata(dir.path().join(NAME)).unwrap().len() < 1_100_000);
    assert!(start(dir.path()).1.rows().eq(notes.rows()));
}

#[test]
fn a_log_that_cannot_be_written_is_tried_again_after_a_change() {
    let dir = tempfile::tempdir().unwrap();
    let obstacle = dir.path().join(format!("{NAME}.new"));
    fs::create_dir(&obstacle).unwrap();
    let (mut store, mut notes) = start(dir.path());
    fs::remove_dir(obstacle).unwrap();
    notes.put(Note(1, "a".into()));
    store.save(&mut [&mut notes], Instant::now());
    store.save(&mut [&mut notes], store.deadline().unwrap());
    assert_eq!(start(dir.path()).1.rows().len(), 1);
}

#[test]
fn a_file_of_a_later_version_is_kept() {
    let dir = tempfile::tempdir().unwrap();
    let later = r#"{"version":3,"incarnations":[7]}"#;
    fs::write(dir.path().join(STATE), later).unwrap();
    assert!(Store::open(dir.path()).greet(Some(uhca_control::restart::Incarnation(7))).is_err());
    assert_eq!(fs::read_to_string(dir.path().join("state.json.unread")).unwrap(), later);
}
