//! An endpoint's line to the daemon.

use std::collections::HashMap;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use uhca_control::directory::{Directory, EndpointId};
use uhca_control::message::{GroupSender, Member, Peer, Reply, Request};
use uhca_hal::shm::Broker;
use uhca_hal::switch::Locator;
use uhca_ipc::client::Error;
use uhca_ipc::shared::Page;
use uhca_wire::Gid;

use crate::session::Session;

/// How many answers about addresses are remembered.
const REMEMBERED: usize = 4096;

#[derive(Clone)]
pub struct Daemon {
    pub session: Arc<Session>,
    pub directory: Arc<Page>,
    pub endpoint: EndpointId,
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
    let is_busy = matches!(error, Error::Refused { .. }) && error.errno() == libc::EAGAIN;
    io::Error::new(if is_busy { io::ErrorKind::WouldBlock } else { io::ErrorKind::Other }, error)
}

impl Broker for Daemon {
    fn offer(&self, to: EndpointId, link: [BorrowedFd; 2]) -> io::Result<Peer> {
        match self.call(&Request::Link { from: self.endpoint, to }, &link) {
            Ok((Reply::Peer(peer), _)) => Ok(peer),
            other => Err(failure(other)),
        }
    }

    fn members(&self, group: Gid, sender: Option<GroupSender>) -> io::Result<Vec<Member>> {
        match self.call(&Request::ListMembers { group: group.0, sender }, &[]) {
            Ok((Reply::Members(members), _)) => Ok(members),
            other => Err(failure(other)),
        }
    }
}
