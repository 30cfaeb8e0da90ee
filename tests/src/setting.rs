//! Where the two sides of a test run, and what carries their traffic.

use crate::command::Cmd;
use crate::host::Host;
use crate::pair::Pair;
use crate::sandbox::Sandbox;

/// A test that is written as a function of a setting runs over any back end.
pub struct Setting {
    /// The server's host.
    pub sandbox: Sandbox,
    /// The client's host, unless it is the server's.
    pub client_host: Option<Host>,
    /// The options of `uhca run`, on both sides.
    pub run_options: &'static [&'static str],
    /// Where the client finds the server.
    pub server_address: &'static str,
    /// The device and the index of its GID, on both sides.
    pub device: &'static str,
    pub gid_index: &'static str,
}

impl Setting {
    /// Both sides on one host, with the default device. `None` is as for [`Sandbox::new`].
    #[track_caller]
    pub fn shared_memory(programs: &[&str]) -> Option<Self> {
        Some(Self {
            sandbox: Sandbox::new(programs)?,
            client_host: None,
            run_options: &[],
            server_address: "127.0.0.1",
            device: "uhca0",
            gid_index: "0",
        })
    }

    /// `uhca run -- ARGV` on the server's host.
    pub fn server(&self, argv: &[&str]) -> Cmd {
        self.sandbox.run_with(self.run_options, argv)
    }

    /// `uhca run -- ARGV` on the client's host.
    pub fn client(&self, argv: &[&str]) -> Cmd {
        self.client_host.as_ref().unwrap_or(&self.sandbox).run_with(self.run_options, argv)
    }

    /// Starts a program as server and as client.
    #[track_caller]
    pub fn pair(&self, argv: &[&str]) -> Pair {
        Pair::start(self.server(argv), self.client(argv), self.server_address)
    }
}
