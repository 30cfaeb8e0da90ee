//! Two hosts on a veth. Each has a daemon, a stock ibv_asyncwatch and two peers, and every two peers
//! have a lane. The first peer of each host and the daemon of host 0 are never killed.

use std::collections::BTreeMap;
use std::fmt::Write;

use fastrand::Rng;
use nix::unistd::Pid;
use uhca_tests::{Host, Process, Setting, Signal, Watch, wait_until};

use crate::lane::{Lane, Timeout, Traffic};
use crate::peer::Peer;

pub const PEERS: usize = 4;
pub const MORTAL_PEERS: [usize; 2] = [2, 3];
pub const MORTAL_DAEMON: usize = 1;
pub const PORT: &str = "uhca0/1";

pub fn host_of(peer: usize) -> usize {
    peer % 2
}

pub fn pairs() -> impl Iterator<Item = [usize; 2]> {
    (0..PEERS).flat_map(|a| (a + 1..PEERS).map(move |b| [a, b]))
}

fn start_daemon(host: &Host) -> Process {
    host.start_daemon_by(host.command(["uhca-eventd"]))
}

pub struct World {
    pub peers: Vec<Peer>,
    pub lanes: Vec<Lane>,
    /// How often each fault has struck.
    pub faults: BTreeMap<&'static str, u64>,
    watches: Vec<Watch>,
    daemons: Vec<Process>,
    /// Through shared memory, and on the wire.
    traffic: [Traffic; 2],
    events: u64,
    /// How often the mortal daemon has come back by itself since it was last started.
    pub comebacks: u32,
    rng: Rng,
    setting: Setting,
}

impl World {
    pub fn new(rng: Rng) -> Self {
        let setting = Setting::veth_1500(&["ibv_asyncwatch"]);
        let daemons = setting.hosts().map(start_daemon).collect();
        for host in setting.hosts() {
            host.uhca(["link", "add", "uhca0", "netdev", "v0"]).succeed();
        }
        let watches = setting.hosts().map(|host| Watch::start(host, "v0", "uhca0")).collect();
        let hosts = setting.hosts().chain(setting.hosts());
        let peers = hosts.zip([false, true, true, false]).map(|(it, polls)| Peer::start(it, polls));
        let (peers, lanes, faults, traffic) =
            (peers.collect(), Vec::new(), BTreeMap::new(), Default::default());
        let mut world = Self {
            peers,
            lanes,
            faults,
            watches,
            daemons,
            traffic,
            events: 0,
            comebacks: 0,
            rng,
            setting,
        };
        // A context opens a socket for each of its 32 source ports at first use. That is no leak.
        for _ in 0..32 {
            world.open([0, 1], Timeout::Long);
            world.close(|_| true);
        }
        world.settle();
        world
    }

    pub fn host(&self, host: usize) -> &Host {
        self.setting.hosts().nth(host).expect("a host")
    }

    pub fn uhca(&self, host: usize, line: &str) {
        self.host(host).uhca(line.split(' ')).succeed();
    }

    pub fn open(&mut self, ends: [usize; 2], timeout: Timeout) {
        self.lanes.push(Lane::open(&mut self.peers, ends, timeout, &mut self.rng));
    }

    fn close(&mut self, which: impl Fn(&Lane) -> bool) {
        for lane in self.lanes.extract_if(.., |lane| which(lane)) {
            let traffic = &mut self.traffic[usize::from(lane.is_on_the_wire())];
            lane.close(&mut self.peers, traffic);
        }
    }

    /// Puts a new process in the place of one that has been killed.
    pub fn replace(&mut self, dead: usize) {
        for lane in self.lanes.extract_if(.., |lane| lane.ends.contains(&dead)) {
            let traffic = &mut self.traffic[usize::from(lane.is_on_the_wire())];
            lane.abandon(&mut self.peers, dead, traffic);
        }
        let polls = self.rng.bool();
        self.peers[dead] = Peer::start(self.host(host_of(dead)), polls);
    }

    /// It does not come back.
    pub fn end_daemon(&mut self, signal: Signal) {
        self.host(MORTAL_DAEMON).signal_daemon(signal);
        let output = self.daemons.remove(MORTAL_DAEMON).finish();
        assert!(
            signal == Signal::SIGKILL || self.comebacks > 0 || output.status.success(),
            "{output}"
        );
    }

    pub fn start_daemon(&mut self) {
        self.daemons.insert(MORTAL_DAEMON, start_daemon(self.host(MORTAL_DAEMON)));
        self.comebacks = 0;
    }

    /// Kills the daemon, and leaves the rest to the product.
    pub fn crash_daemon(&mut self) {
        self.host(MORTAL_DAEMON).signal_daemon_alone(Signal::SIGKILL);
        self.comebacks += 1;
    }

    pub fn await_daemon(&self) {
        wait_until("the daemon to come back", || self.host(MORTAL_DAEMON).daemon_pid().is_some());
    }

    /// Every consumer on the host must get this event next.
    pub fn expect_event(&mut self, host: usize, event: &str) {
        self.watches[host].expect(event);
        self.events += 1;
        for peer in self.peers.iter_mut().skip(host).step_by(2) {
            peer.events += 1;
            peer.check_events();
            self.events += 1;
        }
    }

    /// Returns to the state between rounds: one long-timeout lane for each pair, and all of them moving.
    pub fn settle(&mut self) {
        self.close(|lane| lane.may_break || lane.timeout == Timeout::Short);
        for ends in pairs() {
            if !self.lanes.iter().any(|lane| lane.ends == ends) {
                self.open(ends, Timeout::Long);
            }
        }
        for lane in &self.lanes {
            lane.advance(&mut self.peers);
        }
        // A context that has yet to return to a new daemon would rightly miss a whole flap.
        for host in self.setting.hosts() {
            wait_until("the daemon to have the host's three contexts", || {
                host.uhca(["link", "show", "--json"]).succeed().stdout.contains("\"contexts\": 3")
            });
        }
    }

    pub fn long_lived(&self) -> [(&'static str, Pid); 3] {
        [
            ("peer 0", self.peers[0].process.pid()),
            ("peer 1", self.peers[1].process.pid()),
            ("daemon 0", self.daemons[0].pid()),
        ]
    }

    /// Ends the traffic, and gives the totals.
    pub fn finish(mut self) -> String {
        self.close(|_| true);
        self.setting.assert_carried(1);
        // One more flap shows that no stray event waits.
        for host in [0, 1] {
            for (state, event) in [("down", Watch::ERR), ("up", Watch::ACTIVE)] {
                self.uhca(host, &format!("link set {PORT} {state}"));
                self.expect_event(host, event);
            }
        }
        for peer in self.peers.drain(..) {
            peer.process.succeed();
        }
        let mut text = String::new();
        for (name, traffic) in ["shared memory", "RoCE"].iter().zip(&self.traffic) {
            let Traffic { lanes, requests, notices, atomics, bytes, timeouts, failed } = traffic;
            let _ = writeln!(
                text,
                "{name}: {requests} requests ({notices} with a receive, {atomics} atomic) and {} MB \
                 checked on {lanes} connections; {failed} requests failed, after {timeouts} timeouts",
                bytes / 1_000_000
            );
        }
        let faults = self.faults.iter().map(|(name, count)| format!("{name} {count}"));
        let faults = faults.collect::<Vec<_>>().join(", ");
        text + &format!("faults: {faults}\nport events checked: {}", self.events)
    }
}
