//! The processes that a run starts, down to those that leave their session or their parent.

use std::fs;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::prctl;
use nix::sys::signal::Signal::{self, SIGCHLD, SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGTERM};
use nix::sys::signal::{SigHandler, SigSet, kill, signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{Pid, getpid, setsid};
use rustix::process::WaitOptions;

use crate::output;

/// How long processes have to die of SIGKILL.
const DYING: Duration = Duration::from_secs(10);

/// Makes this process the parent of all orphans of its runs, so that it can find and end them.
pub struct Family {
    /// The children from before the first run: a daemon, or a job of the shell that became uhca.
    spared: Vec<Pid>,
    interruptions: SignalFd,
}

impl Family {
    #[allow(unsafe_code)]
    pub fn new() -> Result<Self> {
        // SAFETY: no handler is set. A process that ignores SIGCHLD gets no status.
        unsafe { signal(SIGCHLD, SigHandler::SigDfl) }?;
        prctl::set_child_subreaper(true)?;
        let watched = SigSet::from_iter([SIGHUP, SIGINT, SIGQUIT, SIGTERM]);
        watched.thread_block()?;
        let interruptions =
            SignalFd::with_flags(&watched, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
        Ok(Self { spared: children()?, interruptions })
    }

    /// The command gets a session of its own, so a script's `kill 0` does not reach the sweep.
    #[allow(unsafe_code)]
    pub fn spawn(&self, command: &mut Command) -> Result<Pid> {
        let detach = || Ok(setsid().and_then(|_| SigSet::empty().thread_set_mask())?);
        // SAFETY: both calls are allowed after a fork.
        let child = unsafe { command.pre_exec(detach) }.spawn();
        Ok(Pid::from_raw(child.context("cannot start the command")?.id() as i32))
    }

    pub fn interruption(&self) -> Result<Option<Signal>> {
        let info = self.interruptions.read_signal()?;
        Ok(info.map(|info| Signal::try_from(info.ssi_signo as i32)).transpose()?)
    }

    /// Gives each child that has ended since the last call.
    pub fn reap(&mut self) -> Vec<(Pid, ExitStatus)> {
        let mut ended = Vec::new();
        while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
            let pid = Pid::from_raw(pid.as_raw_nonzero().get());
            self.spared.retain(|it| *it != pid);
            ended.push((pid, ExitStatus::from_raw(status.as_raw())));
        }
        ended
    }

    /// Kills one generation after another. A child's id is no other process's until it is reaped.
    pub fn kill_all(&mut self) -> Result<()> {
        let start = Instant::now();
        loop {
            self.reap();
            let mut left = children()?;
            left.retain(|pid| !self.spared.contains(pid));
            if left.is_empty() {
                return Ok(());
            }
            if start.elapsed() > DYING {
                left.iter().for_each(|pid| output::note(format_args!("cannot end process {pid}")));
                self.spared.extend(left);
                return Ok(());
            }
            left.into_iter().for_each(|pid| _ = kill(pid, SIGKILL));
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

fn children() -> Result<Vec<Pid>> {
    let own = getpid().to_string();
    let child = |entry: fs::DirEntry| {
        let pid = entry.file_name().to_str()?.parse().ok()?;
        let stat = fs::read(entry.path().join("stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        // The state and the parent follow the name, which may hold anything.
        let parent = stat.rsplit(')').next()?.split_whitespace().nth(1)?;
        (parent == own).then(|| Pid::from_raw(pid))
    };
    let entries = fs::read_dir("/proc").context("cannot list processes; mount /proc")?;
    Ok(entries.flatten().filter_map(child).collect())
}
