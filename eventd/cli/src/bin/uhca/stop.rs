//! `uhca stop`.

use std::os::fd::AsFd;
use std::time::Instant;

use anyhow::{Result, anyhow, ensure};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{Signal, kill};
use uhca_control::admin::{AdminReply, AdminRequest};
use uhca_daemon::dependants::{Environment, processes};
use uhca_daemon::running_pid;
use uhca_ipc::client::Error;
use uhca_ipc::location::{FABRIC, HOLD_VAR, Location, STATE};

use crate::daemon::{DAEMON_TIMEOUT, Daemon, PAUSE, has_left, locate};
use crate::{environment, output};

/// How often it looks again who needs the daemon, because a client has come meanwhile.
const ATTEMPTS: usize = 5;

/// It is no error if there is no daemon.
pub fn execute(force: bool) -> Result<()> {
    let location = locate()?;
    if let Some(hold) = environment::own_hold().filter(|_| !force) {
        match give_up(hold, &location) {
            // A daemon of another release knows no holds.
            Err(error) if matches!(error.downcast_ref(), Some(Error::Mismatch(_))) => {}
            outcome => return outcome,
        }
    }
    end(&location)?;
    // A daemon that was killed, or ended by a signal, has left its state for the next.
    if location.check().is_ok() && running_pid(&location.dir).is_none() {
        for name in [FABRIC, STATE] {
            let _ = std::fs::remove_file(location.dir.join(name));
        }
    }
    Ok(())
}

fn end(location: &Location) -> Result<()> {
    match Daemon::connect(location) {
        Ok(Some(mut daemon)) => {
            match daemon.ask(AdminRequest::Stop) {
                Err(Error::Io(error)) if has_left(&error) => return Ok(()),
                result => result?,
            };
            await_end(&daemon)
        }
        // A daemon of another release, or one whose socket is gone, still heeds a signal.
        Ok(None) => terminate(location).unwrap_or(Ok(())),
        Err(error) if error.is::<Error>() => terminate(location).unwrap_or(Err(error)),
        Err(error) => Err(error),
    }
}

/// Gives `None` if no process holds the directory.
fn terminate(location: &Location) -> Option<Result<()>> {
    location.check().ok()?;
    let pid = running_pid(&location.dir)?;
    let sent = kill(pid, Signal::SIGTERM);
    let deadline = Instant::now() + DAEMON_TIMEOUT;
    while running_pid(&location.dir) == Some(pid) {
        if sent.is_err() || Instant::now() > deadline {
            return Some(Err(anyhow!("cannot stop the daemon; end process {pid} by hand")));
        }
        std::thread::sleep(PAUSE);
    }
    Some(Ok(()))
}

/// Gives up this job's hold, and ends the daemon if all that still uses it is of this job.
fn give_up(hold: u64, location: &Location) -> Result<()> {
    // With a state file and no daemon, other jobs may be waiting for the next.
    if Daemon::connect(location)?.is_none() && !location.dir.join(STATE).exists() {
        return Ok(());
    }
    let is_of_this_job =
        |it: &Environment| it.get(HOLD_VAR).and_then(environment::parse_hold) == Some(hold);
    for _ in 0..ATTEMPTS {
        let (mut daemon, reply) = Daemon::start_and_ask(AdminRequest::GiveUpHold { hold })?;
        let AdminReply::Users { is_on_demand, holds, pids, connections } = reply else {
            return Err(Error::Unexpected.into());
        };
        if !is_on_demand {
            output::note(
                "the daemon stays, since it was started by hand; `uhca stop --force` ends it",
            );
            return Ok(());
        }
        // A client that the daemon cannot see has the id 0.
        let is_others_client =
            |pid| pid == 0 || Environment::of(pid).is_some_and(|it| !is_of_this_job(&it));
        let is_others = |it: Environment| it.names(&location.dir) && !is_of_this_job(&it);
        if holds > 0
            || pids.into_iter().any(is_others_client)
            || processes().filter_map(Environment::of).any(is_others)
        {
            break;
        }
        match daemon.ask(AdminRequest::StopUnlessJoined { connections }) {
            Err(Error::Refused { errno, .. }) if errno == Errno::EAGAIN as i32 => {}
            Err(Error::Io(error)) if has_left(&error) => return Ok(()),
            result => return result.map_err(Into::into).and_then(|_| await_end(&daemon)),
        }
    }
    output::note("the daemon stays while other jobs need it; `uhca stop --force` ends it");
    Ok(())
}

fn await_end(daemon: &Daemon) -> Result<()> {
    let mut closed = [PollFd::new(daemon.client.as_fd(), PollFlags::POLLIN)];
    let ready = poll(&mut closed, PollTimeout::try_from(DAEMON_TIMEOUT)?)?;
    ensure!(ready > 0, "the daemon agreed to stop, but still runs");
    Ok(())
}
