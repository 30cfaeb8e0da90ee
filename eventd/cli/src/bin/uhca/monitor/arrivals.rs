//! Notices the kernel's devices as they come and go.

use std::collections::BTreeSet;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use uhca_link::uevent::Uevents;

use crate::{kernel, output};

/// Uevents do not reach every network namespace.
const RESCAN: Duration = Duration::from_secs(1);

/// The index tells a device from an earlier one of the same name.
type Names = BTreeSet<(u32, String)>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Change {
    Present,
    Added,
    Removed,
}

pub struct Arrivals {
    uevents: Option<Uevents>,
    /// `None` before the first scan.
    known: Option<Names>,
    due: Instant,
    failing: bool,
}

impl Arrivals {
    pub fn new() -> Self {
        Self { uevents: Uevents::open().ok(), known: None, due: Instant::now(), failing: false }
    }

    /// Call [`Self::changes`] when this is readable, or after [`Self::timeout`].
    pub fn trigger(&self) -> Option<BorrowedFd<'_>> {
        self.uevents.as_ref().map(AsFd::as_fd)
    }

    pub fn timeout(&self) -> Duration {
        self.due.saturating_duration_since(Instant::now())
    }

    pub fn changes(&mut self) -> Vec<(String, Change)> {
        if !self.uevents.as_ref().is_some_and(Uevents::drain) && !self.timeout().is_zero() {
            return Vec::new();
        }
        self.due = Instant::now() + RESCAN;
        let scan = kernel::names();
        let was_failing = std::mem::replace(&mut self.failing, scan.is_err());
        match scan {
            Ok(names) => update(&mut self.known, names.into_iter().collect()),
            Err(error) => {
                if !was_failing {
                    output::note(format_args!("{error:#}"));
                }
                Vec::new()
            }
        }
    }
}

fn update(known: &mut Option<Names>, fresh: Names) -> Vec<(String, Change)> {
    let arrival = if known.is_some() { Change::Added } else { Change::Present };
    let old = known.take().unwrap_or_default();
    let fresh = known.insert(fresh);
    let removed = old.difference(fresh).map(|(_, name)| (name.clone(), Change::Removed));
    removed.chain(fresh.difference(&old).map(|(_, name)| (name.clone(), arrival))).collect()
}

#[cfg(test)]
mod tests {
    use super::Change::*;
    use super::*;

    #[test]
    fn a_device_that_is_replaced_or_renamed_goes_before_it_comes() {
        let mut known = None;
        let mut step = |names: &[(u32, &str)], expected: &[(&str, Change)]| {
            let changes = update(&mut known, names.iter().map(|&(i, it)| (i, it.into())).collect());
            let changes: Vec<_> = changes.iter().map(|(name, it)| (name.as_str(), *it)).collect();
            assert_eq!(changes, expected);
        };
        step(&[(0, "a")], &[("a", Present)]);
        step(&[(0, "a")], &[]);
        step(&[(1, "a")], &[("a", Removed), ("a", Added)]);
        step(&[(1, "b")], &[("a", Removed), ("b", Added)]);
        step(&[], &[("b", Removed)]);
        step(&[(2, "c")], &[("c", Added)]);
    }
}
