//! Random operations in both directions on an impaired wire, against a model that does each
//! at once.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use uhca_drivers::sim::{Impairments, Wire};
use uhca_engine::qp::{Attributes, MigState};
use uhca_engine::{Caller, CompletionOpcode, Data, Event, Opcode, SendRequest, Sge, Status};
use uhca_pages::counters::Counter;
use uhca_pages::device::PortState;
use uhca_wire::{AtomicOp, Extra, Mtu, Psn, QpType, Qpn};

use crate::migration::{self, Rails};
use crate::pair::{IOVA, MEMORY, Node, Options, Pair, QP};

/// A node's memory has four areas, so that the order of the two directions does not matter.
const AREA: usize = MEMORY / 4;
const SOURCE: usize = 0;
const FETCHED: usize = AREA;
const RECEIVED: usize = 2 * AREA;
const EXPOSED: usize = 3 * AREA;

type Outcome = (u64, CompletionOpcode, u32, Extra);

#[derive(Default)]
pub struct Model {
    memory: Vec<u8>,
    sends: Vec<Outcome>,
    receives: Vec<Outcome>,
    /// Receive requests that the peer's requests will need. They are posted late, for RNR's sake.
    unposted: VecDeque<(u64, Vec<Sge>)>,
    /// What reads since the last fence have asked of the peer's memory.
    unfenced: Vec<Range<usize>>,
}

impl Model {
    /// Fills the node's memory.
    pub fn of(node: &Node, random: &mut fastrand::Rng) -> Self {
        let mut memory = vec![0; MEMORY];
        random.fill(&mut memory);
        node.write(0, &memory);
        Self { memory, ..Self::default() }
    }

    pub fn post_receives(&mut self, node: &mut Node) {
        for (id, sges) in self.unposted.drain(..) {
            node.post_recv(id, &sges);
        }
    }

    pub fn assert_matches(&self, node: &Node) {
        let completions = node.completions();
        assert_eq!(completions.iter().find(|done| done.status != Status::Success), None);
        let outcomes = completions.iter().map(|done| (done.id, done.opcode, done.len, done.extra));
        let (receives, sends): (Vec<_>, Vec<_>) =
            outcomes.partition(|done| done.1 as u8 >= CompletionOpcode::Receive as u8);
        assert_eq!((&sends, &receives), (&self.sends, &self.receives));
        let first_difference =
            node.read(0, MEMORY).iter().zip(&self.memory).position(|(a, b)| a != b);
        assert_eq!(first_difference, None);
    }

    fn gather(&self, sges: &[Sge]) -> Vec<u8> {
        sges.iter()
            .flat_map(|sge| &self.memory[(sge.address - IOVA) as usize..][..sge.len as usize])
            .copied()
            .collect()
    }

    fn scatter(&mut self, sges: &[Sge], mut bytes: &[u8]) {
        for sge in sges {
            let (part, rest) = bytes.split_at(bytes.len().min(sge.len as usize));
            self.memory[(sge.address - IOVA) as usize..][..part.len()].copy_from_slice(part);
            bytes = rest;
        }
    }
}

/// Up to four entries of `len` bytes in all, each in its own quarter of an area.
fn list(random: &mut fastrand::Rng, node: &Node, area: usize, len: usize) -> Vec<Sge> {
    let mut cuts: Vec<_> =
        (0..random.usize(..4)).map(|_| random.usize(..=len)).chain([0, len]).collect();
    cuts.sort_unstable();
    let entry = |(index, cut): (usize, &[usize])| {
        node.sge(area + index * AREA / 4 + random.usize(..999), cut[1] - cut[0])
    };
    cuts.windows(2).enumerate().map(entry).collect()
}

