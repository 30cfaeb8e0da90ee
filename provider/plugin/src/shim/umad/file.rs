//! What this process knows of its open umad files.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::{Arc, Mutex, OnceLock};

use nix::errno::Errno;
use uhca_control::umad::{FileId, Header, MAX_AGENTS, Registration, Transaction};
use uhca_wire::mad::Mad;

use super::pending::Pending;
use crate::client::{Hold, Session};
use crate::process::fork::{Global, lock};

/// The holds are kept apart from the files: the session's own thread may be the last to drop a
/// file, and must not drop a hold.
static HOLDS: Global<BTreeMap<RawFd, Hold>> = Global::new(BTreeMap::new());

static FILES: Global<BTreeMap<RawFd, Arc<File>>> = Global::new(BTreeMap::new());

pub struct File {
    pub(super) id: FileId,
    pub(super) port: u8,
    /// The socket's device and inode.
    identity: (u64, u64),
    pub(super) state: Mutex<State>,
    /// The session takes this lock under its own, so whoever holds this must not call the session.
    pub(super) agent_table: Mutex<AgentTable>,
    /// The session that takes the file over to the next daemon.
    pub(super) session: OnceLock<Arc<Session>>,
    pub(super) reader: Mutex<Reader>,
    /// Keeps the chunks of a message together. Whoever holds this must not call the session either.
    pub(super) writer: Mutex<()>,
}

#[derive(Default)]
pub(super) struct State {
    pub has_pkey_index: bool,
    /// The header's size is settled by the first agent.
    pub has_had_agent: bool,
}

/// A copy of the daemon's state for the file. It is enough to refuse a write without asking the
/// daemon, and to tell the next daemon of the file.
#[derive(Default)]
pub(super) struct AgentTable {
    pub agents: [Option<Registration>; MAX_AGENTS],
    /// The requests whose outcome has not been read. Only these can still be in flight.
    pub unanswered: BTreeMap<Transaction, Pending>,
}

/// The first datagram of a message.
pub(super) struct Start {
    pub header: Header,
    pub mad: Mad,
    pub len: usize,
}

#[derive(Default)]
pub(super) struct Reader {
    /// A long message for which the buffer was too small. Its chunks are still in the socket.
    pub held: Option<Start>,
    pub is_gone: bool,
}

impl File {
    pub(super) fn enter(socket: &impl AsFd, id: FileId, port: u8) -> Result<Arc<Self>, Errno> {
        let identity = identity(socket.as_fd())?;
        let file = Arc::new(Self {
            id,
            port,
            identity,
            state: Mutex::default(),
            agent_table: Mutex::default(),
            session: OnceLock::new(),
            reader: Mutex::default(),
            writer: Mutex::default(),
        });
        FILES.with(|files| files.insert(socket.as_fd().as_raw_fd(), file.clone()));
        Ok(file)
    }

    /// The file behind a descriptor, or behind the one that it is a duplicate of.
    pub fn behind(fd: BorrowedFd) -> Option<Arc<Self>> {
        FILES.with(|files| files.get(&fd.as_raw_fd()).cloned()).or_else(|| {
            let identity = identity(fd).ok()?;
            FILES.with(|files| {
                let file = files.values().find(|file| file.identity == identity)?.clone();
                files.insert(fd.as_raw_fd(), file.clone());
                Some(file)
            })
        })
    }

    /// Keeps the session until libibumad closes `fd`.
    pub(super) fn hold(fd: BorrowedFd, session: Hold) {
        HOLDS.with(|holds| holds.insert(fd.as_raw_fd(), session));
    }

    pub fn forget(fd: BorrowedFd) {
        FILES.with(|files| files.remove(&fd.as_raw_fd()));
        HOLDS.with(|holds| holds.remove(&fd.as_raw_fd()));
    }

    /// Checks a descriptor that has just been opened: the program may have closed a umad file of
    /// that number without libibumad.
    pub fn forget_if_stale(fd: BorrowedFd) {
        let known = FILES.with(|files| files.get(&fd.as_raw_fd()).map(|file| file.identity));
        if known.is_some_and(|known| identity(fd) != Ok(known)) {
            Self::forget(fd);
        }
    }

    /// The session, unless this is a fork of the process that has it.
    pub(super) fn own_session(&self) -> Option<&Arc<Session>> {
        self.session.get().filter(|session| !session.is_inherited())
    }

    pub(super) fn header_len(&self) -> usize {
        if lock(&self.state).has_pkey_index { Header::LEN } else { Header::OLD_LEN }
    }
}

pub(super) fn identity(fd: BorrowedFd) -> Result<(u64, u64), Errno> {
    crate::process::fork::identity(fd.as_raw_fd()).ok_or(Errno::EBADF)
}
