//! An RC connection that a test drives line by line.

use crate::command::Cmd;
use crate::cores::{Cores, all_cores};
use crate::process::Process;
use crate::sandbox::Sandbox;

/// Two connected processes of tests/programs/transfer.c, or of a program that takes its lines.
pub struct Connection {
    pub ends: [Process; 2],
    _cores: Cores,
}

impl Connection {
    pub fn open(a: Cmd, b: Cmd) -> Self {
        let _cores = all_cores();
        Self { ends: Self::join([a, b]), _cores }
    }

    /// Starts two ends and gives each the other's address, without waiting for [`all_cores`].
    pub fn join(ends: [Cmd; 2]) -> [Process; 2] {
        let mut ends = ends.map(Cmd::spawn);
        let [a, b] = ends.each_mut().map(|end| end.wait_for("address"));
        for (end, peer) in ends.iter_mut().zip([b, a]) {
            end.send_line(&peer);
            end.wait_for("connected");
        }
        ends
    }

    pub fn on_loopback(sandbox: &Sandbox) -> Self {
        let end = sandbox.run([sandbox.program("transfer")]);
        Self::open(end.clone(), end)
    }

    /// Sends checked messages one way, and then the other.
    #[track_caller]
    pub fn exchange(&mut self, count: u32, size: u32) {
        for (from, to) in [(0, 1), (1, 0)] {
            self.ends[to].send_line(&format!("recv {count} {size}"));
            self.ends[from].send_line(&format!("send {count} {size}"));
            for end in [to, from] {
                assert_eq!(self.ends[end].next_line(), "status success", "{size} bytes");
            }
        }
    }

    #[track_caller]
    pub fn expect_sends_to_fail(&mut self) {
        for end in &mut self.ends {
            end.send_line("send 1 64");
        }
        for end in &mut self.ends {
            assert_eq!(end.next_line(), "status transport retry counter exceeded");
            end.send_line("send 1 64");
            assert_eq!(end.next_line(), "status Work Request Flushed Error");
        }
    }

    #[track_caller]
    pub fn close(self) {
        for end in self.ends {
            assert_eq!(end.succeed().stderr, "");
        }
    }
}
