//! The process outside the sandbox and its init, which carry signals in and the status out.
//!
//! Both stay in the caller's process group, as the command does, so a terminal treats the command
//! as it would without them. Over a socket go the numbers of signals one way, and a wait status
//! the other.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::prctl;
use nix::sys::signal::Signal::{
    self, SIGABRT, SIGALRM, SIGCHLD, SIGCONT, SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGTERM, SIGTTOU,
    SIGUSR1, SIGUSR2, SIGWINCH,
};
use nix::sys::signal::{SigHandler, SigSet, SigmaskHow, kill, killpg, raise};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{ForkResult, Pid, getpgid, getpgrp, tcgetpgrp, tcsetpgrp};
use rustix::process::WaitOptions;

const PASSED_ON: [Signal; 10] =
    [SIGHUP, SIGINT, SIGQUIT, SIGABRT, SIGUSR1, SIGUSR2, SIGALRM, SIGTERM, SIGCONT, SIGWINCH];
/// A signal that reaches both processes within this time was sent to their group.
const SAME_SIGNAL: Duration = Duration::from_secs(1);

pub enum Side {
    Outside(Outside),
    Init(Init),
}

pub struct Outside {
    init: Pid,
    socket: UnixStream,
    /// The terminal, if this process's group had it at the start.
    terminal: Option<File>,
}

pub struct Init {
    socket: UnixStream,
    callers_mask: SigSet,
    callers_sigchld: SigHandler,
}

/// Returns in both processes.
pub fn fork_init() -> Result<Side> {
    let (outer, inner) = UnixStream::pair()?;
    let terminal = File::open("/dev/tty").ok().filter(|it| tcgetpgrp(it) == Ok(getpgrp()));
    // A process that ignores SIGCHLD gets no status.
    let callers_sigchld = set_disposition(SIGCHLD, SigHandler::SigDfl)?;
    let callers_mask = watched().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    if let Some(init) = fork()? {
        return Ok(Side::Outside(Outside { init, socket: outer, terminal }));
    }
    // If the parent has died already, the socket tells.
    prctl::set_pdeathsig(SIGKILL)?;
    prctl::set_name(c"uhca-init")?;
    // The daemon inherits this mask. An init gets no signal that it neither blocks nor handles.
    callers_mask.thread_set_mask()?;
    Ok(Side::Init(Init { socket: inner, callers_mask, callers_sigchld }))
}

impl Outside {
    /// Ends as the command did, once no process of the sandbox is left.
    pub fn wait(mut self) -> Result<ExitCode> {
        let signals = signal_fd()?;
        let of_init = loop {
            if let Some(status) = reap(self.init)? {
                break status;
            }
            await_input([&signals])?;
            for signal in take_signals(&signals)? {
                // An init that has ended is found above.
                let _ = self.socket.write_all(&[signal as u8]);
            }
        };
        self.take_terminal_back();
        // An init that could not start the command has said why, and sends nothing.
        let mut raw = [0; 4];
        let sent = self.socket.read_exact(&mut raw);
        Ok(end_as(sent.map_or(of_init, |()| ExitStatus::from_raw(i32::from_ne_bytes(raw)))))
    }

    /// A shell in the sandbox cannot hand the terminal back to a group that it cannot see.
    fn take_terminal_back(&self) {
        let Some(terminal) = &self.terminal else { return };
        if tcgetpgrp(terminal).is_ok_and(|group| killpg(group, None) == Err(Errno::ESRCH)) {
            let blocked = SigSet::from(SIGTTOU).thread_block();
            let _ = blocked.and_then(|()| tcsetpgrp(terminal, getpgrp()));
        }
    }
}

