//! What goes wrong in each round, and what must follow from it.

use std::fmt;
use std::thread::sleep;
use std::time::{Duration, Instant};

use fastrand::Rng;
use uhca_tests::{Signal, Watch};

use crate::lane::{LONG_OUTAGE, Lane, Timeout};
use crate::world::{MORTAL_DAEMON, MORTAL_PEERS, PEERS, PORT, World, host_of, pairs};

/// The product gives a daemon up that dies more often in quick succession.
const MOST_COMEBACKS: u32 = 10;

#[derive(Debug, Clone, Copy)]
enum Fault {
    /// One end of the veth is set down, and so the other loses carrier.
    LinkDown {
        host: usize,
    },
    PortHeld {
        host: usize,
    },
    /// The chances are in percent.
    Packets {
        host: usize,
        loss: u8,
        duplicate: u8,
        reorder: u8,
        seed: u32,
    },
    Stopped {
        peer: usize,
    },
    Killed {
        peer: usize,
    },
    /// The peer ends the moment that it has seen a message from `sender`.
    Leaves {
        peer: usize,
        sender: usize,
        how: u8,
    },
    /// The peer takes the memory of all its regions away from their addresses.
    Unmaps {
        peer: usize,
    },
    /// The daemon's restart is all.
    None,
}

pub struct Round {
    fault: Fault,
    /// Ends the daemon while the fault lasts.
    restart: Option<Signal>,
    /// Whether a killed daemon is left to come back by itself.
    unaided: bool,
    /// Whether the fault lasts until each short-timeout lane that it cuts has timed out.
    until_broken: bool,
    /// How long traffic runs before the fault, and the least that it lasts.
    pauses: [Duration; 2],
}

impl Fault {
    fn name(self) -> Option<&'static str> {
        Some(match self {
            Self::LinkDown { .. } => "link flaps",
            Self::PortHeld { .. } => "port holds",
            Self::Packets { .. } => "spells of loss",
            Self::Stopped { .. } => "peers stopped",
            Self::Killed { .. } => "peers killed",
            Self::Leaves { .. } => "sudden exits",
            Self::Unmaps { .. } => "peers unmapping their regions",
            Self::None => return None,
        })
    }

    fn touches(self, ends: [usize; 2]) -> bool {
        match self {
            Self::LinkDown { .. } => true,
            Self::PortHeld { host } | Self::Packets { host, .. } => {
                ends.map(host_of).contains(&host)
            }
            Self::Stopped { peer }
            | Self::Killed { peer }
            | Self::Leaves { peer, .. }
            | Self::Unmaps { peer } => ends.contains(&peer),
            Self::None => false,
        }
    }

    fn cuts(self) -> bool {
        !matches!(self, Self::Packets { .. } | Self::Unmaps { .. } | Self::None)
    }

    /// Whether the lane must survive, however short its timeout and however long the fault.
    fn spares(self, lane: &Lane) -> bool {
        matches!(self, Self::Stopped { .. }) && !lane.is_on_the_wire()
    }

    fn silences(self, one: usize) -> bool {
        matches!(self, Self::Stopped { peer } | Self::Killed { peer } | Self::Leaves { peer, .. } if peer == one)
    }

    fn begin(self, world: &mut World) {
        match self {
            Self::LinkDown { host } => drop(world.host(host).ip("link set v0 down")),
            Self::PortHeld { host } => world.uhca(host, &format!("link set {PORT} down")),
            Self::Packets { host, loss, duplicate, reorder, seed } => {
                let chances =
                    format!("--loss {loss}% --duplicate {duplicate}% --reorder {reorder}%");
                world.uhca(host, &format!("inject packets {PORT} {chances} --seed {seed}"));
            }
            Self::Stopped { peer } => world.peers[peer].process.signal(Signal::SIGSTOP),
            Self::Killed { peer } => world.peers[peer].process.signal(Signal::SIGKILL),
            Self::Leaves { peer, sender, how } => {
                let is_theirs =
                    |lane: &&mut Lane| lane.ends.contains(&peer) && lane.ends.contains(&sender);
                let lane = world.lanes.iter_mut().find(is_theirs).expect("a long-timeout lane");
                let side = usize::from(lane.ends[1] == peer);
                let answer = lane.ask(&mut world.peers, side, "leave", &how.to_string());
                lane.seen_by_leaver = answer["seen"].as_u64().expect("a count");
            }
            Self::Unmaps { peer } => {
                for lane in world.lanes.iter().filter(|lane| lane.ends.contains(&peer)) {
                    lane.ask(&mut world.peers, usize::from(lane.ends[1] == peer), "unmap", "");
                }
            }
            Self::None => {}
        }
        self.expect_events(world, Watch::ERR);
    }

    fn end(self, world: &mut World) {
        match self {
            Self::LinkDown { host } => drop(world.host(host).ip("link set v0 up")),
            Self::PortHeld { host } => world.uhca(host, &format!("link set {PORT} up")),
            Self::Packets { host, .. } => {
                world.uhca(host, &format!("inject packets {PORT} --clear"))
            }
            Self::Stopped { peer } => world.peers[peer].process.signal(Signal::SIGCONT),
            Self::Killed { peer } | Self::Leaves { peer, .. } => world.replace(peer),
            Self::Unmaps { .. } | Self::None => {}
        }
    }

    fn ends_without_daemon(self) -> bool {
        matches!(self, Self::LinkDown { .. } | Self::Stopped { .. })
    }

    fn expect_events(self, world: &mut World, event: &str) {
        match self {
            Self::LinkDown { .. } => (0..2).for_each(|host| world.expect_event(host, event)),
            Self::PortHeld { host } => world.expect_event(host, event),
            _ => {}
        }
    }
}

