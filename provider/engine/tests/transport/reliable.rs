//! RC's timers and limits.

use std::time::Duration;

use uhca_drivers::sim::{Impairments, Wire};
use uhca_engine::qp::State;
use uhca_engine::{Caller, Event, Opcode, Status};
use uhca_pages::counters::Counter;
use uhca_pages::device::PortState;
use uhca_wire::{Mtu, QpType};

use crate::pair::{Options, Pair, SEND};

/// The period of timeout code 14.
const TIMEOUT: Duration = Duration::from_nanos(4096 << 14);

#[test]
fn a_clean_wire_needs_no_retry() {
    let mut pair = Pair::of(QpType::Rc);
    pair.b.post_recv(9, &[pair.b.sge(0, 200_000)]);
    pair.a.post(1, SEND, &[pair.a.sge(0, 200_000)]);
    pair.a.post(2, Opcode::Read(pair.b.remote(0)), &[pair.a.sge(0, 200_000)]);
    pair.settle();
    assert_eq!(pair.a.outcomes(), [(1, Status::Success), (2, Status::Success)]);
    assert_eq!((pair.a.counted(Counter::Retries), pair.b.counted(Counter::RxBytes)), (0, 200_000));
}

#[test]
fn a_port_that_stays_down_exhausts_the_retries_and_flushes_the_rest() {
    for own_port in [true, false] {
        let mut pair = Pair::of(QpType::Rc);
        (if own_port { &pair.a } else { &pair.b }).set_port(PortState::DOWN);
        pair.a.post(1, SEND, &[]);
        pair.a.post(2, SEND, &[]);
        pair.a.post_recv(3, &[]);
        pair.run_for(8 * TIMEOUT - Duration::from_nanos(1));
        assert_eq!(pair.a.outcomes(), []);
        pair.run_for(TIMEOUT);
        let flushed = [(1, Status::RetryExceeded), (2, Status::Flushed), (3, Status::Flushed)];
        assert_eq!((pair.a.outcomes(), pair.a.state()), (flushed.into(), State::Error));
        assert_eq!(pair.a.counted(Counter::AckTimeouts), 8);
    }
}

#[test]
fn an_outage_within_the_budget_costs_only_time() {
    let mut pair = Pair::of(QpType::Rc);
    for id in 0..3 {
        pair.a.set_port(PortState::DOWN);
        pair.b.post_recv(id, &[]);
        pair.a.post(id, SEND, &[]);
        pair.run_for(6 * TIMEOUT);
        pair.a.set_port(PortState::ACTIVE);
        pair.settle();
        assert_eq!([pair.a.outcomes(), pair.b.outcomes()], [[(id, Status::Success)]; 2]);
    }
}

#[test]
fn only_a_path_that_has_lost_packets_is_probed_before_the_timeout() {
    let mut pair = Pair::of(QpType::Rc);
    // The first loss takes a timeout. So does one that comes long after the last.
    for (pause, timeouts) in [(0, 1), (1, 1), (60, 2)] {
        pair.wire.advance(pair.wire.now() + Duration::from_secs(pause));
        lose_one_request(&mut pair);
        assert_eq!(pair.a.counted(Counter::AckTimeouts), timeouts);
    }
}

fn lose_one_request(pair: &mut Pair) {
    pair.b.set_port(PortState::DOWN);
    pair.a.post(1, Opcode::Write { to: pair.b.remote(0), immediate: None }, &[]);
    pair.run_for(TIMEOUT / 100);
    pair.b.set_port(PortState::ACTIVE);
    pair.settle();
    assert_eq!(pair.a.outcomes(), [(1, Status::Success)]);
}

