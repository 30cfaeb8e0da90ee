//! `uhca monitor`.

use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use serde::Serialize;
use uhca_control::admin::{AdminRequest, Cause, EventReport};
use uhca_control::message::{Notice, Request};
use uhca_ipc::channel::Channel;

use crate::daemon::Daemon;
use crate::{output, words};

pub fn run(json: bool) -> Result<()> {
    // Starting the daemon lets a monitor be there before the first program.
    let (mut daemon, _) = Daemon::start_and_call(&Request::ListDevices)?;
    let (notices, theirs) = Channel::pair()?;
    daemon.client.call(&Request::Attach, &[theirs.as_fd()])?;
    drop(theirs);
    daemon.ask(AdminRequest::Monitor)?;
    output::note("listening for events");
    let stdout = io::stdout();
    loop {
        // Even with no flags, a pipe reports that its reader has left.
        let mut fds = [
            PollFd::new(notices.as_fd(), PollFlags::POLLIN),
            PollFd::new(stdout.as_fd(), PollFlags::empty()),
        ];
        match poll(&mut fds, PollTimeout::NONE) {
            Err(Errno::EINTR) => continue,
            result => result?,
        };
        if fds[1].any() == Some(true) {
            return Ok(());
        }
        match notices.try_receive() {
            Ok((Notice::Event(report), _)) => {
                let event = Event::new(report);
                let text = if json { serde_json::to_string(&event)? } else { event.text() };
                output::bytes((text + "\n").as_bytes())?;
            }
            Ok(_) => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                output::note("the daemon has ended");
                return Ok(());
            }
            Err(error) => return Err(error).context("cannot read the daemon's events"),
        }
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
        let time = UNIX_EPOCH + Duration::from_nanos(nanos);
        Self {
            time: humantime::format_rfc3339_micros(time).to_string(),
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
            },
            missed,
        }
    }

    fn text(&self) -> String {
        let Self { time, device, port, event, cause, missed } = self;
        let port = port.map(|port| format!("/{port}")).unwrap_or_default();
        let missed = if *missed > 0 { format!(" missed {missed}") } else { String::new() };
        format!("{time} {device}{port} {event} cause {cause}{missed}")
    }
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
