//! An endpoint's line to the daemon.

use std::collections::HashMap;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use uhca_control::directory::{Directory, EndpointId};
use uhca_control::message::{GroupSender, Member, Reply, Request};
use uhca_hal::shm::{Broker, Link};
use uhca_hal::switch::Locator;
use uhca_ipc::client::Error;
use uhca_ipc::shared::Page;
use uhca_wire::Gid;

use super::doorbells::Doorbells;
use super::reserve::Reserve;
use crate::session::Session;

/// How many answers about addresses are remembered.
const REMEMBERED: usize = 4096;

#[derive(Clone)]
pub struct Daemon {
    pub session: Arc<Session>,
    pub directory: Arc<Page>,
    pub endpoint: EndpointId,
    pub doorbells: Arc<Doorbells>,
    pub reserve: Arc<Reserve>,
}

impl Daemon {
    pub fn call(
        &self,
        request: &Request,
        fds: &[BorrowedFd],
    ) -> Result<(Reply, Vec<OwnedFd>), Error> {
        self.session.call(request, fds)
    }

    pub fn directory(&self) -> Directory<'_> {
        Directory(&self.directory)
    }

    /// Asks about each address once, until the directory's generation changes.
    pub fn locator(self) -> Locator {
        let (mut generation, mut known) = (0, HashMap::new());
        Box::new(move |gid: Gid| {
            let now = self.directory().generation();
            if std::mem::replace(&mut generation, now) != now || known.len() == REMEMBERED {
                known.clear();
            }
            let ask = || {
                matches!(
                    self.call(&Request::Locate { gid: gid.0 }, &[]),
                    Ok((Reply::Local(true), _))
                )
            };
            *known.entry(gid).or_insert_with(ask)
        })
    }
}

fn failure<T>(answer: Result<T, Error>) -> io::Error {
    let error = answer.err().unwrap_or(Error::Unexpected);
    let kind = match error {
        Error::Refused { errno: libc::ENOENT, .. } => io::ErrorKind::NotFound,
        _ => io::ErrorKind::Other,
    };
    io::Error::new(kind, error)
}

impl Broker for Daemon {
    fn connect(&self, to: EndpointId) -> io::Result<Link> {
        let offer = |memory: BorrowedFd| match self
            .call(&Request::Link { from: self.endpoint, to }, &[memory])
        {
            Ok((Reply::Peer(peer), mut fds)) if fds.len() == 1 => {
                if !peer.same_user {
                    self.doorbells.expect_other_user();
                }
                Ok((peer, fds.remove(0)))
            }
            other => Err(failure(other)),
        };
        // Only the peer's own absence or fault may cost a request its retries. A full socket, a
        // resource limit and a daemon that restarts all pass.
        self.reserve.lend(|| Link::create(offer)).map_err(|error| match error.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::InvalidData => error,
            _ => {
                log::debug!("a link has to wait: {error}");
                self.doorbells.retry_soon();
                io::ErrorKind::WouldBlock.into()
            }
        })
    }

    fn members(&self, group: Gid, sender: Option<GroupSender>) -> io::Result<Vec<Member>> {
        match self.call(&Request::ListMembers { group: group.0, sender }, &[]) {
            Ok((Reply::Members(members), _)) => Ok(members),
            other => Err(failure(other)),
        }
    }
}
