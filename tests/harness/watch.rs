//! The events of a device, as stock ibv_asyncwatch prints them.

use crate::command::Cmd;
use crate::host::Host;
use crate::process::Process;

/// Stock ibv_asyncwatch, with its device open.
pub struct Watch(Process);

impl Watch {
    pub const ERR: &str = "IBV_EVENT_PORT_ERR (10), port 1";
    pub const ACTIVE: &str = "IBV_EVENT_PORT_ACTIVE (9), port 1";
    pub const GID_CHANGE: &str = "IBV_EVENT_GID_CHANGE (18), port 1";

    /// Watches `device`, which `uhca run --netdev` makes unless `netdev` has it already.
    #[track_caller]
    pub fn start(host: &Host, netdev: &str, device: &str) -> Self {
        Self::of(host.run_with(["--netdev", netdev], ["ibv_asyncwatch", "-d", device]))
    }

    /// Starts a command that runs ibv_asyncwatch.
    #[track_caller]
    pub fn of(command: Cmd) -> Self {
        let mut process = command.spawn();
        process.wait_for("async event FD");
        Self(process)
    }

    /// Checks the very next event.
    #[track_caller]
    pub fn expect(&mut self, event: &str) {
        assert_eq!(self.0.next_line().trim(), format!("event_type {event}"));
    }

    #[track_caller]
    pub fn expect_removal(mut self) {
        self.expect("IBV_EVENT_DEVICE_FATAL (8), port 0");
    }
}
