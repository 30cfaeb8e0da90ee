//! The locks through which processes share the QPs of a domain.
//!
//! They are record locks on the domain's file, because the kernel lifts those when a process ends,
//! whether or not a daemon is there. Each user of a QP has a read lock on that QP's byte, so whoever
//! gets the write lock knows that it has no other. The locks are the process's: its threads keep
//! each other out by other means, and it must never close a second descriptor of the file.

use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use uhca_pages::directory::Block;
use uhca_wire::Qpn;

use crate::process::fork::lock;

pub struct QpLocks {
    file: Arc<OwnedFd>,
    /// One thread at a time changes attributes.
    changing: Mutex<()>,
}

fn use_byte(qp: Qpn) -> u32 {
    qp.get() % Block::LEN
}

fn change_byte(qp: Qpn) -> u32 {
    Block::LEN + use_byte(qp)
}

fn record(kind: i32, byte: u32) -> libc::flock {
    let l_whence = libc::SEEK_SET as i16;
    libc::flock { l_type: kind as i16, l_whence, l_start: byte.into(), l_len: 1, l_pid: 0 }
}

impl QpLocks {
    pub fn new(file: Arc<OwnedFd>) -> Self {
        Self { file, changing: Mutex::default() }
    }

    fn try_set(&self, kind: i32, byte: u32) -> Result<(), Errno> {
        fcntl(&self.file, FcntlArg::F_SETLK(&record(kind, byte))).map(drop)
    }

    fn wait_for(&self, kind: i32, byte: u32) -> Result<(), Errno> {
        loop {
            match fcntl(&self.file, FcntlArg::F_SETLKW(&record(kind, byte))) {
                // No thread waits for a lock while it has one, but the kernel sees only processes.
                Err(Errno::EINTR | Errno::EDEADLK) => std::thread::yield_now(),
                outcome => return outcome.map(drop),
            }
        }
    }

    /// Says whether no other process uses the QP. If so, none can until the next call for it.
    pub fn try_seize(&self, qp: Qpn) -> bool {
        self.try_set(libc::F_WRLCK, use_byte(qp)).is_ok()
    }

    /// Makes this process a user of the QP.
    pub fn share(&self, qp: Qpn) -> Result<(), Errno> {
        self.wait_for(libc::F_RDLCK, use_byte(qp))
    }

    pub fn release(&self, qp: Qpn) {
        let _ = self.try_set(libc::F_UNLCK, use_byte(qp));
    }

    /// Runs `change` while nobody else changes the QP's attributes.
    pub fn while_changing<T>(&self, qp: Qpn, change: impl FnOnce() -> T) -> Result<T, Errno> {
        let _changing = lock(&self.changing);
        self.wait_for(libc::F_WRLCK, change_byte(qp))?;
        let outcome = change();
        let _ = self.try_set(libc::F_UNLCK, change_byte(qp));
        Ok(outcome)
    }
}
