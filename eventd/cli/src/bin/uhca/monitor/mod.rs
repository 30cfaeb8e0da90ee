//! `uhca monitor`.

mod arrivals;
mod feed;
pub mod mads;

use std::time::SystemTime;

use anyhow::Result;
use serde::Serialize;
use uhca_control::admin::{AdminRequest, Cause, EventReport, FaultReport};
use uhca_control::message::Notice;

use self::arrivals::{Arrivals, Change};
use self::feed::{Feed, timestamp, timestamp_of};
use crate::{output, words};

pub fn run(only: Option<&str>, json: bool) -> Result<()> {
    let only = only.map(words::device_or_port).transpose()?;
    let mut printer = Printer { only, json, missed: 0 };
    let feed = Feed::open(AdminRequest::Monitor)?;
    let mut arrivals = Arrivals::new();
    let mut changes = arrivals.changes();
    output::note("listening for events");
    loop {
        for (device, change) in changes {
            printer.print(Event::of_kernel(device, change))?;
        }
        let print = |notice| match notice {
            Notice::Event(report) => printer.print(Event::new(report)),
            Notice::Fault(report) => printer.print(Event::of_fault(report)),
            _ => Ok(()),
        };
        if feed.wait(arrivals.trigger(), Some(arrivals.timeout()), print)?.is_break() {
            return Ok(());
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
            if device != event.device && !event.device.is_empty() || other_port {
                return Ok(());
            }
        }
        event.missed = std::mem::take(&mut self.missed);
        let text = if self.json { serde_json::to_string(&event)? } else { event.text() };
        output::bytes((text + "\n").as_bytes())
    }
}

/// The JSON that docs/reference/cli.md promises: add fields, but never change or remove one.
#[derive(Serialize)]
struct Event {
    time: String,
    device: String,
    port: Option<u8>,
    event: &'static str,
    cause: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    fault: Option<String>,
    missed: u64,
}

impl Event {
    fn new(EventReport { nanos, device, port, kind, cause, missed }: EventReport) -> Self {
        Self {
            time: timestamp_of(nanos),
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
            fault: None,
            missed,
        }
    }

    fn of_fault(FaultReport { nanos, device, port, text, is_misuse, missed }: FaultReport) -> Self {
        let (time, port) = (timestamp_of(nanos), (port != 0).then_some(port));
        let (event, cause) = if is_misuse { ("MISUSE", "strict") } else { ("FAULT", "injected") };
        Self { time, device, port, event, cause, fault: Some(text), missed }
    }

    fn of_kernel(device: String, change: Change) -> Self {
        let (event, cause) = match change {
            Change::Present => ("DEVICE_ADDED", "present"),
            Change::Added => ("DEVICE_ADDED", "added"),
            Change::Removed => ("DEVICE_REMOVED", "removed"),
        };
        Self {
            time: timestamp(SystemTime::now()),
            device,
            port: None,
            event,
            cause,
            fault: None,
            missed: 0,
        }
    }

    fn text(&self) -> String {
        let Self { time, device, port, event, cause, fault, missed } = self;
        let port = port.map(|port| format!("/{port}")).unwrap_or_default();
        let missed = if *missed > 0 { format!(" missed {missed}") } else { String::new() };
        let device = if device.is_empty() { "-" } else { device }.escape_debug();
        let fault = fault.as_ref().map(|text| format!(" {text:?}")).unwrap_or_default();
        format!("{time} {device}{port} {event} cause {cause}{fault}{missed}")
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
