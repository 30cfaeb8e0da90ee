//! The directory of one run, in which the library reports on each process.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;
use std::sync::atomic::AtomicU64;

use anyhow::{Context, Result};
use nix::fcntl::{Flock, FlockArg};
use nix::sys::signal::Signal;
use tempfile::TempDir;
use uhca_control::failure::Failure;
use uhca_control::failure::record::{EXITS, POINT, PROCESSES, Record};
use zerocopy::FromBytes;

/// A longer command line is cut.
const MAX_COMMAND_LINE: usize = 200;

/// The processes that have used RDMA, by their names.
pub type Processes = BTreeMap<String, Process>;

#[derive(Default)]
pub struct Process {
    pub command_line: String,
    /// How often it has made each call, in the order of `Call::ALL`.
    pub calls: Vec<u64>,
    pub send_requests: u64,
    pub is_alive: bool,
    pub has_failed: bool,
    pub was_told: bool,
    pub handles_crashes: bool,
    pub has_misused: bool,
    pub crash: Option<Signal>,
    /// The number of objects of each kind that it left, if it has called `exit`.
    pub left: Option<BTreeMap<String, u64>>,
}

pub struct RunDir(TempDir);

impl RunDir {
    pub fn new(point: Option<&Failure>) -> Result<Self> {
        let make = || {
            let dir =
                TempDir::with_prefix_in("uhca-sweep-", std::path::absolute(std::env::temp_dir())?)?;
            fs::create_dir(dir.path().join(PROCESSES))?;
            fs::create_dir(dir.path().join(EXITS))?;
            fs::write(dir.path().join(POINT), point.map(Failure::to_string).unwrap_or_default())?;
            io::Result::Ok(Self(dir))
        };
        make().context("cannot make a directory for the run; check TMPDIR")
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn processes(&self) -> Result<Processes> {
        let mut all = Processes::new();
        let entries = fs::read_dir(self.path().join(PROCESSES));
        for entry in
            entries.with_context(|| format!("the command has removed {:?}", self.path()))?
        {
            let name = entry?.file_name().to_string_lossy().into_owned();
            all.extend(self.process(&name)?.map(|process| (name, process)));
        }
        Ok(all)
    }

    /// There is none while the process is still making its file.
    fn process(&self, name: &str) -> Result<Option<Process>> {
        let file = File::open(self.path().join(PROCESSES).join(name))?;
        if file.metadata()?.len() < size_of::<Record>() as u64 {
            return Ok(None);
        }
        // This comes first, so that all that is read of a dead process is final.
        let is_alive = Flock::lock(file.try_clone()?, FlockArg::LockSharedNonblock).is_err();
        let mut bytes = Vec::new();
        file.take((size_of::<Record>() + MAX_COMMAND_LINE) as u64).read_to_end(&mut bytes)?;
        let Ok((record, command_line)) = Record::read_from_prefix(&bytes) else { return Ok(None) };
        let exit = fs::read_to_string(self.path().join(EXITS).join(name)).ok();
        let kind = |line: &str| {
            let (count, kind) = line.split_once(' ')?;
            Some((kind.to_owned(), count.parse().ok()?))
        };
        Ok(Some(Process {
            command_line: String::from_utf8_lossy(command_line).replace(char::is_control, " "),
            calls: record.calls.map(AtomicU64::into_inner).into(),
            send_requests: record.send_requests.into_inner(),
            is_alive,
            has_failed: record.has_failed.into_inner() != 0,
            was_told: record.was_told.into_inner() != 0,
            handles_crashes: record.handles_crashes.into_inner() != 0,
            has_misused: record.has_misused.into_inner() != 0,
            crash: Signal::try_from(record.signal.into_inner() as i32).ok(),
            left: exit.map(|text| text.lines().filter_map(kind).collect()),
        }))
    }
}