/// Makes up a request of `node`, and applies it to the models.
pub fn invent(
    random: &mut fastrand::Rng,
    id: u64,
    [node, peer]: [&Node; 2],
    [own, other]: [&mut Model; 2],
) -> SendRequest {
    let kind = random.u8(..8);
    let len = match (kind, random.u8(..4)) {
        (5.., _) => 8,
        (_, 0) => random.usize(..3) * node.options.attributes.mtu.bytes(),
        (_, 1) => random.usize(..64),
        _ => random.usize(..15_000),
    };
    let offset = EXPOSED + if kind >= 5 { 8 * random.usize(..4) } else { random.usize(..20_000) };
    let remote = peer.remote(offset);
    let target = offset..offset + len;
    let is_rd_atomic = matches!(kind, 4..=6);
    let sges = list(random, node, if is_rd_atomic { FETCHED } else { SOURCE }, len);
    let bytes = own.gather(&sges);
    let before = other.memory[target.clone()].to_vec();
    let word = before.first_chunk().map_or(0, |word| u64::from_ne_bytes(*word));
    let immediate = (kind % 2 == 1).then(|| random.u32(..));
    let extra = immediate.map_or(Extra::None, Extra::Immediate);
    let operand = random.u64(..);
    let (opcode, completion_opcode, after) = match kind {
        0 | 1 => (Opcode::Send(extra), CompletionOpcode::Send, before.clone()),
        2 | 3 => (Opcode::Write { to: remote, immediate }, CompletionOpcode::Write, bytes.clone()),
        4 => (Opcode::Read(remote), CompletionOpcode::Read, before.clone()),
        5 => {
            let sum = word.wrapping_add(operand).to_ne_bytes().to_vec();
            (Opcode::Atomic(remote, AtomicOp::FetchAdd(operand)), CompletionOpcode::FetchAdd, sum)
        }
        6 => {
            let (compare, result) = if random.bool() { (word, operand) } else { (!word, word) };
            let op = AtomicOp::CompareSwap { compare, swap: operand };
            (
                Opcode::Atomic(remote, op),
                CompletionOpcode::CompareSwap,
                result.to_ne_bytes().to_vec(),
            )
        }
        _ => (Opcode::AtomicWrite(remote), CompletionOpcode::AtomicWrite, bytes.clone()),
    };
    // Without a fence, a read may see what a later request writes.
    let overlaps = |read: &Range<usize>| read.start < target.end && target.start < read.end;
    let fence = after != before && own.unfenced.iter().any(overlaps);
    if fence {
        own.unfenced.clear();
    }
    if kind == 4 {
        own.unfenced.push(target.clone());
    }
    other.memory[target].copy_from_slice(&after);
    if is_rd_atomic {
        own.scatter(&sges, &before);
    }
    if let 0 | 1 | 3 = kind {
        let room = len + random.usize(..50);
        let buffer = list(random, peer, RECEIVED, room);
        other.scatter(&buffer, if kind == 3 { &[] } else { &bytes });
        let completion_opcode =
            if kind == 3 { CompletionOpcode::ReceiveWrite } else { CompletionOpcode::Receive };
        other.receives.push((id, completion_opcode, len as u32, extra));
        other.unposted.push_back((id, buffer));
    }
    let signalled = random.bool();
    if signalled {
        own.sends.push((id, completion_opcode, len as u32, Extra::None));
    }
    let inline = !is_rd_atomic && len <= 512 && random.bool();
    let data = if inline { Data::Inline(bytes.into()) } else { Data::Sges(sges.into()) };
    SendRequest {
        id,
        opcode,
        data,
        signalled,
        fence,
        solicited: false,
        srqn: Qpn::new(0),
        injected: None,
    }
}

/// Where a quarter of the packets is lost, the work that is queued can take over ten seconds.
fn finish(pair: &mut Pair) {
    pair.run_for(Duration::from_secs(30));
    pair.settle();
}

/// Rearms the ends once both have migrated, or makes them migrate once both are armed.
/// Returns whether it has done that.
fn disturb(random: &mut fastrand::Rng, pair: &mut Pair, rails: &[Rails; 2]) -> bool {
    let side = random.usize(..2);
    match migration::mig_states(pair) {
        [MigState::Migrated, MigState::Migrated] => {
            // A packet that has long been under way on the other rail would ask to migrate back.
            pair.run_for(Wire::LATENCY * 7);
            rails[0].rearm(&mut pair.a);
            rails[1].rearm(&mut pair.b);
            false
        }
        [MigState::Armed, MigState::Armed] if random.bool() => {
            let node = if side == 0 { &mut pair.a } else { &mut pair.b };
            migration::set_mig_state(node, MigState::Migrated).unwrap();
            true
        }
        [MigState::Armed, MigState::Armed] => {
            let rail = rails[0].in_use(&pair.a);
            rails[side].set(rail, PortState::DOWN);
            finish(pair);
            rails[side].set(rail, PortState::ACTIVE);
            migration::mig_states(pair) != [MigState::Armed; 2]
        }
        _ => false,
    }
}

