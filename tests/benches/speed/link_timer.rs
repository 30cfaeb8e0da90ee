//! Drives tests/programs/link_latency.c.

use std::time::Duration;

use uhca_tests::{Host, Process, Signal, wait_until};

/// The interface that is listened to, and its other end if it is a veth.
pub const WATCHED: &str = "watched";
pub const PEER: &str = "peer";

#[derive(Clone, Copy)]
pub enum Link {
    Veth,
    Tap,
}

/// Who waits for the change. A number is that of the open contexts.
#[derive(Clone, Copy)]
pub enum Listener {
    Netlink,
    /// Only the context that was opened first is read.
    Oldest(usize),
    /// Only the context that was opened last is read.
    Newest(usize),
    /// One thread reads all contexts.
    Epoll(usize),
}

/// The pause before a change: `gap`, and a random part of `jitter`.
#[derive(Clone, Copy)]
pub struct Pace {
    pub gap: Duration,
    pub jitter: Duration,
}

/// Microseconds from a change until the first and the last reader knew of it.
#[derive(Clone, Copy)]
pub struct Delay {
    pub first: f64,
    pub last: f64,
}

pub struct Flap {
    pub down: Delay,
    pub up: Delay,
}

pub struct LinkTimer {
    process: Process,
    /// Keeps the daemon and its device. Unlike `uhca link add`, it ends with an interrupted run.
    _lease: Option<Process>,
}

impl LinkTimer {
    /// Makes the link on `host`, and starts a listener there.
    pub fn start(host: &Host, link: Link, listener: Listener) -> Self {
        let link = match link {
            Link::Veth => {
                host.veth(WATCHED, PEER);
                "veth"
            }
            Link::Tap => {
                host.ip(&format!("tuntap add {WATCHED} mode tap"));
                // This fails only on a kernel without IPv6, which makes no address to suppress.
                host.admin(["ip", "link", "set", WATCHED, "addrgenmode", "none"]).output();
                host.ip(&format!("link set {WATCHED} up"));
                "tap"
            }
        };
        let (listener, contexts) = match listener {
            Listener::Netlink => ("netlink", 0),
            Listener::Oldest(contexts) => ("oldest", contexts),
            Listener::Newest(contexts) => ("newest", contexts),
            Listener::Epoll(contexts) => ("epoll", contexts),
        };
        let program = host.program("link_latency");
        let mut argv = Vec::new();
        let lease = (contexts > 0).then(|| {
            argv.extend(["uhca", "run", "--"]);
            let idler = ["sh", "-c", "echo ready; exec cat"];
            let mut lease = host.run_with(["--netdev", WATCHED], idler).spawn();
            lease.wait_for("ready");
            lease
        });
        argv.extend([&program, link, WATCHED, listener]);
        let mut process = host.admin(argv).arg(contexts.to_string()).spawn();
        process.wait_for("ready");
        Self { process, _lease: lease }
    }

    /// Takes `netdev` down and up `count` times.
    pub fn flap(&mut self, netdev: &str, count: usize, pace: Pace) -> Vec<Flap> {
        let (gap, jitter) = (pace.gap.as_micros(), pace.jitter.as_micros());
        self.process.send_line(&format!("{netdev} {count} {gap} {jitter}"));
        let line = self.process.wait_for("delays");
        let micros = |word: &str| word.parse::<f64>().expect("nanoseconds") / 1e3;
        let times: Vec<_> = line.split_whitespace().skip(1).map(micros).collect();
        assert_eq!(times.len(), 4 * count, "{line}");
        let delay = |pair: &[f64]| Delay { first: pair[0], last: pair[1] };
        times.chunks(4).map(|four| Flap { down: delay(four), up: delay(&four[2..]) }).collect()
    }

    /// Ends the listener. The daemon and the device stay.
    pub fn close_contexts(&mut self) {
        self.process.signal(Signal::SIGTERM);
        wait_until("the listener to end", || !self.process.is_running());
    }
}
