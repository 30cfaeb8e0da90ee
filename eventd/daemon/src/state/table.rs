//! A log for a service whose saved state is a set of rows.
//!
//! The file has a line of JSON with its version, and then one for each row that was put or deleted.
//! Every later release must read it: a row may get a field with a default, and any other change
//! needs a new version and a migration.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::file::{check_version, json_line};
use super::persistent::Changes;

const VERSION: u32 = 1;

pub trait Row: PartialEq + Serialize + DeserializeOwned {
    type Key: Ord + Serialize + DeserializeOwned;

    fn key(&self) -> Self::Key;
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Change<R, K> {
    Put(R),
    Delete(K),
}

pub struct Table<R: Row> {
    rows: BTreeMap<R::Key, R>,
    unsaved: Vec<u8>,
}

impl<R: Row> Default for Table<R> {
    fn default() -> Self {
        Self { rows: BTreeMap::new(), unsaved: Vec::new() }
    }
}

impl<R: Row> Table<R> {
    /// Returns the rows that a log ends with, in the order of their keys.
    pub fn parse(log: &[u8]) -> Result<Vec<R>> {
        // A line that was cut short is of a change that no client has been told of.
        let mut lines = log.split_inclusive(|&byte| byte == b'\n').filter(|it| it.ends_with(b"\n"));
        check_version(lines.next().context("it has no whole line")?, VERSION)?;
        let mut rows = BTreeMap::new();
        for (number, line) in (2..).zip(lines) {
            let change: Change<R, R::Key> =
                serde_json::from_slice(line).with_context(|| format!("in line {number}"))?;
            match change {
                Change::Put(row) => rows.insert(row.key(), row),
                Change::Delete(key) => rows.remove(&key),
            };
        }
        Ok(rows.into_values().collect())
    }

    pub fn rows(&self) -> impl DoubleEndedIterator<Item = &R> + ExactSizeIterator {
        self.rows.values()
    }

    /// A row that the table has already costs no write.
    pub fn put(&mut self, row: R) {
        if self.rows.get(&row.key()) != Some(&row) {
            self.unsaved.extend(json_line(&Change::<_, ()>::Put(&row)));
            self.rows.insert(row.key(), row);
        }
    }

    pub fn delete(&mut self, key: &R::Key) {
        if self.rows.remove(key).is_some() {
            self.unsaved.extend(json_line(&Change::<(), _>::Delete(key)));
        }
    }

    pub fn retain(&mut self, stays: impl Fn(&R) -> bool) {
        let gone: Vec<_> = self.rows().filter(|row| !stays(row)).map(Row::key).collect();
        for key in gone {
            self.delete(&key);
        }
    }

    pub fn take_changes(&mut self) -> Changes {
        if self.unsaved.is_empty() {
            return Changes::None;
        }
        Changes::Append(std::mem::take(&mut self.unsaved))
    }

    pub fn snapshot(&self) -> Vec<u8> {
        let mut log = json_line(&serde_json::json!({ "version": VERSION }));
        for row in self.rows() {
            log.extend(json_line(&Change::<_, ()>::Put(row)));
        }
        log
    }
}
