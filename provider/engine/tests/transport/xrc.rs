//! One XRC receive QP in two engines, as in two processes. The first has two SRQs, each with its own
//! CQ and protection domain, and the second has one.

use std::sync::Arc;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use uhca_drivers::sim::{Impairments, Wire};
use uhca_engine::qp::xrc::{Domain, Member, XrcSrq};
use uhca_engine::qp::{Attributes, Mask, MigState, State};
use uhca_engine::{Caller, Event, Opcode, SendRequest, Status};
use uhca_hal::Queue;
use uhca_pages::counters::Counter;
use uhca_pages::device::PortState;
use uhca_pages::directory::Block;
use uhca_pages::shared::{Page, Rights};
use uhca_pages::xrc::{DomainPage, Landing};
use uhca_wire::{Mtu, Psn, QpType, Qpn};

use crate::migration::Rails;
use crate::model::{Model, invent};
use crate::pair::{MEMORY, Node, Options, Pair, QP, SEND, request};

const BLOCK: Block = Block(9);
const RECEIVE_QP: Qpn = Qpn::new(0x9005);
/// The engine of each SRQ.
const ENGINES: [usize; 3] = [0, 1, 0];
/// A requester waits before it turns to another block.
const APART: [u32; 3] = [0x2000, 0x3000, 0x2001];
/// Here it sends on without waiting, as another vendor's adapter would.
const TOGETHER: [u32; 3] = [0x2000, 0x2001, 0x2002];

struct Host {
    /// `a` sends, and the queue of `b` serves both engines.
    pair: Pair,
    domain: Domain,
    rails: [Rails; 2],
    /// Each has an SRQ, a CQ and memory.
    owners: [Node; 3],
    srqns: [Qpn; 3],
    /// The chance that an engine lets its turn to transmit pass.
    laziness: f64,
    random: fastrand::Rng,
}

impl Host {
    fn new(options: Options, srqns: [u32; 3]) -> Self {
        let srqns = srqns.map(Qpn::new);
        let attributes = Attributes { destination: RECEIVE_QP, ..options.attributes };
        let sender = Options { qp_type: QpType::XrcSend, receives: false, attributes, ..options };
        let mut pair = Pair::unlike([sender, options]);
        let rails = Rails::add_to(&mut pair);
        let (page, _) = Page::create("xrcd", DomainPage::WORDS, Rights::ReadWrite).unwrap();
        let domain = Domain { block: BLOCK, page: Arc::new(page) };
        let mut owners = [(); 3].map(|()| Pair::new(Options { srq: true, ..options }).b);
        owners[2].key = owners[0].keys.register(owners[2].region).unwrap();
        for (index, engine) in ENGINES.into_iter().enumerate() {
            let is_others =
                move |number| (0..3).any(|it| srqns[it] == number && ENGINES[it] != engine);
            let ports = rails[1].ports();
            if index == engine {
                let member =
                    Member { domain: domain.clone(), ports, is_elsewhere: Box::new(is_others) };
                owners[engine].engine.join_domain(member);
            }
            let queue = owners[index].srq.clone().unwrap();
            queue.modify(Some(100), None).unwrap();
            let srq = XrcSrq { domain: BLOCK, queue, cq: owners[index].cq.clone() };
            owners[engine].engine.add_srq(srqns[index], srq).unwrap();
        }
        domain.create_qp(RECEIVE_QP);
        let creator = &mut owners[0];
        creator.engine.replicate(RECEIVE_QP).unwrap();
        creator.qp = RECEIVE_QP;
        creator.bring_to(State::Rtr);
        let random = fastrand::Rng::with_seed(options.seed);
        Self { pair, domain, rails, owners, srqns, laziness: 0.0, random }
    }

    fn plain() -> Self {
        Self::new(Options::of(QpType::Rc), APART)
    }

    fn post(&mut self, srq: usize, request: SendRequest) {
        let request = SendRequest { srqn: self.srqns[srq], ..request };
        self.pair.a.engine.post_send(QP, request).unwrap();
    }

    fn step(&mut self) {
        let Pair { wire, a, b } = &mut self.pair;
        a.step();
        b.station.receive(&mut |arrival| {
            let srq = self.srqns.iter().position(|it| *it == arrival.header.srqn);
            self.owners[ENGINES[srq.unwrap_or(0)]].engine.receive(arrival);
        });
        for owner in &mut self.owners[..2] {
            if self.random.f64() >= self.laziness {
                owner.engine.transmit(Caller::Leaving, &mut b.station);
            }
        }
        let is_busy = [&*a, &self.owners[0], &self.owners[1]].iter().any(|it| !it.engine.is_idle());
        let soon = is_busy.then(|| wire.now() + Wire::LATENCY);
        let next = [soon, wire.next_arrival(), a.engine.deadline()].into_iter().flatten().min();
        wire.advance(next.unwrap_or_default());
    }

    fn settle(&mut self) {
        for _ in 0..100_000 {
            self.step();
            let mut nodes = self.owners.iter().chain([&self.pair.a]);
            if self.pair.wire.in_flight() == 0
                && nodes.all(|it| it.engine.is_idle() && it.engine.deadline().is_none())
            {
                return;
            }
        }
        panic!("the transfer does not end");
    }

    fn events(&self) -> Vec<Event> {
        self.domain.take_events(RECEIVE_QP, &mut 0).collect()
    }
}

