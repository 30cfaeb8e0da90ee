//! A stock server and its client, which find each other over TCP.

use std::net::{Ipv4Addr, TcpListener};

use crate::command::Cmd;
use crate::cores::{Cores, all_cores};
use crate::host::Host;
use crate::process::{Output, Process};
use crate::wait::{DEADLINE, poll};

/// Two running programs. They spin, so the pair holds [`all_cores`].
pub struct Pair {
    pub server: Process,
    pub client: Process,
    _cores: Cores,
}

impl Pair {
    /// Starts `SERVER -p PORT` and, once it listens, `CLIENT -p PORT ADDRESS`. The ping-pong
    /// programs and perftest all take that form.
    #[track_caller]
    pub fn start(server: Cmd, client: Cmd, address: &str) -> Self {
        let _cores = all_cores();
        let port = free_port();
        let mut server = server.args(["-p", &port.to_string()]).spawn();
        server.wait_listening(port);
        let client = client.args(["-p", &port.to_string(), address]).spawn();
        Self { server, client, _cores }
    }

    /// Waits until both have ended with status 0. Returns the server's output and the client's.
    #[track_caller]
    pub fn succeed(mut self) -> (Output, Output) {
        // When one side fails the other may wait for ever.
        poll(DEADLINE, || (self.server.has_failed() || !self.client.is_running()).then_some(()));
        assert!(!self.server.has_failed(), "the server failed");
        assert!(!self.client.is_running(), "the client did not end within {DEADLINE:?}");
        let client = self.client.succeed();
        (self.server.succeed(), client)
    }
}

impl Host {
    /// Starts a program as server and as client, each under a `uhca run` of its own.
    #[track_caller]
    pub fn pair(&self, argv: &[&str]) -> Pair {
        Pair::start(self.run(argv), self.run(argv), "127.0.0.1")
    }
}

/// A port that is free in the test's own network, and so in a private one too.
fn free_port() -> u16 {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).expect("a free port");
    listener.local_addr().expect("its address").port()
}
