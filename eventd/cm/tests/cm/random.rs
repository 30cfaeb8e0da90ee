//! Programs that act at random, on a network that loses, duplicates and reorders, with managers
//! that are restarted.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use uhca_control::cm::{Action, CmEventKind as Kind, ConnParam, QpParams, Transport};

use crate::world::*;

/// What a program knows of its id.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Phase {
    Asking,
    Asked,
    Accepted,
    Answered,
    Connected,
    Disconnected,
    Over,
    Destroyed,
}

#[derive(Debug)]
struct Side {
    phase: Phase,
    transport: Transport,
    qpn: u32,
    /// From the time when the connection came about.
    qp_params: Option<QpParams>,
}

struct Programs {
    world: World,
    sides: BTreeMap<Id, Side>,
    random: Rng,
}

impl Programs {
    /// Each side has a QP number of its own, by which its peer names it.
    fn add(&mut self, id: Id, phase: Phase, transport: Transport) -> u32 {
        let qpn = self.sides.len() as u32 + 2;
        assert!(self.sides.insert(id, Side { phase, transport, qpn, qp_params: None }).is_none());
        qpn
    }

    fn dial(&mut self) {
        let transport = if self.random.u8(..4) == 0 { Transport::Ud } else { Transport::Rc };
        let host = self.random.usize(..2);
        let target = if self.random.u8(..5) == 0 { host } else { 1 - host };
        let id = self.world.routed(host, transport, service(target));
        let qpn = self.add(id, Phase::Asking, transport);
        self.world.act(id, Action::Connect(param(qpn)));
    }

    fn take_events(&mut self) {
        use Phase::*;
        for (host, event) in std::mem::take(&mut self.world.events) {
            if let Some(handle) = event.new_handle {
                let transport = self.world.describe((host, handle)).transport;
                self.add((host, handle), Asked, transport);
                continue;
            }
            let side = self.sides.get_mut(&(host, event.handle)).unwrap();
            let is_datagram = side.transport == Transport::Ud;
            side.phase = match (side.phase, event.kind, is_datagram) {
                (Asking, Kind::Established | Kind::Unreachable, true) => Over,
                (Asking, Kind::ConnectResponse, false) => Answered,
                (Accepted, Kind::Established, false) => Connected,
                (Asking | Accepted, Kind::Unreachable, false) => Over,
                (Asking | Asked | Accepted | Answered | Connected, Kind::Rejected, false) => Over,
                (Accepted | Connected, Kind::Disconnected, false) => Disconnected,
                (Disconnected, Kind::TimewaitExit, false) => Over,
                _ => panic!("{event:?} for {side:?}"),
            };
            if matches!(side.phase, Answered | Connected) {
                side.qp_params = self.world.describe((host, event.handle)).qp_params;
            }
        }
    }

    /// Mostly the step that is due, and sometimes any other.
    fn act(&mut self) {
        use Phase::*;
        let live = self.sides.iter_mut().filter(|(_, side)| side.phase != Destroyed);
        let Some((&id, side)) = self.random.choice(live.collect::<Vec<_>>()) else { return };
        let depths = (self.random.u8(..16), self.random.u8(..16));
        let offer = ConnParam {
            responder_resources: depths.0,
            initiator_depth: depths.1,
            ..param(side.qpn)
        };
        let is_datagram = side.transport == Transport::Ud;
        let (action, next) = match (self.random.u8(..20), side.phase) {
            (0, _) | (5.., Over) => (Action::Destroy, Destroyed),
            (1, _) => (Action::Reject { reason: 28, private: Vec::new() }, Over),
            (2, phase) | (5..12, phase @ (Connected | Disconnected)) => (Action::Disconnect, phase),
            (3, _) | (5.., Answered) => (Action::Accept(None), Connected),
            (4, _) | (5.., Asked) => {
                (Action::Accept(Some(offer)), if is_datagram { Over } else { Accepted })
            }
            _ => return,
        };
        let is_allowed = match (&action, side.phase) {
            (Action::Reject { .. }, Asking) => !is_datagram,
            (Action::Reject { .. }, phase) => matches!(phase, Asked | Accepted | Answered),
            (Action::Accept(None), phase) => phase == Answered,
            (Action::Accept(_), phase) => phase == Asked,
            _ => true,
        };
        let expected = if is_allowed { Ok(()) } else { Err(libc::EINVAL) };
        assert_eq!(self.world.attempt(id, action.clone()), expected, "{action:?} for {side:?}");
        if is_allowed {
            side.phase = next;
        }
    }

    /// Returns how many connections came about on both sides.
    fn check_agreements(&self) -> usize {
        let agreed = self.sides.values().filter_map(|side| Some((side.qpn, side.qp_params?)));
        let agreed: BTreeMap<_, _> = agreed.collect();
        let mut ends = 0;
        for (qpn, ours) in &agreed {
            if let Some(theirs) = agreed.get(&ours.remote_qpn) {
                assert_eq!(theirs.remote_qpn, *qpn);
                assert_agreed(*ours, *theirs);
                ends += 1;
            }
        }
        ends / 2
    }
}

fn run(seed: u64, loss_percent: u8, longest_delay_millis: u64) -> usize {
    let (mut world, mut random) = (World::new(seed), Rng::with_seed(seed.rotate_left(17)));
    let mut chance = random.fork();
    world.fate = Box::new(move |_| {
        let copies = 1 + usize::from(chance.u8(..5) == 0);
        let copies = if chance.u8(..100) < loss_percent { 0 } else { copies };
        (0..copies).map(|_| Duration::from_millis(chance.u64(..=longest_delay_millis))).collect()
    });
    for host in [CLIENT, SERVER] {
        world.listen(host, Transport::Rc, 2);
        world.listen(host, Transport::Ud, 2);
    }
    let mut programs = Programs { world, sides: BTreeMap::new(), random };
    for _ in 0..400 {
        match programs.random.u8(..40) {
            0..3 => programs.dial(),
            3 => programs.world.pass(Duration::from_millis(programs.random.u64(..20_000))),
            4..14 => programs.world.pass(Duration::from_millis(programs.random.u64(..500))),
            14 => programs.world.restart(programs.random.usize(..2), programs.random.u64(..)),
            _ => programs.act(),
        }
        programs.take_events();
    }
    // Longer than all retries with an MRA each: whoever waits for the peer has heard by then.
    programs.world.pass(Duration::from_secs(3600));
    programs.take_events();
    let waiting = |side: &&Side| matches!(side.phase, Phase::Asking | Phase::Accepted);
    assert_eq!(programs.sides.values().filter(waiting).count(), 0, "{:?}", programs.sides);
    let connections = programs.check_agreements();
    programs.world.finish();
    connections
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 200,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn events_are_legal_and_the_sides_agree(
        seed: u64,
        loss_percent in 0..70_u8,
        delay in prop::sample::select(vec![1, 300, 4000_u64]),
    ) {
        run(seed, loss_percent, delay);
    }
}

#[test]
fn the_random_programs_do_get_connected() {
    let connections: usize = (0..10).map(|seed| run(seed, 20, 300)).sum();
    assert!(connections > 30, "only {connections}");
}
