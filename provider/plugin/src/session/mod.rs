//! This process's connection to the daemon.

mod cm;
mod hold;
mod line;
mod standing;

use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};

use nix::errno::Errno;
use uhca_control::device::{DeviceInfo, LinkLayer};
use uhca_control::message::{Reply, Request};
use uhca_ipc::client::{Client, Error};

pub use self::hold::Hold;
use self::line::Line;
pub use self::standing::Attachment;
use self::standing::Standing;
use crate::boundary::uncancellable;
use crate::fork::{self, Origin, lock};
use crate::logging;

pub struct Session {
    line: Mutex<Line>,
    dir: PathBuf,
    /// The HCA of the fabric that it is on.
    node: Option<String>,
    origin: Origin,
    /// What is to be done when the last hold goes.
    on_end: Mutex<Option<Box<dyn FnOnce() + Send>>>,
}

impl Session {
    fn connect(dir: PathBuf, node: Option<String>) -> Result<Self, Error> {
        let mut client = Client::connect(&dir)?;
        node.as_deref().map(|node| client.use_node(node)).transpose()?;
        let line = Mutex::new(Line::new(client));
        Ok(Self { line, dir, node, origin: Origin::here(), on_end: Mutex::default() })
    }

    fn serves(&self, dir: &Path, node: &Option<String>) -> bool {
        self.dir == dir
            && self.node == *node
            && self.own_line().is_some_and(|mut it| self.mend(&mut it))
    }

    /// The line, unless it is the parent's or the program has closed its socket.
    fn own_line(&self) -> Option<MutexGuard<'_, Line>> {
        let line = (!self.is_inherited()).then(|| lock(&self.line))?;
        if !line.is_intact() {
            log::warn!("the program has closed the library's descriptors; its objects are lost");
            fork::disown_all();
            return None;
        }
        Some(line)
    }

    pub fn set_on_end(&self, action: impl FnOnce() + Send + 'static) {
        *lock(&self.on_end) = Some(Box::new(action));
    }

    /// Ends the threads that use the session, so that it goes with the caller's reference.
    fn end(self: &Arc<Self>) {
        if self.own_line().is_none() {
            return fork::abandon(self.clone());
        }
        let action = lock(&self.on_end).take();
        if let Some(action) = action {
            action();
        }
        self.end_watch();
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
        uncancellable(|| {
            let Some(mut line) = self.own_line() else {
                let reason =
                    "the object is the parent's, or the program has closed its descriptors";
                return Err(Error::Refused { errno: libc::EIO, reason: reason.into() });
            };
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
