//! This process's connection to the daemon.

mod attachment;
mod cm;
mod connection;
pub mod events;
mod hold;
mod notices;
mod replay;
mod spare_fds;
mod xrc;

use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};

use nix::errno::Errno;
use uhca_control::fabric::{Placed, Placement};
use uhca_control::message::{Reply, Request};
use uhca_ipc::client::{Client, Error};
use uhca_pages::device::DeviceInfo;
use uhca_pages::directory::{Block, EndpointId};

pub use self::attachment::Attachment;
use self::connection::Connection;
pub use self::hold::Hold;
use self::notices::{NoticeThread, Subscribers};
pub use self::notices::{Subscriber, is_shortage};
pub use self::replay::Renewable;
use self::replay::Replay;
use crate::process::boundary::uncancellable;
use crate::process::fork::{self, Origin, lock};
use crate::process::logging;

pub struct Session {
    connection: Mutex<Connection>,
    dir: PathBuf,
    /// The HCAs of the fabric that the process runs on.
    placement: Option<Placement>,
    origin: Origin,
    subscribers: Arc<Subscribers>,
    notice_thread: Mutex<Option<NoticeThread>>,
}

impl Session {
    fn connect(dir: PathBuf, placement: Option<Placement>) -> Result<Self, Error> {
        let mut client = Client::connect(&dir)?;
        placement.as_ref().map(|it| client.place(it)).transpose()?;
        let connection = Mutex::new(Connection::new(client));
        Ok(Self {
            connection,
            dir,
            placement,
            origin: Origin::here(),
            subscribers: Arc::default(),
            notice_thread: Mutex::default(),
        })
    }

    fn serves(&self, dir: &Path, placement: &Option<Placement>) -> bool {
        self.dir == dir
            && self.placement == *placement
            && self.own_connection().is_some_and(|mut it| self.reconnect(&mut it))
    }

    /// The connection, unless it is the parent's or the program has closed its socket.
    fn own_connection(&self) -> Option<MutexGuard<'_, Connection>> {
        let connection = (!self.is_inherited()).then(|| lock(&self.connection))?;
        if !connection.is_intact() {
            log::warn!("the program has closed the library's descriptors; its objects are lost");
            fork::disown_all();
            return None;
        }
        Some(connection)
    }

    /// Gives the session's subscriber of this type, which `make` makes at the first call. `make`
    /// must not use the session.
    pub fn subscriber<T: Subscriber>(&self, make: impl FnOnce() -> T) -> Result<Arc<T>, Errno> {
        if self.is_inherited() {
            return Err(Errno::EIO);
        }
        Ok(self.subscribers.get_or_add(make))
    }

    /// Attaches the process at the first call. From then on, the subscribers hear notices.
    pub fn attach(self: &Arc<Self>) -> Result<Arc<Attachment>, Error> {
        self.with_connection(|connection| {
            if let Some(attachment) = &connection.replay.attachment {
                return Ok(attachment.clone());
            }
            self.watch_for_restart(connection)?;
            let thread = NoticeThread::spawn(self.subscribers.clone())?;
            let attachment = Arc::new(Attachment::new(&mut connection.client)?);
            connection.replay.attachment = Some(attachment.clone());
            thread.start(attachment.clone());
            *lock(&self.notice_thread) = Some(thread);
            Ok(attachment)
        })
    }

    /// Ends the threads that use the session, so that it goes with the caller's reference.
    fn end(self: &Arc<Self>) {
        if self.own_connection().is_none() {
            return fork::abandon(self.clone());
        }
        let notice_thread = lock(&self.notice_thread).take();
        drop(notice_thread);
        self.subscribers.end();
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
        self.with_connection(|connection| connection.client.call(request, fds))
    }

    /// As [`Self::call`], for what a restarted daemon must be asked again. `keep` notes that.
    pub fn call_and_keep<T>(
        self: &Arc<Self>,
        request: &Request,
        fds: &[BorrowedFd],
        keep: impl FnOnce(&mut Replay, Reply, Vec<OwnedFd>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.with_connection(|connection| {
            self.watch_for_restart(connection)?;
            let (reply, fds) = connection.client.call(request, fds)?;
            keep(&mut connection.replay, reply, fds)
        })
    }

    pub fn allocate_block(self: &Arc<Self>, endpoint: EndpointId) -> Result<Block, Error> {
        self.call_and_keep(&Request::AllocateBlock { endpoint }, &[], |replay, reply, _| {
            let Reply::Block(block) = reply else { return Err(Error::Unexpected) };
            replay.blocks.push((endpoint, block));
            Ok(block)
        })
    }

    /// Undoes a [`Self::call_and_keep`], whether or not a daemon is there to be told.
    pub fn give_up(&self, request: &Request, forget: impl FnOnce(&mut Replay)) {
        let _ = self.with_connection(|connection| {
            forget(&mut connection.replay);
            connection.client.call(request, &[])
        });
    }

    fn with_connection<T>(
        &self,
        action: impl FnOnce(&mut Connection) -> Result<T, Error>,
    ) -> Result<T, Error> {
        uncancellable(|| {
            let Some(mut connection) = self.own_connection() else {
                let reason =
                    "the object is the parent's, or the program has closed its descriptors";
                return Err(Error::Refused { errno: libc::EIO, reason: reason.into() });
            };
            self.reconnect(&mut connection);
            action(&mut connection)
        })
    }

    /// The HCAs that the session is on. The daemon is asked each time, since the fabric may have
    /// been unloaded, or loaded anew.
    pub fn hcas(&self) -> Result<Option<Placed>, Error> {
        let place = |it| self.with_connection(|connection| connection.client.place(it));
        self.placement.as_ref().map(place).transpose()
    }

    /// The HCAs that the session is on, and then all devices that are not of the fabric.
    pub fn devices(&self) -> Result<Vec<DeviceInfo>, Error> {
        let Reply::Devices(mut devices) = self.call(&Request::ListDevices, &[])?.0 else {
            return Err(Error::Unexpected);
        };
        devices.retain(|device| !device.is_of_fabric());
        match self.hcas() {
            Ok(Some(hcas)) => drop(devices.splice(..0, hcas.devices)),
            Ok(None) => {}
            Err(Error::Refused { reason, .. }) => log::warn!("{reason}"),
            Err(error) => return Err(error),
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
