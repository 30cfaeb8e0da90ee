//! Carries out steps on time.

use std::os::fd::{AsFd, AsRawFd};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::socket::{MsgFlags, Shutdown, recv, shutdown};
use uhca_control::admin::AdminRequest;
use uhca_control::event::EventKind;
use uhca_pages::device::PortState;

use super::child::Child;
use super::command_step::{CommandStep, Step};
use super::packets;
use crate::daemon::Daemon;
use crate::output;
use crate::wait::{self, Watch};
use crate::words::PortName;

#[derive(Debug, thiserror::Error)]
#[error("the command ended before this step was done")]
pub struct CommandEnded;

pub struct Player {
    daemon: Daemon,
    /// When the next action is due. Times add to this, not to the present, so delays do not add up.
    due: Instant,
    /// Whether any fault has been caused.
    has_fired: bool,
}

impl Player {
    pub fn new(daemon: Daemon) -> Self {
        Self { daemon, due: Instant::now(), has_fired: false }
    }

    /// Has the times of the steps that follow count from now.
    pub fn start_clock(&mut self) {
        self.due = Instant::now();
    }

    /// Whether any fault has been caused, or one that was armed has been met.
    pub fn has_fired(&mut self) -> bool {
        self.has_fired || self.daemon.ask(AdminRequest::CheckFaultMet).is_ok()
    }

    pub fn play(&mut self, step: &Step, mut child: Option<&mut Child>) -> Result<()> {
        self.pause(Duration::ZERO, &mut child)?;
        self.has_fired |= step.is_fault() && !step.arms() && !step.fails_call();
        match step {
            Step::Sleep(time) => self.pause(*time, &mut child)?,
            Step::Command(CommandStep::Wait(wait)) => {
                let mut watch = Watch::new(&wait.condition, wait.timeout);
                while !watch.is_met(Some(&mut self.daemon))? {
                    self.due = Instant::now();
                    self.pause(wait::INTERVAL, &mut child)?;
                }
                self.due = Instant::now();
            }
            Step::Command(CommandStep::Fault(fault)) => fault.apply(&mut self.daemon, true)?,
            Step::Down(port) => {
                self.note_if_down(port)?;
                self.hold(port, true)?;
            }
            Step::Up(port) => self.hold(port, false)?,
            Step::Flap { port, count, down, up } => {
                self.note_if_down(port)?;
                for _ in 0..*count {
                    self.pause(Duration::ZERO, &mut child)?;
                    self.hold(port, true)?;
                    self.pause(*down, &mut child)?;
                    self.hold(port, false)?;
                    // The last up time is waited for only if something follows.
                    self.due += *up;
                }
            }
            Step::Packets(port, faults) => packets::set(&mut self.daemon, port, *faults, true)?,
            Step::PortEvent(port, kind) => self.send(&port.device, port.number, *kind)?,
            Step::DeviceEvent(device, kind) => self.send(device, 0, *kind)?,
        }
        Ok(())
    }

    /// Ends all that the script has set. The daemon closes its end once it has undone that.
    pub fn release(self) {
        let socket = self.daemon.client.as_fd().as_raw_fd();
        if shutdown(socket, Shutdown::Write).is_ok() {
            while recv(socket, &mut [0], MsgFlags::empty()) == Err(Errno::EINTR) {}
        }
    }

    fn hold(&mut self, port: &PortName, held: bool) -> Result<()> {
        let name = port.device.clone();
        self.daemon.ask(AdminRequest::HoldWhileConnected { name, port: port.number, held })?;
        Ok(())
    }

    fn send(&mut self, device: &str, port: u8, kind: EventKind) -> Result<()> {
        self.daemon.ask(AdminRequest::Inject { name: device.to_owned(), port, kind })?;
        Ok(())
    }

    fn note_if_down(&mut self, port: &PortName) -> Result<()> {
        if self.daemon.port(port)?.state != PortState::ACTIVE {
            output::note(format_args!("{port} is down already, so holding it gives no event"));
        }
        Ok(())
    }

    /// Waits until `time` after the last action was due, unless the command or the daemon ends.
    fn pause(&mut self, time: Duration, child: &mut Option<&mut Child>) -> Result<()> {
        self.due += time;
        loop {
            if let Some(child) = child {
                ensure!(child.attend()?.is_none(), CommandEnded);
            }
            let left = self.due.saturating_duration_since(Instant::now());
            if left.is_zero() {
                return Ok(());
            }
            let watched = [Some(self.daemon.client.as_fd()), child.as_deref().map(AsFd::as_fd)];
            let mut fds: Vec<_> = watched
                .into_iter()
                .flatten()
                .map(|fd| PollFd::new(fd, PollFlags::POLLIN))
                .collect();
            match ppoll(&mut fds, Some(left.into()), None) {
                Err(Errno::EINTR) => continue,
                result => result?,
            };
            ensure!(fds[0].any() != Some(true), "the daemon has ended");
        }
    }
}