#[test]
fn a_medium_that_turns_lossy_is_probed_though_the_timer_already_runs() {
    let mut pair = Pair::of(QpType::Rc);
    let write = Opcode::Write { to: pair.b.remote(0), immediate: None };
    pair.a.station.is_lossy = false;
    pair.a.post(1, write, &[]);
    pair.run_for(TIMEOUT / 100);

    // The third request shows that the second was lost, and the repeats are lost as well.
    pair.a.station.is_lossy = true;
    for (id, state) in [(2, PortState::DOWN), (3, PortState::ACTIVE)] {
        pair.b.set_port(state);
        pair.a.post(id, write, &[]);
        pair.a.step();
        pair.wire.advance(pair.wire.now() + Wire::LATENCY);
        pair.b.step();
    }
    pair.b.set_port(PortState::DOWN);
    pair.run_for(TIMEOUT / 100);
    assert_eq!(pair.a.outcomes(), [(1, Status::Success)]);
    pair.b.set_port(PortState::ACTIVE);
    pair.settle();
    assert_eq!(pair.a.outcomes(), [(2, Status::Success), (3, Status::Success)]);
    assert_eq!(pair.a.counted(Counter::AckTimeouts), 0);
}

#[test]
fn a_slow_peer_causes_no_retry_on_a_path_that_loses_nothing() {
    assert_eq!(retries_with_a_slow_peer(Pair::of(QpType::Rc)), [0; 12]);
}

#[test]
fn a_long_round_trip_is_learned_and_then_causes_no_retry() {
    let mut pair = Pair::of(QpType::Rc);
    lose_one_request(&mut pair);
    let before = pair.a.counted(Counter::Retries);
    let retries = retries_with_a_slow_peer(pair);
    assert!(retries[0] > before && retries[4] == retries[11], "{retries:?}");
}

/// The count of retries after each of twelve requests.
fn retries_with_a_slow_peer(mut pair: Pair) -> Vec<u64> {
    let write = Opcode::Write { to: pair.b.remote(0), immediate: None };
    let mut retries = Vec::new();
    for id in 0..12 {
        pair.a.post(id, write, &[]);
        // The responder is kept from running for 30 ms.
        for _ in 0..30 {
            pair.a.step();
            pair.wire.advance(pair.wire.now() + Duration::from_millis(1));
        }
        pair.settle();
        retries.push(pair.a.counted(Counter::Retries));
    }
    retries
}

#[test]
fn timeout_zero_waits_for_ever() {
    let mut options = Options::of(QpType::Rc);
    options.attributes.timeout = 0;
    let mut pair = Pair::new(options);
    pair.b.set_port(PortState::DOWN);
    pair.a.post(1, SEND, &[]);
    pair.settle();
    assert_eq!((pair.a.outcomes(), pair.a.state()), (vec![], State::Rts));
}

#[test]
fn rnr_retries_are_counted_and_spaced_by_the_responders_timer() {
    let mut options = Options::of(QpType::Rc);
    options.attributes.rnr_retry = 2;
    options.attributes.min_rnr_timer = 28;
    let mut pair = Pair::new(options);
    pair.a.post(1, SEND, &[]);
    pair.run_for(Duration::from_millis(2 * 163));
    assert_eq!(pair.a.outcomes(), []);
    pair.run_for(Duration::from_millis(165));
    assert_eq!(pair.a.outcomes(), [(1, Status::RnrRetryExceeded)]);
    assert_eq!((pair.b.counted(Counter::RnrNaksSent), pair.b.state()), (3, State::Rts));
}

#[test]
fn rnr_retry_seven_outlasts_every_timeout() {
    let mut options = Options::of(QpType::Rc);
    options.attributes.min_rnr_timer = 20;
    let mut pair = Pair::new(options);
    pair.a.post(1, SEND, &[]);
    pair.run_for(40 * TIMEOUT);
    pair.b.post_recv(2, &[]);
    pair.settle();
    assert_eq!(
        [pair.a.outcomes(), pair.b.outcomes()],
        [[(1, Status::Success)], [(2, Status::Success)]]
    );
}

