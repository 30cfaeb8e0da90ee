//! Carries out steps on time.

use std::collections::BTreeSet;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use uhca_control::admin::AdminRequest;
use uhca_control::event::EventKind;
use uhca_pages::device::PortState;
use uhca_pages::faults::PacketFaults;

use super::child::Child;
use super::step::Step;
use crate::daemon::Daemon;
use crate::output;
use crate::words::PortName;

/// How often `wait open` asks.
const OPEN_INTERVAL: Duration = Duration::from_millis(5);

#[derive(Debug, thiserror::Error)]
#[error("the command ended before this step was done")]
pub struct CommandEnded;

pub struct Player {
    daemon: Daemon,
    /// When the next action is due. Times add to this, not to the present, so delays do not add up.
    due: Instant,
    held: BTreeSet<PortName>,
    /// The ports that have been given packet faults.
    faulty: BTreeSet<PortName>,
}

impl Player {
    pub fn new(daemon: Daemon) -> Self {
        Self { daemon, due: Instant::now(), held: BTreeSet::new(), faulty: BTreeSet::new() }
    }

    pub fn play(&mut self, step: &Step, mut child: Option<&mut Child>) -> Result<()> {
        self.pause(Duration::ZERO, &mut child)?;
        match step {
            Step::Sleep(time) => self.pause(*time, &mut child)?,
            Step::WaitOpen { device, contexts, timeout } => {
                let start = Instant::now();
                loop {
                    let open = self.daemon.describe(device)?.contexts;
                    self.due = Instant::now();
                    if open >= *contexts {
                        break;
                    }
                    ensure!(
                        timeout.is_none_or(|timeout| start.elapsed() < timeout),
                        "timed out with {open} of {contexts} contexts open on {device}"
                    );
                    self.pause(OPEN_INTERVAL, &mut child)?;
                }
            }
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
            Step::Packets(port, faults) => {
                self.set_faults(port, *faults)?;
                self.faulty.insert(port.clone());
            }
            Step::PortEvent(port, kind) => self.send(&port.device, port.number, *kind)?,
            Step::DeviceEvent(device, kind) => self.send(device, 0, *kind)?,
        }
        Ok(())
    }

    /// Closing the connection does this too, but possibly after the caller's next command.
    pub fn release(mut self) {
        while let Some(port) = self.held.pop_first() {
            // A device or a daemon that is gone holds nothing.
            let _ = self.hold(&port, false);
        }
        while let Some(port) = self.faulty.pop_first() {
            let _ = self.set_faults(&port, PacketFaults::default());
        }
    }

    fn set_faults(&mut self, port: &PortName, faults: PacketFaults) -> Result<()> {
        let name = port.device.clone();
        let port = port.number;
        self.daemon.ask(AdminRequest::SetPacketFaults {
            name,
            port,
            faults,
            while_connected: true,
        })?;
        Ok(())
    }

    fn hold(&mut self, port: &PortName, held: bool) -> Result<()> {
        let name = port.device.clone();
        self.daemon.ask(AdminRequest::HoldWhileConnected { name, port: port.number, held })?;
        match held {
            true => self.held.insert(port.clone()),
            false => self.held.remove(port),
        };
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
