//! This process's connection to the daemon.

mod cm;
mod line;
mod standing;

use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use nix::errno::Errno;
use uhca_control::device::{DeviceInfo, LinkLayer};
use uhca_control::message::{Reply, Request};
use uhca_ipc::client::{Client, Error};
use uhca_ipc::location;

use self::line::Line;
use self::standing::Standing;
use crate::boundary::uncancellable;
use crate::fork::{Global, Origin, lock};
use crate::logging;

/// Kept for the life of the process, so that an on-demand daemon does not go away between the
/// listing of a device and its opening.
static CURRENT: Global<Option<Arc<Session>>> = Global::new(None);

pub struct Session {
    line: Mutex<Line>,
    dir: PathBuf,
    /// The HCA of the fabric that it is on.
    node: Option<String>,
    origin: Origin,
}

impl Session {
    /// The connection to the daemon that the environment names. It is made on first use, and again
    /// in a forked child and after the daemon has gone with no successor.
    pub fn current() -> Result<Arc<Self>, Error> {
        uncancellable(|| {
            let dir = location::provider_dir().ok_or(Error::NoDaemon)?;
            let node = location::node();
            loop {
                let known = CURRENT.with(|current| current.clone());
                if let Some(session) = known.as_ref().filter(|session| session.serves(&dir, &node))
                {
                    return Ok(session.clone());
                }
                let mut client = Client::connect(&dir)?;
                node.as_deref().map(|node| client.use_node(node)).transpose()?;
                let session = Arc::new(Self {
                    line: Mutex::new(Line::new(client)),
                    dir: dir.clone(),
                    node: node.clone(),
                    origin: Origin::here(),
                });
                // Of two threads that connect at once, the second takes the first one's session.
                let first = CURRENT.with(|current| {
                    let first =
                        current.as_ref().map(Arc::as_ptr) == known.as_ref().map(Arc::as_ptr);
                    first.then(|| current.replace(session.clone()))
                });
                if first.is_some() {
                    return Ok(session);
                }
            }
        })
    }

    fn serves(&self, dir: &Path, node: &Option<String>) -> bool {
        !self.is_inherited()
            && self.dir == dir
            && self.node == *node
            && self.mend(&mut lock(&self.line))
    }

    /// Whether this is the parent's session, seen from a forked child.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.origin.is_inherited()
    }

    /// The daemon's runtime directory.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// Sends a request and waits for its reply. An inherited session sends nothing, and fails.
    pub fn call(
        &self,
        request: &Request,
        fds: &[BorrowedFd],
    ) -> Result<(Reply, Vec<OwnedFd>), Error> {
        self.on_line(|line| line.client.call(request, fds))
    }

    /// As [`Self::call`], for what a restarted daemon must be asked again. `keep` notes that.
    pub fn call_and_keep<T>(
        self: &Arc<Self>,
        request: &Request,
        fds: &[BorrowedFd],
        keep: impl FnOnce(&mut Standing, Reply, Vec<OwnedFd>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.on_line(|line| {
            self.keep_watch(line)?;
            let (reply, fds) = line.client.call(request, fds)?;
            keep(&mut line.standing, reply, fds)
        })
    }

    /// Ends something that was kept, whether or not a daemon is there to be told.
    pub fn give_up(&self, request: &Request, forget: impl FnOnce(&mut Standing)) {
        let _ = self.on_line(|line| {
            forget(&mut line.standing);
            line.client.call(request, &[])
        });
    }

    fn on_line<T>(&self, action: impl FnOnce(&mut Line) -> Result<T, Error>) -> Result<T, Error> {
        if self.is_inherited() {
            let reason = "a forked child cannot use its parent's context; open the device again";
            return Err(Error::Refused { errno: libc::EIO, reason: reason.into() });
        }
        uncancellable(|| {
            let mut line = lock(&self.line);
            self.mend(&mut line);
            action(&mut line)
        })
    }

    /// The HCA that the session is on, and then all of the daemon's devices on netdevs.
    pub fn devices(&self) -> Result<Vec<DeviceInfo>, Error> {
        let Reply::Devices(mut devices) = self.call(&Request::ListDevices, &[])?.0 else {
            return Err(Error::Unexpected);
        };
        devices.retain(|device| device.link_layer == LinkLayer::Ethernet);
        // Asked each time, since the fabric may have been unloaded, or loaded anew.
        match self.node.as_ref().map(|node| self.on_line(|line| line.client.use_node(node))) {
            Some(Ok(hca)) => devices.insert(0, hca),
            Some(Err(Error::Refused { reason, .. })) => log::warn!("{reason}"),
            Some(Err(error)) => return Err(error),
            None => {}
        }
        Ok(devices)
    }
}

/// Tells the user of an error that keeps devices from being used, and gives its number. That no
/// daemon runs is no such error.
pub fn report(error: Error) -> Errno {
    match error {
        Error::NoDaemon => log::debug!("{error}"),
        _ => logging::complain(format_args!("{error}")),
    }
    Errno::from_raw(error.errno())
}
