//! A session's connection, which goes over to a restarted daemon.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{Shutdown, shutdown};
use uhca_control::message::{Reply, Request};
use uhca_control::restart::{Incarnation, RestartRequest};
use uhca_ipc::client::{Client, Error};
use uhca_ipc::location::STATE;

use super::Session;
use super::replay::Replay;
use crate::process::boundary;
use crate::process::fork::{Identity, identity, lock};
use crate::process::thread::Thread;

/// The wait between two looks for a new daemon, which doubles from the first to the second.
const PAUSES: [Duration; 2] = [Duration::from_millis(5), Duration::from_millis(50)];

/// How long a daemon may be away before its devices count as removed.
const ABSENCE: Duration = Duration::from_secs(5);

pub struct Connection {
    pub client: Client,
    pub replay: Replay,
    /// The daemon that holds the state in `replay`. This is `None` before there is such state, and
    /// after no daemon can take it over.
    daemon: Option<Incarnation>,
    identity: Option<Identity>,
    /// The thread that notices a restart.
    watch: Option<Thread>,
}

impl Connection {
    pub fn new(client: Client) -> Self {
        let identity = identity(client.as_fd().as_raw_fd());
        Self { client, replay: Replay::default(), daemon: None, identity, watch: None }
    }

    /// Whether the socket's number still stands for the socket.
    pub(super) fn is_intact(&self) -> bool {
        identity(self.client.as_fd().as_raw_fd()) == self.identity
    }

    pub(super) fn expects_daemon(&self) -> bool {
        self.daemon.is_some()
    }

    fn give_up(&mut self, reason: &str) {
        if self.daemon.take().is_some() {
            log::warn!("the devices are gone: {reason}");
            self.replay.end();
        }
    }

    pub(super) fn has_hung_up(&self) -> bool {
        wait_for_hang_up(self.client.as_fd(), PollTimeout::ZERO).is_some()
    }
}

fn wait_for_hang_up(socket: BorrowedFd, timeout: PollTimeout) -> Option<PollFlags> {
    let mut fds = [PollFd::new(socket, PollFlags::empty())];
    poll(&mut fds, timeout).ok().and(fds[0].revents()).filter(|flags| !flags.is_empty())
}

fn greet(client: &mut Client, last: Option<Incarnation>) -> Result<Incarnation, Error> {
    match client.call(&Request::Restart(RestartRequest::Greet { last }), &[])?.0 {
        Reply::Incarnation(incarnation) => Ok(incarnation),
        _ => Err(Error::Unexpected),
    }
}

impl Session {
    /// Whether a daemon is at the other end, after a look for a new one if need be.
    pub(super) fn reconnect(&self, connection: &mut Connection) -> bool {
        if !connection.has_hung_up() {
            return true;
        }
        let Some(last) = connection.daemon else { return false };
        // A daemon that is stopped for good takes its state with it.
        match self.dir.join(STATE).exists().then(|| self.rejoin(connection, last)) {
            Some(Ok(())) => log::info!("a new daemon has taken over"),
            None => connection.give_up("the daemon has been stopped"),
            Some(Err(
                error @ (Error::Refused { errno: libc::ESTALE, .. } | Error::Mismatch(_)),
            )) => connection.give_up(&error.to_string()),
            Some(Err(error)) => {
                log::debug!("no daemon has taken over yet: {error}");
                connection.replay.run_without_daemon();
            }
        }
        !connection.has_hung_up()
    }

    fn rejoin(&self, connection: &mut Connection, last: Incarnation) -> Result<(), Error> {
        let mut client = Client::connect(&self.dir)?;
        let daemon = greet(&mut client, Some(last))?;
        match self.placement.as_ref().map(|it| client.place(it)) {
            // Without the HCAs, their contexts end as those of any deleted device do.
            None | Some(Ok(_) | Err(Error::Refused { .. })) => {}
            Some(Err(error)) => return Err(error),
        }
        connection.replay.renew(&mut client)?;
        connection.identity = identity(client.as_fd().as_raw_fd());
        connection.client = client;
        connection.daemon = Some(daemon);
        Ok(())
    }

    /// Starts, once, the thread that notices a restart while the program makes no call.
    pub(super) fn watch_for_restart(
        self: &Arc<Self>,
        connection: &mut Connection,
    ) -> Result<(), Error> {
        if connection.daemon.is_none() {
            let daemon = greet(&mut connection.client, None)?;
            let session = self.clone();
            let watch = move || while boundary::guard(|| session.await_next_daemon()).is_ok() {};
            connection.watch = Some(Thread::spawn("uhca-session", watch)?);
            connection.daemon = Some(daemon);
        }
        Ok(())
    }

    pub(super) fn end_watch(&self) {
        let mut connection = lock(&self.connection);
        connection.daemon = None;
        // A forked child may hold the socket too, so closing it would not tell the daemon.
        let _ = shutdown(connection.client.as_fd().as_raw_fd(), Shutdown::Both);
        let watch = connection.watch.take();
        drop(connection);
        if let Some(watch) = watch {
            watch.wake();
            watch.join();
        }
    }

    /// Waits for the end of the daemon, and then for the next. Fails if none can come.
    fn await_next_daemon(&self) -> Result<(), Errno> {
        let connection = self
            .own_connection()
            .filter(|connection| connection.daemon.is_some())
            .ok_or(Errno::ENODEV)?;
        let socket = connection.client.as_fd().try_clone_to_owned();
        let known = connection.identity;
        drop(connection);
        let socket: OwnedFd = match socket.map_err(|error| boundary::errno_of(&error)) {
            Err(Errno::EMFILE | Errno::ENFILE) => {
                std::thread::park_timeout(PAUSES[1]);
                return Ok(());
            }
            socket => socket?,
        };
        wait_for_hang_up(socket.as_fd(), PollTimeout::NONE);
        if identity(socket.as_raw_fd()) != known {
            // The program has closed files that are not its own, and may reuse the number.
            std::mem::forget(socket);
            return Err(Errno::EBADF);
        }
        drop(socket);
        let mut pause = PAUSES[0];
        let give_up_at = Instant::now() + ABSENCE;
        loop {
            let mut connection = self.own_connection().ok_or(Errno::EBADF)?;
            if self.reconnect(&mut connection) {
                return Ok(());
            }
            if give_up_at <= Instant::now() {
                connection.give_up("no daemon has taken over");
            }
            connection.daemon.ok_or(Errno::ENODEV)?;
            drop(connection);
            std::thread::park_timeout(pause);
            pause = PAUSES[1].min(2 * pause);
        }
    }
}
