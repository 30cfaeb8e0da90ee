//! This process's record for a sweep.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::fs::{self, File};
use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicPtr, Ordering};

use nix::errno::Errno;
use nix::sys::mman::{MapFlags, MmapAdvise, ProtFlags, madvise, mmap};
use uhca_control::failure::record::{CRASHES, EXITS, PROCESSES, Record};

use super::identity::Identity;
use crate::process::fork::Origin;
use crate::verbs::leftovers::Leftovers;

/// The most processes of one run that have the same command line.
const MAX_EQUALS: u32 = 4096;

pub struct RecordFile {
    pub record: &'static Record,
    /// The process's name, with its number among its equals.
    pub name: String,
    exit_file: PathBuf,
    origin: Origin,
}

static LATEST: AtomicPtr<RecordFile> = AtomicPtr::new(std::ptr::null_mut());

impl RecordFile {
    pub fn create(dir: &Path, identity: &Identity) -> io::Result<&'static Self> {
        let (name, mut file) = claim_name(&dir.join(PROCESSES), &identity.name)?;
        // SAFETY: the descriptor is open. The lock lasts as long as the mapping.
        Errno::result(unsafe { libc::flock(file.as_raw_fd(), libc::LOCK_EX) })?;
        file.write_all(&[&[0; size_of::<Record>()], identity.command_line.as_bytes()].concat())?;
        let len = const { NonZeroUsize::new(size_of::<Record>()).unwrap() };
        let rights = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: the mapping is new and never ends, and any bytes make a record. A forked child
        // does not get it, and makes its own.
        let record = unsafe {
            let start = mmap(None, len, rights, MapFlags::MAP_SHARED, &file, 0)?;
            madvise(start, len.get(), MmapAdvise::MADV_DONTFORK)?;
            start.cast::<Record>().as_ref()
        };
        let exit_file = dir.join(EXITS).join(&name);
        let own = Box::leak(Box::new(Self { record, name, exit_file, origin: Origin::here() }));
        LATEST.store(own, Ordering::Release);
        watch_for_crashes(record);
        Ok(own)
    }

    fn own() -> Option<&'static Self> {
        // SAFETY: what is stored there is never freed.
        unsafe { LATEST.load(Ordering::Acquire).as_ref() }.filter(|it| !it.origin.is_inherited())
    }
}

fn claim_name(dir: &Path, first: &str) -> io::Result<(String, File)> {
    for number in 1..=MAX_EQUALS {
        let name = if number == 1 { first.into() } else { format!("{first}+{number}") };
        match File::create_new(dir.join(&name)) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            made => return Ok((name, made?)),
        }
    }
    Err(io::Error::other(format!("more than {MAX_EQUALS} processes are alike")))
}

pub fn note_exit(left: &Leftovers) {
    let Some(own) = RecordFile::own() else { return };
    let lines = left.kinds().iter().map(|(kind, count)| format!("{count} {kind}\n"));
    if let Err(error) = fs::write(&own.exit_file, lines.collect::<String>()) {
        log::error!("cannot write {:?}: {error}", own.exit_file);
    }
}

pub fn note_misuse() {
    if let Some(own) = RecordFile::own() {
        own.record.has_misused.store(1, Ordering::Relaxed);
    }
}

/// Only a process's parent learns how it has ended, and a script need not tell. So under a sweep,
/// and only there, the library handles those of the signals that the program leaves alone.
fn watch_for_crashes(record: &Record) {
    let handler = note_crash as extern "C" fn(c_int) as libc::sighandler_t;
    for signal in CRASHES {
        // SAFETY: the structure is plain data, and the handler does only what a handler may.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &mut action);
            if action.sa_sigaction == libc::SIG_DFL {
                action.sa_sigaction = handler;
                action.sa_flags = libc::SA_RESETHAND | libc::SA_ONSTACK;
                libc::sigaction(signal, &action, std::ptr::null_mut());
            } else if signal == libc::SIGSEGV && action.sa_sigaction != handler {
                record.handles_crashes.store(1, Ordering::Relaxed);
            }
        }
    }
}

extern "C" fn note_crash(signal: c_int) {
    if let Some(own) = RecordFile::own() {
        own.record.signal.store(signal as u64, Ordering::Relaxed);
    }
    // SAFETY: both calls are allowed in a handler. The signal is blocked until this returns, so
    // the process dies where it crashed.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
    }
}
