//! A process of tests/programs/soak.c.

use serde_json::Value;
use uhca_tests::{Host, Process};

pub struct Peer {
    pub process: Process,
    /// How many port events it is due.
    pub events: u64,
}

impl Peer {
    pub fn start(host: &Host, polls: bool) -> Self {
        let program = host.program("soak");
        let argv = [program.as_str(), if polls { "poll" } else { "wait" }];
        let process = host.run_with(["--netdev", "v0"], argv).env("UHCA_LOG", "warn").spawn();
        let mut peer = Self { process, events: 0 };
        peer.answer();
        peer
    }

    pub fn ask(&mut self, line: &str) -> Value {
        self.process.send_line(line);
        self.answer()
    }

    pub fn check_events(&mut self) {
        self.ask(&format!("events {}", self.events));
    }

    /// Shows the library's log, but for the timeouts, which the lanes judge.
    fn answer(&mut self) -> Value {
        loop {
            self.process.forget_seen();
            let line = self.process.next_line();
            match serde_json::from_str(&line) {
                Ok(answer @ Value::Object(_)) => return answer,
                _ if line.ends_with("RetryExceeded") => {}
                _ if line.starts_with("uhca[") => println!("{line}"),
                _ => panic!("process {}: {line}", self.process.pid()),
            }
        }
    }
}
