//! The events of a device, as stock ibv_asyncwatch prints them.

use crate::command::Cmd;
use crate::host::Host;
use crate::process::Process;

/// Stock ibv_asyncwatch, with its device open.
pub struct Watch(pub Process);

impl Watch {
    pub const ERR: &str = "IBV_EVENT_PORT_ERR (10), port 1";
    pub const ACTIVE: &str = "IBV_EVENT_PORT_ACTIVE (9), port 1";
    pub const GID_CHANGE: &str = "IBV_EVENT_GID_CHANGE (18), port 1";

    /// Watches `device`, which `uhca run --netdev` makes unless `netdev` has it already.
    #[track_caller]
    pub fn start(host: &Host, netdev: &str, device: &str) -> Self {
        Self::of(host.run_with(["--netdev", netdev], ["ibv_asyncwatch", "-d", device]))
    }

    /// Watches a device that exists.
    #[track_caller]
    pub fn open(host: &Host, device: &str) -> Self {
        Self::of(host.run(["ibv_asyncwatch", "-d", device]))
    }

    /// Starts a command that runs ibv_asyncwatch.
    #[track_caller]
    pub fn of(command: Cmd) -> Self {
        let mut process = command.spawn();
        process.wait_for("async event FD");
        Self(process)
    }

    /// The name and the port of the event in a line of ibv_asyncwatch.
    #[track_caller]
    pub fn parse(line: &str) -> (String, u8) {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["event_type", name, _, "port", port] => (name.into(), port.parse().expect("a port")),
            _ => panic!("not an event: {line}"),
        }
    }

    /// The next event's name and port.
    #[track_caller]
    pub fn read(&mut self) -> (String, u8) {
        Self::parse(&self.0.next_line())
    }

    /// Checks the very next event, such as [`Self::ERR`].
    #[track_caller]
    pub fn expect(&mut self, event: &str) {
        assert_eq!(self.0.next_line().trim(), format!("event_type {event}"));
    }

    /// Checks the very next event by its name, such as `IBV_EVENT_PORT_ERR`, and its port.
    #[track_caller]
    pub fn expect_on_port(&mut self, name: &str, port: u8) {
        assert_eq!(self.read(), (name.to_owned(), port));
    }

    /// Checks that port 1 next goes down and up that many times.
    #[track_caller]
    pub fn expect_flaps(&mut self, count: usize) {
        for _ in 0..count {
            self.expect(Self::ERR);
            self.expect(Self::ACTIVE);
        }
    }

    /// Deletes the device, to show that no other event was left.
    #[track_caller]
    pub fn expect_no_more(self, host: &Host, device: &str) {
        host.uhca(["link", "delete", device]).succeed();
        self.expect_removal();
    }

    #[track_caller]
    pub fn expect_removal(mut self) {
        self.expect("IBV_EVENT_DEVICE_FATAL (8), port 0");
    }
}
