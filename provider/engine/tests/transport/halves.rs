//! Queue pairs that have only a requester or only a responder.

use uhca_engine::qp::{Mask, State};
use uhca_engine::{Error, Event, Opcode, RecvRequest, Status};
use uhca_pages::counters::Counter;
use uhca_wire::QpType;

use crate::pair::{MEMORY, Options, Pair, QP, SEND};

/// `a` only sends, and `b` only receives.
fn one_way(qp_type: QpType) -> Pair {
    let options = Options::of(qp_type);
    Pair::unlike([Options { receives: false, ..options }, Options { sends: false, ..options }])
}

#[test]
fn a_send_only_qp_reaches_a_receive_only_qp() {
    for (qp_type, offset) in [(QpType::Rc, 0), (QpType::Uc, 0), (QpType::Ud, 40)] {
        let mut pair = one_way(qp_type);
        pair.a.write(0, b"payload");
        pair.b.post_recv(1, &[pair.b.sge(0, 47)]);
        pair.a.post(2, pair.a.send_action(), &[pair.a.sge(0, 7)]);
        pair.settle();
        assert_eq!(pair.a.outcomes(), [(2, Status::Success)]);
        assert_eq!(pair.b.outcomes(), [(1, Status::Success)]);
        assert_eq!(pair.b.read(offset, 7), b"payload");
    }
}

#[test]
fn a_send_only_qp_reads_from_a_receive_only_qp() {
    let mut pair = one_way(QpType::Rc);
    pair.b.write(0, &[7; 5000]);
    pair.a.post(1, Opcode::Read(pair.b.remote(0)), &[pair.a.sge(0, 5000)]);
    pair.settle();
    assert_eq!(pair.a.outcomes(), [(1, Status::Success)]);
    assert_eq!(pair.a.read(0, 5000), [7; 5000]);
}

#[test]
fn a_missing_half_takes_no_work_and_has_no_capacity() {
    let Pair { mut a, mut b, .. } = one_way(QpType::Rc);
    let receive = RecvRequest { id: 1, sges: [a.sge(0, 1)][..].into() };
    assert!(matches!(a.engine.post_recv(QP, receive), Err(Error::Invalid(_))));
    assert!(matches!(b.try_post(1, SEND, &[]), Err(Error::Invalid(_))));
    assert!(matches!(b.engine.reserve_sends(QP, 1), Err(Error::Invalid(_))));
    assert_eq!(a.engine.qp(QP).unwrap().init().capacity.recv_wr, 0);
    assert_eq!(b.engine.qp(QP).unwrap().init().capacity.send_wr, 0);
}

#[test]
fn a_qp_without_a_responder_drops_requests() {
    let mut pair = Pair::new(Options { receives: false, ..Options::of(QpType::Rc) });
    pair.a.post(1, SEND, &[]);
    pair.settle();
    assert_eq!(pair.a.outcomes(), [(1, Status::RetryExceeded)]);
    assert!(pair.b.counted(Counter::DroppedUnknownQp) > 0);
    assert_eq!(pair.b.state(), State::Rts);
}

#[test]
fn a_lone_half_fails_is_flushed_and_starts_afresh() {
    let mut pair = one_way(QpType::Rc);
    for id in [1, 2] {
        pair.b.post_recv(id, &[pair.b.sge(0, 1)]);
        pair.a.post(id, SEND, &[pair.a.sge(0, 2)]);
    }
    pair.settle();
    assert_eq!(pair.a.outcomes(), [(1, Status::RemoteInvalidRequest), (2, Status::Flushed)]);
    assert_eq!(pair.b.outcomes(), [(1, Status::LocalLength), (2, Status::Flushed)]);

    pair.a.bring_to(State::Rts);
    pair.b.bring_to(State::Rts);
    pair.b.post_recv(3, &[]);
    pair.a.post(3, SEND, &[]);
    pair.settle();
    assert_eq!(pair.a.outcomes(), [(3, Status::Success)]);
}

#[test]
fn a_qp_without_a_requester_is_drained_at_once() {
    let mut node = one_way(QpType::Rc).b;
    node.modify(State::Sqd, Mask::SQD_NOTIFY).unwrap();
    assert_eq!(node.events(), [Event::SendQueueDrained]);
}

#[test]
fn no_response_leaves_after_the_requester_has_failed() {
    let mut pair = Pair::of(QpType::Rc);
    pair.a.post(1, Opcode::Read(pair.b.remote(0)), &[pair.a.sge(0, 8000)]);
    pair.a.step();
    pair.wire.advance(pair.wire.next_arrival().unwrap());
    // The responder has the first turn, and sends one of the response's bursts.
    pair.b.post(2, SEND, &[pair.b.sge(MEMORY, 1)]);
    pair.b.step();
    assert_eq!(pair.b.outcomes(), [(2, Status::LocalProtection)]);
    assert_eq!(pair.b.counted(Counter::TxPackets), 4);
}
