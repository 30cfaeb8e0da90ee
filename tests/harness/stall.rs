//! A daemon's work while something tries to make it wait.

use nix::sys::signal::Signal;

use crate::{Host, Process, Watch, cm_pair};

/// A stock consumer on a device on v0, whose peer is v1, and what must go on beside it.
pub struct Bystanders<'a> {
    host: &'a Host,
    watch: Watch,
}

impl<'a> Bystanders<'a> {
    pub const PROGRAMS: &'static [&'static str] = &["ibv_asyncwatch", "ucmatose"];

    pub fn new(host: &'a Host) -> Self {
        host.veth("v0", "v1");
        host.add_address("v0", "192.0.2.1/24");
        Self { host, watch: Watch::start(host, "v0", "uhca0") }
    }

    /// Has tests/programs/stall.c send the daemon files of that kind.
    pub fn send_files(&self, kind: &str) -> Process {
        self.host.signal_daemon(Signal::SIGSTOP);
        let mut staller =
            self.host.admin([&self.host.program("stall"), kind, "run/control"]).spawn();
        staller.wait_for("stalling");
        self.host.signal_daemon(Signal::SIGCONT);
        staller
    }

    /// Events are delivered, and new programs open the device and connect.
    #[track_caller]
    pub fn go_on(&mut self) {
        for (state, event) in [("down", Watch::ERR), ("up", Watch::ACTIVE)] {
            self.host.uhca(["link", "set", "uhca0/1", state]).succeed();
            self.watch.expect(event);
        }
        Self::connect([self.host; 2], "192.0.2.1");
    }

    /// Makes a connection to `address`. Unlike rping, ucmatose does not have glibc list the host's
    /// addresses, which itself waits for the RTNL lock.
    #[track_caller]
    pub fn connect([server, client]: [&Host; 2], address: &str) {
        let ucmatose = |role| ["ucmatose", "-C", "3", role, address];
        cm_pair(server.run(ucmatose("-b")), client.run(ucmatose("-s")));
    }
}
