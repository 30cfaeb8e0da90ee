//! The congestion window that all queue pairs to one peer share.

use std::time::Duration;

use uhca_drivers::sim::{Impairments, Wire};
use uhca_engine::{Opcode, Status};
use uhca_pages::counters::Counter;
use uhca_pages::device::PortState;
use uhca_wire::{QpType, Qpn};

use crate::pair::{Options, Pair, SEND};

const QPS: u32 = 200;
const LEN: usize = 16 * 1024;
const BUFFER: usize = 2 * 208 * 1024;
/// What Linux charges a socket for a packet of the least MTU.
const CHARGE: usize = 1280;
const TIMEOUT: Duration = Duration::from_nanos(4096 << 14);

fn crowd(options: Options) -> Pair {
    let mut pair = Pair::new(options);
    for node in [&mut pair.a, &mut pair.b] {
        node.station.receive_buffer = Some(BUFFER);
        for number in 0..QPS {
            node.add_qp(Qpn::new(number + 2));
        }
    }
    pair
}

fn post_on_each(pair: &mut Pair, opcode: Opcode) {
    for number in 0..QPS {
        for node in [&mut pair.a, &mut pair.b] {
            node.qp = Qpn::new(number + 2);
        }
        pair.b.post_recv(0, &[pair.b.sge(0, LEN)]);
        pair.a.post(number.into(), opcode, &[pair.a.sge(0, LEN)]);
    }
}

fn count(pair: &Pair, status: Status) -> u32 {
    pair.a.outcomes().iter().filter(|(_, found)| *found == status).count() as u32
}

#[test]
fn no_more_is_in_flight_than_the_peers_buffer_holds() {
    for (qp_type, is_read) in [(QpType::Rc, false), (QpType::Rc, true), (QpType::Uc, false)] {
        let mut pair = crowd(Options::of(qp_type));
        let opcode = if is_read { Opcode::Read(pair.b.remote(0)) } else { SEND };
        post_on_each(&mut pair, opcode);
        let mut most = 0;
        while pair.a.cq.len() < QPS as usize {
            pair.run_for(Wire::LATENCY);
            most = most.max(pair.wire.in_flight());
        }
        assert!((BUFFER / 8..BUFFER * 3 / 4).contains(&(most * CHARGE)), "{most} packets");
        pair.settle();
        assert_eq!((count(&pair, Status::Success), pair.a.counted(Counter::Retries)), (QPS, 0));
        assert_eq!(pair.b.cq.len(), if is_read { 0 } else { QPS as usize });
    }
}

#[test]
fn every_queue_pair_gets_through_loss() {
    for seed in 0..10 {
        let weather = Impairments {
            loss: 0.02,
            reordering: 0.02,
            congestion: 0.05,
            ..Impairments::default()
        };
        let mut pair = crowd(Options { seed, weather, ..Options::of(QpType::Rc) });
        let opcode = if seed % 2 == 0 { Opcode::Read(pair.b.remote(0)) } else { SEND };
        post_on_each(&mut pair, opcode);
        pair.settle();
        assert_eq!(count(&pair, Status::Success), QPS, "seed {seed}");
    }
}

#[test]
fn waiting_for_room_uses_no_retry() {
    let mut options = Options::of(QpType::Rc);
    options.attributes.retry_count = 0;
    let mut pair = crowd(options);
    post_on_each(&mut pair, SEND);
    while pair.a.cq.len() < QPS as usize {
        pair.a.step();
        pair.wire.advance(pair.wire.now() + TIMEOUT / 4);
        pair.b.step();
        pair.wire.advance(pair.wire.now() + Wire::LATENCY);
    }
    assert!(pair.wire.now() > 8 * TIMEOUT);
    assert_eq!(count(&pair, Status::Success), QPS);
}

#[test]
fn all_time_out_together_when_the_peer_is_dead() {
    let mut pair = crowd(Options::of(QpType::Rc));
    pair.b.set_port(PortState::DOWN);
    post_on_each(&mut pair, SEND);
    pair.run_for(10 * TIMEOUT);
    assert_eq!(count(&pair, Status::RetryExceeded), QPS);
}

#[test]
fn queue_pairs_that_wait_for_ever_do_not_keep_the_window() {
    let mut options = Options::of(QpType::Rc);
    options.attributes.timeout = 0;
    let mut pair = crowd(options);
    post_on_each(&mut pair, SEND);
    for number in 0..5 {
        pair.b.engine.destroy_qp(Qpn::new(number + 2)).unwrap();
    }
    pair.run_for(Duration::from_millis(500));
    assert_eq!(count(&pair, Status::Success), QPS - 5);
}

#[test]
fn uc_waits_only_once_for_a_peer_that_gives_no_credit() {
    let mut pair = crowd(Options::of(QpType::Uc));
    pair.b.set_port(PortState::DOWN);
    post_on_each(&mut pair, SEND);
    pair.run_for(Duration::from_millis(500));
    assert_eq!(count(&pair, Status::Success), QPS);
}