fn check(options: Options, srqns: [u32; 3], laziness: f64) {
    let mut host = Host { laziness, ..Host::new(options, srqns) };
    let mut random = fastrand::Rng::with_seed(!options.seed);
    let mut own = Model::of(&host.pair.a, &mut random);
    let mut models = host.owners.each_ref().map(|owner| Model::of(owner, &mut random));
    for id in 0..60 {
        let srq = random.usize(..3);
        let nodes = [&host.pair.a, &host.owners[srq]];
        let request = invent(&mut random, id, nodes, [&mut own, &mut models[srq]]);
        host.post(srq, request);
        if id == 59 || random.u8(..3) == 0 {
            host.owners.iter_mut().zip(&mut models).for_each(|(it, model)| model.post_receives(it));
        }
        (0..random.u8(..6)).for_each(|_| host.step());
    }
    host.settle();
    own.assert_matches(&host.pair.a);
    host.owners.iter().zip(&models).for_each(|(owner, model)| model.assert_matches(owner));
    assert_eq!(host.events(), [Event::CommunicationEstablished]);
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 100,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn xrc_does_each_operation_once_and_in_order(
        seed: u64,
        chances in [0.0..0.2, 0.0..0.25, 0.0..0.25, 0.0..0.25, 0.0..1.0, 0.0..0.7],
        before_wrap in 0..600u32,
        mtu in 1..=5u8,
        waits: bool,
    ) {
        let [loss, duplication, reordering, congestion, cohesion, laziness] = chances;
        let plain = Options::of(QpType::Rc);
        let psn = Psn::new(before_wrap.wrapping_neg());
        let mtu = Mtu::from_code(mtu).unwrap();
        let attributes = Attributes { sq_psn: psn, rq_psn: psn, mtu, ..plain.attributes };
        let weather = Impairments { loss, duplication, reordering, congestion, cohesion };
        let options = Options { attributes, seed, weather, ..plain };
        check(options, if waits { APART } else { TOGETHER }, laziness);
    }
}

#[test]
fn a_requester_waits_only_before_an_srq_of_another_block() {
    let mut host = Host::plain();
    for srq in [0, 2, 1] {
        host.owners[srq].post_recv(srq as u64, &[]);
        host.post(srq, request(srq as u64, SEND, &[]));
    }
    host.pair.a.step();
    assert_eq!(host.pair.a.counted(Counter::TxPackets), 2);
    host.settle();
    assert_eq!(host.pair.a.outcomes(), [0, 2, 1].map(|id| (id, Status::Success)));
}

#[test]
fn a_key_counts_only_with_an_srq_of_its_protection_domain() {
    let mut host = Host::plain();
    let read = Opcode::Read(host.owners[2].remote(0));
    for srq in [2, 0] {
        host.post(srq, request(srq as u64, read, &[host.pair.a.sge(0, MEMORY / 4)]));
    }
    host.settle();
    assert_eq!(host.pair.a.outcomes(), [(2, Status::Success), (0, Status::RemoteAccess)]);
    assert_eq!(host.events(), [Event::CommunicationEstablished, Event::QpAccessError]);
}

#[test]
fn a_failure_in_one_engine_flushes_the_half_filled_receive_of_another() {
    let mut host = Host::plain();
    host.owners[1].post_recv(7, &[host.owners[1].sge(0, MEMORY)]);
    host.post(1, request(1, SEND, &[host.pair.a.sge(0, MEMORY)]));
    (0..2).for_each(|_| host.step());
    host.owners[0].modify(State::Error, Mask::empty()).unwrap();
    host.owners[1].engine.follow_domain(BLOCK);
    assert_eq!(host.owners[1].outcomes(), [(7, Status::Flushed)]);
    host.settle();
    assert_eq!(host.pair.a.outcomes(), [(1, Status::RetryExceeded)]);
}

/// The requester has had the receipt for a write, whose process has come no further.
#[test]
fn a_landing_write_counts_only_once_its_process_has_ended() {
    for (srqn, status) in [(0x7000, Status::Success), (APART[0], Status::RetryExceeded)] {
        let mut host = Host::plain();
        let sender = &mut host.pair.a;
        let next_psn = sender.options.attributes.sq_psn + 3;
        sender.options.attributes.sq_psn = next_psn;
        sender.bring_to(State::Rts);
        let landing = Landing { srqn, next_psn: next_psn.get() };
        host.domain.page().slot(RECEIVE_QP.get()).begin_landing(landing);
        host.owners[1].post_recv(1, &[]);
        host.post(1, request(1, SEND, &[]));
        host.settle();
        assert_eq!(host.pair.a.outcomes(), [(1, status)]);
    }
}

#[test]
fn all_engines_follow_a_migration_that_one_has_seen() {
    let mut host = Host::plain();
    host.owners[0].modify(State::Rts, Mask::SQ_PSN | Mask::TIMEOUT).unwrap();
    for rail in [0, 1] {
        host.rails[0].rearm(&mut host.pair.a);
        host.rails[1].rearm(&mut host.owners[0]);
        for (step, srq) in [1, 1, 0, 2].into_iter().enumerate() {
            if step == 1 {
                assert_eq!(
                    crate::migration::attributes(&host.owners[0]).mig_state,
                    MigState::Armed
                );
                host.rails[1].set(rail, PortState::DOWN);
            }
            host.owners[srq].post_recv(1, &[]);
            host.post(srq, request(2, SEND, &[]));
            host.settle();
            assert_eq!(host.pair.a.outcomes(), [(2, Status::Success)]);
            assert_eq!(host.owners[srq].outcomes(), [(1, Status::Success)]);
        }
        host.rails[1].set(rail, PortState::ACTIVE);
    }
    assert_eq!([host.events(), host.pair.a.events()], [[Event::PathMigrated; 2]; 2]);
}