impl Round {
    /// Every eight rounds have each kind of fault once, so that a short run meets them all.
    pub fn draw(mut rng: Rng) -> impl Iterator<Item = Self> {
        std::iter::repeat_with(move || {
            let (loss, duplicate, reorder) = (rng.u8(1..=5), rng.u8(..=5), rng.u8(..=5));
            let mut faults = [
                Fault::LinkDown { host: rng.usize(..2) },
                Fault::PortHeld { host: rng.usize(..2) },
                Fault::Packets {
                    host: rng.usize(..2),
                    loss,
                    duplicate,
                    reorder,
                    seed: rng.u32(..),
                },
                Fault::Stopped { peer: rng.usize(..PEERS) },
                Fault::Killed { peer: MORTAL_PEERS[rng.usize(..2)] },
                Fault::Leaves {
                    peer: MORTAL_PEERS[rng.usize(..2)],
                    sender: rng.usize(..2),
                    how: rng.u8(..3),
                },
                Fault::Unmaps { peer: rng.usize(..PEERS) },
                Fault::None,
            ];
            rng.shuffle(&mut faults);
            faults.map(|fault| {
                let restarts = matches!(fault, Fault::None) || rng.u8(..3) == 0;
                let signal = if rng.u8(..4) == 0 { Signal::SIGTERM } else { Signal::SIGKILL };
                Self {
                    fault,
                    restart: restarts.then_some(signal),
                    unaided: restarts && signal == Signal::SIGKILL && rng.u8(..3) > 0,
                    until_broken: fault.cuts() && rng.u8(..3) > 0,
                    pauses: [100, 400].map(|most| Duration::from_millis(rng.u64(..most))),
                }
            })
        })
        .flatten()
    }

    pub fn play(&self, world: &mut World) {
        let fault = self.fault;
        for ends in pairs().filter(|&ends| fault.touches(ends)) {
            world.open(ends, Timeout::Short);
        }
        world
            .lanes
            .iter_mut()
            .filter(|lane| fault.spares(lane))
            .for_each(|it| it.may_break = false);
        sleep(self.pauses[0]);

        let start = Instant::now();
        fault.begin(world);
        let unaided = self.unaided && world.comebacks < MOST_COMEBACKS;
        if unaided {
            world.crash_daemon();
        } else if let Some(signal) = self.restart {
            world.end_daemon(signal);
        }
        sleep(self.pauses[1]);
        self.check_traffic(world);
        let ends_first = fault.ends_without_daemon();
        if ends_first {
            fault.end(world);
        }
        if unaided {
            world.await_daemon();
        } else if self.restart.is_some() {
            world.start_daemon();
        }
        if !ends_first {
            fault.end(world);
        }
        fault.expect_events(world, Watch::ACTIVE);

        if fault.cuts() && start.elapsed() > LONG_OUTAGE {
            for lane in &mut world.lanes {
                lane.may_break |= fault.touches(lane.ends) && !fault.spares(lane);
            }
        }
        let restart = if unaided { "daemon deaths with no help" } else { "daemon restarts" };
        for name in fault.name().into_iter().chain(self.restart.map(|_| restart)) {
            *world.faults.entry(name).or_default() += 1;
        }
        world.settle();
    }

    /// While the fault lasts, lanes that it does not cut go on, also with no daemon.
    fn check_traffic(&self, world: &mut World) {
        for lane in &world.lanes {
            if !(self.fault.cuts() && self.fault.touches(lane.ends)) {
                lane.advance(&mut world.peers);
            } else if self.until_broken
                && lane.timeout == Timeout::Short
                && !self.fault.spares(lane)
            {
                for side in (0..2).filter(|&side| !self.fault.silences(lane.ends[side])) {
                    lane.ask(&mut world.peers, side, "break", "");
                }
            }
        }
    }
}

impl fmt::Display for Round {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let fault = self.fault.name().map(|_| format!("{:?}", self.fault));
        let until = self.until_broken.then(|| "until QPs time out".to_owned());
        let restart = self.restart.map(|signal| format!("{signal} to daemon {MORTAL_DAEMON}"));
        let unaided = self.unaided.then(|| "with no help".to_owned());
        f.write_str(
            &[fault, until, restart, unaided].into_iter().flatten().collect::<Vec<_>>().join(", "),
        )
    }
}
