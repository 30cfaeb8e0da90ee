//! The process that takes the place of a daemon that has died.
//!
//! It is a child of the daemon, so it has the same user, namespaces, arguments and log, whoever
//! started that. The daemon tells it, by one byte for each change, whether anybody would miss it.

use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use nix::unistd::getppid;
use uhca_ipc::location::STATE;

use crate::os::watch::{Wake, Watched, Watcher};

/// Leaves time for whoever has ended the daemon on purpose to remove its state, or to start another.
const PAUSE: Duration = Duration::from_millis(100);
/// The daemon's lock is free once its last thread has gone, which a dump of its core can delay.
const LONGEST_DEATH: Duration = Duration::from_secs(5);
/// A daemon that dies so many times in a row, each within so long of its start, stays dead.
const MAX_RESTARTS: u32 = 10;
const SHORT_LIFE: Duration = Duration::from_secs(5);
/// How soon a standby that has itself died is replaced.
const RESPAWN: Duration = Duration::from_secs(1);

/// The daemon's side.
pub struct Standby {
    command: Command,
    running: Option<(Child, Watched<UnixStream>)>,
    /// Whether the standby was last told that the daemon would be missed.
    is_armed: bool,
    not_before: Instant,
}

impl Standby {
    /// The program of `command` must call [`stand_by`].
    pub fn new(command: Command) -> Self {
        Self { command, running: None, is_armed: false, not_before: Instant::now() }
    }

    /// Makes sure that there is a standby, and tells it whether the daemon would be missed.
    pub fn update(&mut self, is_needed: bool, watcher: &Watcher) {
        if self.running.is_none() && self.not_before <= Instant::now() {
            self.not_before = Instant::now() + RESPAWN;
            if let Err(error) = self.spawn(watcher) {
                tracing::warn!("nothing will restart this daemon if it dies: {error}");
                self.not_before += 60 * RESPAWN;
            }
        }
        if let Some((_, socket)) = self.running.as_mut().filter(|_| is_needed != self.is_armed)
            && socket.write_all(&[is_needed.into()]).is_ok()
        {
            self.is_armed = is_needed;
        }
    }

    fn spawn(&mut self, watcher: &Watcher) -> io::Result<()> {
        let (near, far) = UnixStream::pair()?;
        near.set_nonblocking(true)?;
        let near = watcher.watch(near, Wake::StandbyEnded)?;
        let child = self.command.stdin(OwnedFd::from(far)).spawn();
        // The command would keep its end of the socket open.
        self.command.stdin(std::process::Stdio::null());
        self.running = Some((child?, near));
        self.is_armed = false;
        Ok(())
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.running.is_none().then_some(self.not_before)
    }

    /// Ends the standby, if it has not ended by itself.
    pub fn dismiss(&mut self) {
        if let Some((mut child, _)) = self.running.take() {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}

/// The standby's side. Waits for the end of the daemon in `dir`, which is itself number `restarts`
/// in a row of short lives. Gives the number of the next, if there is to be one.
pub fn stand_by(dir: &Path, restarts: u32) -> Option<u32> {
    let daemon = getppid();
    let started = Instant::now();
    let last_word = io::stdin().lock().bytes().map_while(Result::ok).last();
    last_word.filter(|&is_needed| is_needed != 0)?;
    let restarts = if started.elapsed() < SHORT_LIFE { restarts + 1 } else { 1 };
    if restarts > MAX_RESTARTS {
        tracing::error!(
            "the daemon has died {restarts} times in a row, and is not restarted again"
        );
        return None;
    }
    let give_up_at = Instant::now() + LONGEST_DEATH;
    std::thread::sleep(PAUSE);
    while getppid() == daemon && Instant::now() < give_up_at {
        std::thread::sleep(PAUSE / 10);
    }
    if !dir.join(STATE).exists() {
        return None;
    }
    tracing::warn!("the daemon has died, and process {} takes its place", std::process::id());
    Some(restarts)
}
