//! Carries umad and issm files over to the next daemon.
//!
//! The process holds a copy of the daemon's end of each socket. So the program's end never hangs up,
//! and stays the same file under whatever numbers and in whatever `poll` it is.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd};
use std::sync::{Arc, MutexGuard, TryLockError, Weak};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{MsgFlags, Shutdown, recv, send, shutdown};
use uhca_control::message::Request;
use uhca_control::umad::{FileId, SavedFile, SavedFileKind, UmadRequest};
use uhca_ipc::client::{Client, Error};

use super::File;
use super::file::identity;
use super::pending::Pending;
use crate::client::{Hold, Renewable, Session};
use crate::process::fork::lock;

struct Kept {
    id: FileId,
    node: String,
    port: u8,
    /// `None` for an issm file.
    file: Option<Weak<File>>,
    end: OwnedFd,
    identity: (u64, u64),
}

/// Umad files come first, so that a manager returns with its agents.
#[derive(Default)]
struct KeptFiles(Vec<Kept>);

/// Has the session keep a file that has just been opened.
pub(super) fn keep(
    id: FileId,
    node: String,
    port: u8,
    file: Option<&Arc<File>>,
) -> Result<Hold, Error> {
    let session = Session::current()?;
    let request = Request::Umad(UmadRequest::Keep { file: id });
    session.call_and_keep(&request, &[], |replay, _, mut fds| {
        let end = fds.pop().ok_or(Error::Unexpected)?;
        let all = replay.entry::<KeptFiles>();
        let identity = identity(end.as_fd())?;
        let file = file.map(Arc::downgrade);
        all.prune();
        all.0.push(Kept { id, node, port, file, end, identity });
        all.0.sort_by_key(|kept| kept.file.is_none());
        Ok(())
    })?;
    if let Some(file) = file {
        let _ = file.session.set(Arc::clone(&session));
    }
    Ok(session)
}

impl KeptFiles {
    /// Forgets the files that have been closed, or have ended with their fabric.
    fn prune(&mut self) {
        // The program has closed files that are not its own, and the number may be another's now.
        let foreign = self.0.extract_if(.., |it| identity(it.end.as_fd()) != Ok(it.identity));
        for kept in foreign {
            let _ = kept.end.into_raw_fd();
        }
        self.0.retain(|kept| {
            poll(&mut [PollFd::new(kept.end.as_fd(), PollFlags::empty())], PollTimeout::ZERO)
                != Ok(1)
        });
    }
}

impl Renewable for KeptFiles {
    /// While there is no daemon, all that is written is lost, and requests time out.
    fn run_without_daemon(&mut self) {
        self.prune();
        for kept in &self.0 {
            let Some(file) = kept.file.as_ref().and_then(Weak::upgrade) else { continue };
            discard_written(kept.end.as_fd());
            let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
            let mut agent_table = lock(&file.agent_table);
            let is_due = |it: &&mut Pending| !it.has_ended && it.time_left().is_zero();
            for pending in agent_table.unanswered.values_mut().filter(is_due) {
                pending.has_ended = send(kept.end.as_raw_fd(), &pending.record, flags).is_ok();
            }
        }
    }

    fn renew(&mut self, client: &mut Client) -> Result<(), Error> {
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

    fn end(&mut self) {
        self.prune();
        for kept in self.0.drain(..) {
            kept.end();
        }
    }
}

impl Kept {
    fn end(&self) {
        let _ = shutdown(self.end.as_raw_fd(), Shutdown::Both);
    }

    fn renew(&self, client: &mut Client) -> Result<(), Error> {
        let file = self.file.as_ref().and_then(Weak::upgrade);
        let _turn = file.as_ref().map(|file| stop_writers(file, self.end.as_fd()));
        let agent_table = file.as_ref().map(|file| lock(&file.agent_table));
        let kind = match self.file {
            None => SavedFileKind::Issm,
            Some(_) => SavedFileKind::Umad {
                agents: agent_table.iter().flat_map(|it| it.agents).collect(),
            },
        };
        let saved = SavedFile { node: self.node.clone(), port: self.port, kind };
        let reopen = UmadRequest::Reopen { file: self.id, saved };
        client.call(&Request::Umad(reopen), &[self.end.as_fd()])?;
        for pending in
            agent_table.iter().flat_map(|it| it.unanswered.values()).filter(|it| !it.has_ended)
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
    for _ in 0..MOST {
        if recv(end.as_raw_fd(), &mut [0], MsgFlags::MSG_DONTWAIT) != Ok(1) {
            break;
        }
    }
}