impl Init {
    /// Returns in init when the command has ended, and in the command's process if it cannot start.
    pub fn run(mut self, become_command: impl FnOnce() -> Result<()>) -> Result<ExitCode> {
        scatter_pids();
        watched().thread_block()?;
        let Some(command) = fork()? else {
            set_disposition(SIGCHLD, self.callers_sigchld)?;
            self.callers_mask.thread_set_mask()?;
            return become_command().map(|()| ExitCode::SUCCESS);
        };
        let signals = signal_fd()?;
        let mut received = HashMap::new();
        loop {
            if let Some(status) = reap(command)? {
                let _ = self.socket.write_all(&status.into_raw().to_ne_bytes());
                return Ok(ExitCode::SUCCESS);
            }
            let [_, has_message] = await_input([&signals, &self.socket])?;
            received.extend(take_signals(&signals)?.into_iter().map(|it| (it, Instant::now())));
            if has_message {
                let mut number = [0];
                if self.socket.read_exact(&mut number).is_err() {
                    return Ok(ExitCode::FAILURE);
                }
                let signal = Signal::try_from(i32::from(number[0]))?;
                let was_for_group =
                    received.remove(&signal).is_some_and(|time| time.elapsed() < SAME_SIGNAL);
                let has_it = was_for_group && getpgid(Some(command)) == Ok(getpgrp());
                if !has_it {
                    let _ = kill(command, signal);
                }
            }
        }
    }
}

/// Programs such as mpirun name files in /tmp after their pid, and sandboxes share /tmp. A kernel
/// without CONFIG_CHECKPOINT_RESTORE counts from 1 in each.
fn scatter_pids() {
    let most = fs::read_to_string("/proc/sys/kernel/pid_max");
    if let Some(most) = most.ok().and_then(|text| text.trim().parse().ok()) {
        let _ = fs::write("/proc/sys/kernel/ns_last_pid", fastrand::u32(1..most).to_string());
    }
}

fn watched() -> SigSet {
    PASSED_ON.into_iter().chain([SIGCHLD]).collect()
}

fn signal_fd() -> nix::Result<SignalFd> {
    SignalFd::with_flags(&watched(), SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)
}

/// Returns the pending signals that are to be passed on.
fn take_signals(signals: &SignalFd) -> Result<Vec<Signal>> {
    let mut taken = Vec::new();
    while let Some(info) = signals.read_signal()? {
        taken.push(Signal::try_from(info.ssi_signo as i32)?);
    }
    taken.retain(|&signal| signal != SIGCHLD);
    Ok(taken)
}

/// Waits until one of the files can be read, and tells which can.
fn await_input<const N: usize>(files: [&dyn AsFd; N]) -> Result<[bool; N]> {
    let mut polled = files.map(|file| PollFd::new(file.as_fd(), PollFlags::POLLIN));
    match poll(&mut polled, PollTimeout::NONE) {
        Ok(_) | Err(Errno::EINTR) => Ok(polled.map(|it| it.any() == Some(true))),
        Err(errno) => Err(errno.into()),
    }
}

/// Reaps the children that have ended, as an init must, and gives the status of `wanted` if it has.
fn reap(wanted: Pid) -> Result<Option<ExitStatus>> {
    while let Some((pid, status)) = rustix::process::wait(WaitOptions::NOHANG)? {
        if pid.as_raw_nonzero().get() == wanted.as_raw() {
            return Ok(Some(ExitStatus::from_raw(status.as_raw())));
        }
    }
    Ok(None)
}

fn end_as(status: ExitStatus) -> ExitCode {
    let Some(number) = status.signal() else {
        return ExitCode::from(status.code().unwrap_or(1) as u8);
    };
    if let Ok(signal) = Signal::try_from(number) {
        // A second core would replace the command's.
        let _ = prctl::set_dumpable(false);
        let _ = set_disposition(signal, SigHandler::SigDfl);
        let _ = SigSet::from(signal).thread_unblock().and_then(|()| raise(signal));
    }
    ExitCode::from(128 + number as u8)
}

/// Gives the child's id in the parent, and `None` in the child.
#[allow(unsafe_code)]
fn fork() -> Result<Option<Pid>> {
    // SAFETY: `uhca run` starts no thread, so the child may do all that the parent may.
    match unsafe { nix::unistd::fork() }.context("cannot start a process in the sandbox")? {
        ForkResult::Parent { child } => Ok(Some(child)),
        ForkResult::Child => Ok(None),
    }
}

#[allow(unsafe_code)]
fn set_disposition(signal: Signal, handler: SigHandler) -> nix::Result<SigHandler> {
    // SAFETY: the handler is the default, or the one that this process had before.
    unsafe { nix::sys::signal::signal(signal, handler) }
}