/// Returns how often the requesters went back without an RNR NAK, and how often the connection migrated.
fn check(options: Options, migrates: bool) -> (u64, usize) {
    let mut pair = Pair::new(options);
    // Only a medium that promises no loss takes requests at once. Timeouts must then repair any.
    let sends_at_once = options.seed % 2 == 1;
    pair.a.station.is_lossy = !sends_at_once || options.weather.loss > 0.05;
    let rails = Rails::add_to(&mut pair);
    let mut migrations = 0;
    let mut random = fastrand::Rng::with_seed(!options.seed);
    let [mut a, mut b] = [&pair.a, &pair.b].map(|node| Model::of(node, &mut random));
    for id in 0..80 {
        let (node, peer, models) = match random.bool() {
            true => (&mut pair.a, &mut pair.b, [&mut a, &mut b]),
            false => (&mut pair.b, &mut pair.a, [&mut b, &mut a]),
        };
        let mut request = invent(&mut random, id, [node, peer], models);
        if sends_at_once {
            node.engine
                .post_and_send(QP, &mut request, Caller::Leaving, &mut node.station)
                .unwrap();
        } else {
            node.engine.post_send(QP, request).unwrap();
        }
        let is_disturbed = migrates && id < 79 && random.u8(..4) == 0;
        for (node, model) in [(&mut pair.a, &mut a), (&mut pair.b, &mut b)] {
            if id == 79 || is_disturbed || random.u8(..3) == 0 {
                model.post_receives(node);
            }
        }
        if is_disturbed {
            migrations += usize::from(disturb(&mut random, &mut pair, &rails));
        }
        pair.run_for(Wire::LATENCY * random.u32(..12));
    }
    finish(&mut pair);
    for (node, model) in [(&pair.a, &a), (&pair.b, &b)] {
        model.assert_matches(node);
        let mut events = node.events();
        // A packet from before its sender was rearmed may be overtaken, and is then refused.
        events.retain(|event| !(migrates && *event == Event::PathMigrationError));
        assert_eq!(events, vec![Event::PathMigrated; migrations]);
    }
    let retries =
        |node: &Node| node.counted(Counter::Retries) - node.counted(Counter::RnrNaksReceived);
    (retries(&pair.a) + retries(&pair.b), migrations)
}

#[test]
fn requests_that_go_at_once_keep_their_order_with_the_rest() {
    for seed in (1..40).step_by(2) {
        let weather = Impairments { congestion: 0.1, ..Impairments::default() };
        assert_eq!(check(Options { seed, weather, ..Options::of(QpType::Rc) }, false).0, 0);
    }
}

#[test]
fn the_model_migrates_again_and_again() {
    let (_, migrations) = check(Options::of(QpType::Rc), true);
    assert!(migrations >= 5, "{migrations}");
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 200, rng_seed: RngSeed::Fixed(1), failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn rc_does_each_operation_once_and_in_order(
        seed: u64,
        chances in [0.0..0.25, 0.0..0.25, 0.0..0.25, 0.0..0.25, 0.0..1.0],
        before_wrap in 0..600u32,
        mtu in 1..=5u8,
        reads in 1..=8u8,
        migrates: bool,
    ) {
        let [loss, duplication, reordering, congestion, cohesion] = chances;
        let plain = Options::of(QpType::Rc);
        let psn = Psn::new(before_wrap.wrapping_neg());
        let attributes = Attributes {
            sq_psn: psn,
            rq_psn: psn,
            mtu: Mtu::from_code(mtu).unwrap(),
            max_rd_atomic: reads,
            max_dest_rd_atomic: reads,
            ..plain.attributes
        };
        let weather = Impairments { loss, duplication, reordering, congestion, cohesion };
        let (retries, _) = check(Options { attributes, seed, weather, ..plain }, migrates);
        prop_assert!(migrates || loss < 0.05 || retries > 0);
    }
}
