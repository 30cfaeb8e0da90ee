//! The command that runs beside a script.

use std::env;
use std::ffi::{CString, OsString};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStringExt;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::libc::SI_KERNEL;
use nix::poll::{PollFd, PollFlags, poll};
use nix::spawn::{PosixSpawnAttr, PosixSpawnFileActions, PosixSpawnFlags, posix_spawn};
use nix::sys::signal::Signal::{self, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use nix::sys::signal::{SigSet, SigmaskHow, kill, raise};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{Pid, getpid, getsid};

use crate::selection::Selection;

const PASSED_ON: [Signal; 6] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2];
/// How long a command has between SIGTERM and SIGKILL.
const GRACE: Duration = Duration::from_secs(5);
/// A process that inherits SIGCHLD as ignored never gets it, and has to look for itself.
const LOOK_MILLIS: u16 = 1000;

pub struct Child {
    pid: Pid,
    signals: SignalFd,
    ending: Option<Ending>,
}

#[derive(Clone, Copy)]
pub enum Ending {
    Exited(u8),
    Killed(Signal),
}

impl Child {
    /// Starts `uhca run`, which becomes the command.
    pub fn spawn(selection: &Selection, command: &[OsString]) -> Result<Self> {
        let words = c_strings(run_words(selection, command)?)?;
        let variables =
            env::vars_os().map(|(name, value)| [name, value].join(&OsString::from("=")));

        // Signals are blocked first so that none is lost. The standard library's spawn would hand
        // that mask to the command.
        let watched: SigSet = PASSED_ON.into_iter().chain([Signal::SIGCHLD]).collect();
        let mut attributes = PosixSpawnAttr::init()?;
        attributes.set_sigmask(&watched.thread_swap_mask(SigmaskHow::SIG_BLOCK)?)?;
        attributes.set_flags(PosixSpawnFlags::POSIX_SPAWN_SETSIGMASK)?;
        let signals =
            SignalFd::with_flags(&watched, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
        let actions = PosixSpawnFileActions::init()?;
        let pid = posix_spawn(&*words[0], &actions, &attributes, &words, &c_strings(variables)?)
            .context("cannot start the command")?;
        Ok(Self { pid, signals, ending: None })
    }

    /// Passes signals on, and tells whether it has ended. Call it when the descriptor is readable.
    pub fn attend(&mut self) -> Result<Option<Ending>> {
        if self.ending.is_some() {
            return Ok(self.ending);
        }
        while let Some(info) = self.signals.read_signal()? {
            let signal = Signal::try_from(info.ssi_signo as i32)?;
            // A terminal signals the whole group, but tells only a session's leader of a hangup.
            let has_it =
                info.ssi_code == SI_KERNEL && !(signal == SIGHUP && getsid(None) == Ok(getpid()));
            if PASSED_ON.contains(&signal) && !has_it {
                let _ = kill(self.pid, signal);
            }
        }
        let status = waitpid(self.pid, Some(WaitPidFlag::WNOHANG));
        // After a failure the process id may be another's, and must get no more signals.
        self.ending = match status {
            Ok(WaitStatus::Exited(_, code)) => Some(Ending::Exited(code as u8)),
            Ok(WaitStatus::Signaled(_, signal, _)) => Some(Ending::Killed(signal)),
            Ok(_) => None,
            Err(_) => Some(Ending::Exited(1)),
        };
        status.context("the command has ended, but its status is lost; is SIGCHLD ignored?")?;
        Ok(self.ending)
    }

    pub fn wait(&mut self) -> Result<Ending> {
        loop {
            match self.attend()? {
                Some(ending) => return Ok(ending),
                None => self.doze()?,
            }
        }
    }

    pub fn terminate(mut self) {
        for signal in [SIGTERM, Signal::SIGKILL] {
            if self.ending.is_none() {
                let _ = kill(self.pid, signal);
            }
            let end = Instant::now() + GRACE;
            while matches!(self.attend(), Ok(None)) && Instant::now() < end {
                let _ = self.doze();
            }
        }
    }

    fn doze(&self) -> Result<()> {
        match poll(&mut [PollFd::new(self.as_fd(), PollFlags::POLLIN)], LOOK_MILLIS) {
            Ok(_) | Err(Errno::EINTR) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }
}

impl AsFd for Child {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.signals.as_fd()
    }
}

impl Ending {
    /// Ends as the command did, since a shell stops its loop only for a child that died of SIGINT.
    /// Other signals give a shell's status, so that no second core is dumped.
    pub fn pass_on(self) -> ExitCode {
        match self {
            Self::Exited(code) => ExitCode::from(code),
            Self::Killed(signal) => {
                if matches!(signal, SIGHUP | SIGINT | SIGTERM) {
                    let _ = SigSet::from(signal).thread_unblock().and_then(|()| raise(signal));
                }
                ExitCode::from(128 + signal as u8)
            }
        }
    }
}

/// The command line of `uhca run` for this command.
pub fn run_words(selection: &Selection, command: &[OsString]) -> Result<Vec<OsString>> {
    let program = env::current_exe().context("cannot find uhca itself; mount /proc")?;
    let mut words: Vec<OsString> = vec![program.into(), "run".into()];
    words.extend(options(selection));
    words.push("--".into());
    words.extend_from_slice(command);
    Ok(words)
}

/// The options that make this selection.
pub fn options(selection: &Selection) -> Vec<OsString> {
    let mut words: Vec<OsString> = Vec::new();
    words.extend(selection.netdevs.iter().map(|netdev| format!("--netdev={netdev}").into()));
    words.extend(selection.nodes.iter().map(|node| format!("--node={node}").into()));
    words.extend(selection.host.iter().map(|host| format!("--host={host}").into()));
    words.extend(selection.wire.then(|| "--wire".into()));
    words.extend(selection.map_memory.then(|| "--map-memory".into()));
    words.extend(selection.fail_later.then(|| "--fail-later".into()));
    words.extend(selection.strict.then(|| "--strict".into()));
    words.extend(selection.failures.iter().map(|it| format!("--fail={it}").into()));
    words
}

fn c_strings(words: impl IntoIterator<Item = OsString>) -> Result<Vec<CString>> {
    words.into_iter().map(|word| Ok(CString::new(word.into_vec())?)).collect()
}