#[test]
fn differing_path_mtus_are_an_invalid_request() {
    let mut pair = Pair::of(QpType::Rc);
    pair.b.options.attributes.mtu = Mtu::MAX;
    pair.b.bring_to(State::Rts);
    pair.a.post(1, Opcode::Write { to: pair.b.remote(0), immediate: None }, &[pair.a.sge(0, 1000)]);
    pair.settle();
    assert_eq!(pair.a.outcomes(), [(1, Status::RemoteInvalidRequest)]);
    assert_eq!(pair.b.events(), [Event::QpRequestError]);
}

#[test]
fn more_reads_than_the_responder_takes_are_an_invalid_request() {
    let mut pair = Pair::of(QpType::Rc);
    pair.b.options.attributes.max_dest_rd_atomic = 1;
    pair.b.bring_to(State::Rts);
    for id in 1..=2 {
        pair.a.post(id, Opcode::Read(pair.b.remote(0)), &[pair.a.sge(0, 8)]);
    }
    pair.settle();
    assert_eq!(pair.a.outcomes(), [(1, Status::Success), (2, Status::RemoteInvalidRequest)]);
}

#[test]
fn a_packet_from_another_address_changes_nothing() {
    let mut pair = Pair::of(QpType::Rc);
    pair.b.options.attributes.path.dgid.0[15] = 77;
    pair.b.bring_to(State::Rts);
    pair.b.post_recv(2, &[]);
    pair.a.post(1, SEND, &[]);
    pair.settle();
    assert_eq!((pair.a.outcomes(), pair.b.outcomes()), (vec![(1, Status::RetryExceeded)], vec![]));
    assert_eq!(pair.b.counted(Counter::DroppedWrongAddress), pair.a.counted(Counter::TxPackets));
}

#[test]
fn an_ack_waits_one_call_for_an_answer_and_ever_more_seldom_for_a_stream() {
    let mut pair = Pair::of(QpType::Rc);
    pair.b.station.takes_receipts = true;
    // Whether B answers each message, and for how many of B's calls the message's ACK waits.
    for (answers, calls) in [(true, 1), (true, 1), (false, 1), (false, 6), (false, 0), (false, 6)] {
        pair.b.post_recv(0, &[]);
        pair.a.post_recv(0, &[]);
        pair.a.post(1, SEND, &[]);
        pair.a.step();
        pair.wire.advance(pair.wire.now() + Wire::LATENCY);
        let before = pair.b.counted(Counter::TxPackets);
        for _ in 0..calls {
            pair.b.step_as(Caller::Answering);
            assert_eq!(pair.b.counted(Counter::TxPackets), before);
        }
        if answers {
            pair.b.post(2, SEND, &[]);
        }
        pair.b.step_as(Caller::Answering);
        assert_eq!(pair.b.counted(Counter::TxPackets) - before, 1 + u64::from(answers));
        pair.settle();
        assert!(pair.a.outcomes().contains(&(1, Status::Success)));
    }
    assert_eq!(pair.a.counted(Counter::Retries), 0);
}

#[test]
fn without_a_receipt_a_message_shows_only_once_its_ack_has_left() {
    let mut pair = Pair::of(QpType::Rc);
    pair.b.post_recv(7, &[]);
    pair.a.post(1, SEND, &[]);
    pair.a.step();
    pair.wire.advance(Wire::LATENCY);
    pair.wire.set_impairments(Impairments { congestion: 1.0, ..Impairments::default() });
    pair.b.step_as(Caller::Answering);
    assert_eq!((pair.b.outcomes(), pair.b.counted(Counter::TxPackets)), (vec![], 0));
    pair.wire.set_impairments(Impairments::default());
    pair.b.step_as(Caller::Answering);
    let shown = vec![(7, Status::Success)];
    assert_eq!((pair.b.outcomes(), pair.b.counted(Counter::TxPackets)), (shown, 1));
}
