//! `uhca monitor`.

mod arrivals;

use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use serde::Serialize;
use uhca_control::admin::{AdminRequest, Cause, EventReport};
use uhca_control::message::{Notice, Request};
use uhca_ipc::channel::Channel;

use self::arrivals::{Arrivals, Change};
use crate::daemon::Daemon;
use crate::{output, words};

pub fn run(only: Option<&str>, json: bool) -> Result<()> {
    let only = only.map(words::device_or_port).transpose()?;
    let mut printer = Printer { only, json, missed: 0 };
    // Starting the daemon lets a monitor be there before the first program.
    let (mut daemon, _) = Daemon::start_and_call(&Request::ListDevices)?;
    let (notices, theirs) = Channel::pair()?;
    daemon.client.call(&Request::Attach, &[theirs.as_fd()])?;
    drop(theirs);
    daemon.ask(AdminRequest::Monitor)?;
    let mut arrivals = Arrivals::new();
    let mut changes = arrivals.changes();
    output::note("listening for events");
    let stdout = io::stdout();
    loop {
        for (device, change) in changes.drain(..) {
            printer.print(Event::of_kernel(device, change))?;
        }
        // Even with no flags, a pipe reports that its reader has left.
        let mut fds = vec![
            PollFd::new(notices.as_fd(), PollFlags::POLLIN),
            PollFd::new(stdout.as_fd(), PollFlags::empty()),
        ];
        fds.extend(arrivals.trigger().map(|fd| PollFd::new(fd, PollFlags::POLLIN)));
        match ppoll(&mut fds, Some(arrivals.patience().into()), None) {
            Err(Errno::EINTR) => continue,
            result => result?,
        };
        if fds[1].any() == Some(true) {
            return Ok(());
        }
        match notices.try_receive() {
            Ok((Notice::Event(report), _)) => printer.print(Event::new(report))?,
            Ok(_) => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                output::note("the daemon has ended");
                return Ok(());
            }
            Err(error) => return Err(error).context("cannot read the daemon's events"),
        }
        changes = arrivals.changes();
    }
}

struct Printer<'a> {
    only: Option<(&'a str, Option<u8>)>,
    json: bool,
    /// Missed reports may have been of any device, so the count outlives a line that is left out.
    missed: u64,
}

impl Printer<'_> {
    fn print(&mut self, mut event: Event) -> Result<()> {
        self.missed += event.missed;
        if let Some((device, port)) = self.only {
            let other_port = port.zip(event.port).is_some_and(|(wanted, port)| wanted != port);
            if device != event.device || other_port {
                return Ok(());
            }
        }
        event.missed = std::mem::take(&mut self.missed);
        let text = if self.json { serde_json::to_string(&event)? } else { event.text() };
        output::bytes((text + "\n").as_bytes())
    }
}

/// The JSON that docs/cli.md promises: add fields, but never change or remove one.
#[derive(Serialize)]
struct Event {
    time: String,
    device: String,
    port: Option<u8>,
    event: &'static str,
    cause: &'static str,
    missed: u64,
}

impl Event {
    fn new(EventReport { nanos, device, port, kind, cause, missed }: EventReport) -> Self {
        Self {
            time: timestamp(UNIX_EPOCH + Duration::from_nanos(nanos)),
            device,
            port: (port != 0).then_some(port),
            event: words::event_name(kind),
            cause: match cause {
                Cause::Admin => "admin",
                Cause::Carrier => "carrier",
                Cause::Held => "held",
                Cause::Removed => "removed",
                Cause::Address => "address",
                Cause::Injected => "injected",
                Cause::Hardware => "hardware",
                Cause::Manager => "manager",
                Cause::Cable => "cable",
            },
            missed,
        }
    }

    fn of_kernel(device: String, change: Change) -> Self {
        let (event, cause) = match change {
            Change::Present => ("DEVICE_ADDED", "present"),
            Change::Added => ("DEVICE_ADDED", "added"),
            Change::Removed => ("DEVICE_REMOVED", "removed"),
        };
        Self { time: timestamp(SystemTime::now()), device, port: None, event, cause, missed: 0 }
    }

    fn text(&self) -> String {
        let Self { time, device, port, event, cause, missed } = self;
        let port = port.map(|port| format!("/{port}")).unwrap_or_default();
        let missed = if *missed > 0 { format!(" missed {missed}") } else { String::new() };
        format!("{time} {}{port} {event} cause {cause}{missed}", device.escape_debug())
    }
}

fn timestamp(time: SystemTime) -> String {
    humantime::format_rfc3339_micros(time).to_string()
}

#[cfg(test)]
mod tests {
    use uhca_control::event::EventKind;

    use super::*;

    #[test]
    fn a_line_tells_of_missed_reports() {
        let event = Event::new(EventReport {
            nanos: 86_400_000_123_999,
            device: "a".into(),
            port: 2,
            kind: EventKind::PortErr,
            cause: Cause::Carrier,
            missed: 3,
        });
        assert_eq!(event.text(), "1970-01-02T00:00:00.000123Z a/2 PORT_ERR cause carrier missed 3");
    }
}
