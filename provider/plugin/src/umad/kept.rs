//! Carries umad and issm files over to the next daemon.
//!
//! The process holds a copy of the daemon's end of each socket. So the program's end never hangs up,
//! and stays the same file under whatever numbers and in whatever `poll` it is.

#![forbid(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd};
use std::sync::{Arc, MutexGuard, TryLockError, Weak};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{MsgFlags, Shutdown, recv, send, shutdown};
use uhca_control::message::Request;
use uhca_control::umad::{FileId, Former, FormerKind, Header, Record, UmadRequest};
use uhca_ipc::client::{Client, Error};
use uhca_wire::mad::{HEADER_LEN, Mad};
use zerocopy::IntoBytes;

use super::File;
use super::file::identity;
use crate::fork::lock;
use crate::session::{Hold, Session};

/// A request whose outcome the program has not read.
pub(super) struct Pending {
    /// What the program gets if no response comes.
    record: Record,
    written: Instant,
    patience: Duration,
    /// The record is in the socket.
    pub has_ended: bool,
}

impl Pending {
    pub fn new(header: &Header, mad: &Mad) -> Self {
        let (status, reserved) = (libc::ETIMEDOUT as u32, Header::AFTER_RESTART);
        let mut record: Record = [0; size_of::<Record>()];
        let (head, start) = record.split_at_mut(Header::LEN);
        head.copy_from_slice(Header { status, reserved, more: 0, ..*header }.as_bytes());
        start.copy_from_slice(&mad.0[..HEADER_LEN]);
        let millis = u64::from(header.timeout_ms) * (u64::from(header.retries) + 1);
        let patience = Duration::from_millis(millis);
        Self { record, written: Instant::now(), patience, has_ended: false }
    }

    fn time_left(&self) -> Duration {
        self.patience.saturating_sub(self.written.elapsed())
    }
}

struct Kept {
    id: FileId,
    node: String,
    port: u8,
    /// `None` for an issm file.
    file: Option<Weak<File>>,
    end: OwnedFd,
    identity: (u64, u64),
}

/// A part of a session's standing. Umad files come first, so that a manager returns with its agents.
#[derive(Default)]
pub struct KeptFiles(Vec<Kept>);

/// Has the session keep a file that has just been opened.
pub(super) fn keep(
    id: FileId,
    node: String,
    port: u8,
    file: Option<&Arc<File>>,
) -> Result<Hold, Error> {
    let (session, request) = (Session::current()?, Request::Umad(UmadRequest::Keep { file: id }));
    session.call_and_keep(&request, &[], |standing, _, mut fds| {
        let (end, all) = (fds.pop().ok_or(Error::Unexpected)?, &mut standing.mad_files);
        let (identity, file) = (identity(end.as_fd())?, file.map(Arc::downgrade));
        all.prune();
        all.0.push(Kept { id, node, port, file, end, identity });
        all.0.sort_by_key(|kept| kept.file.is_none());
        Ok(())
    })?;
    file.into_iter().for_each(|file| _ = file.session.set(Arc::clone(&session)));
    Ok(session)
}

impl KeptFiles {
    /// Forgets the files that have been closed, or have ended with their fabric.
    fn prune(&mut self) {
        // The program has closed files that are not its own, and the number may be another's now.
        let foreign = self.0.extract_if(.., |it| identity(it.end.as_fd()) != Ok(it.identity));
        foreign.for_each(|kept| _ = kept.end.into_raw_fd());
        self.0.retain(|kept| {
            poll(&mut [PollFd::new(kept.end.as_fd(), PollFlags::empty())], PollTimeout::ZERO)
                != Ok(1)
        });
    }

    /// While there is no daemon, all that is written is lost, and requests time out.
    pub fn stand_in(&mut self) {
        self.prune();
        for kept in &self.0 {
            let Some(file) = kept.file.as_ref().and_then(Weak::upgrade) else { continue };
            discard_written(kept.end.as_fd());
            let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
            let mut ledger = lock(&file.ledger);
            let is_due = |it: &&mut Pending| !it.has_ended && it.time_left().is_zero();
            for pending in ledger.unanswered.values_mut().filter(is_due) {
                pending.has_ended = send(kept.end.as_raw_fd(), &pending.record, flags).is_ok();
            }
        }
    }

    /// An error means that this daemon has gone too.
    pub fn renew(&mut self, client: &mut Client) -> Result<(), Error> {
        self.prune();
        for kept in &self.0 {
            match kept.renew(client) {
                Err(error @ Error::Refused { .. }) => {
                    log::warn!("a umad or issm file ends with the daemon's restart: {error}");
                    kept.end();
                }
                result => result?,
            }
        }
        Ok(())
    }

    /// No daemon will take them over.
    pub fn end(&mut self) {
        self.prune();
        self.0.drain(..).for_each(|kept| kept.end());
    }
}

impl Kept {
    fn end(&self) {
        let _ = shutdown(self.end.as_raw_fd(), Shutdown::Both);
    }

    fn renew(&self, client: &mut Client) -> Result<(), Error> {
        let file = self.file.as_ref().and_then(Weak::upgrade);
        let _turn = file.as_ref().map(|file| stop_writers(file, self.end.as_fd()));
        let ledger = file.as_ref().map(|file| lock(&file.ledger));
        let kind = match self.file {
            None => FormerKind::Issm,
            Some(_) => {
                FormerKind::Umad { agents: ledger.iter().flat_map(|it| it.agents).collect() }
            }
        };
        let former = Former { node: self.node.clone(), port: self.port, kind };
        let reopen = UmadRequest::Reopen { file: self.id, former };
        client.call(&Request::Umad(reopen), &[self.end.as_fd()])?;
        for pending in
            ledger.iter().flat_map(|it| it.unanswered.values()).filter(|it| !it.has_ended)
        {
            let millis = pending.time_left().as_millis().try_into().unwrap_or(u32::MAX);
            let request = UmadRequest::TimeOut { file: self.id, record: pending.record, millis };
            client.call(&Request::Umad(request), &[])?;
        }
        Ok(())
    }
}

/// Leaves the socket empty. A writer may be waiting for room in it, with the lock held.
fn stop_writers<'a>(file: &'a File, end: BorrowedFd) -> MutexGuard<'a, ()> {
    loop {
        let turn = file.writer.try_lock();
        discard_written(end);
        match turn {
            Ok(turn) => return turn,
            Err(TryLockError::Poisoned(turn)) => return turn.into_inner(),
            Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(1)),
        }
    }
}

fn discard_written(end: BorrowedFd) {
    // More than a socket holds, so that a busy writer cannot keep the session here.
    const MOST: usize = 16_384;
    let took_one = |_: &usize| recv(end.as_raw_fd(), &mut [0], MsgFlags::MSG_DONTWAIT) == Ok(1);
    (0..MOST).take_while(took_one).for_each(drop);
}
