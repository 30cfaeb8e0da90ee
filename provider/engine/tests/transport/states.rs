//! The queue pair's states, and the events of all objects.

use uhca_engine::qp::{Mask, State};
use uhca_engine::{Error, Event, Notify, Opcode, SendRequest, Status};
use uhca_wire::QpType;

use crate::pair::{Options, Pair, QP, SEND, request};

#[test]
fn a_wrong_transition_or_mask_changes_nothing() {
    let node = &mut Pair::of(QpType::Rc).a;
    node.bring_to(State::Reset);
    let init = Mask::ACCESS | Mask::PKEY_INDEX | Mask::PORT;
    let wrong = [
        (State::Rtr, init),
        (State::Error, Mask::empty()),
        (State::Init, Mask::PORT),
        (State::Init, init | Mask::QKEY),
    ];
    for (state, mask) in wrong {
        assert!(matches!(node.modify(state, mask), Err(Error::Invalid(_))), "{state:?} {mask:?}");
        assert_eq!(node.state(), State::Reset);
    }
    node.bring_to(State::Rtr);
    assert!(matches!(node.try_post(1, SEND, &[]), Err(Error::Invalid(_))));
}

#[test]
fn a_full_send_queue_refuses_until_a_request_completes() {
    let mut pair = Pair::of(QpType::Rc);
    let write = Opcode::Write { to: pair.b.remote(0), immediate: None };
    for id in 0..100 {
        pair.a.post(id, write, &[]);
    }
    assert!(matches!(pair.a.try_post(100, write, &[]), Err(Error::Full(_))));
    pair.settle();
    assert_eq!(pair.a.try_post(100, write, &[]), Ok(()));
}

#[test]
fn the_error_state_flushes_even_unsignalled_and_later_requests_and_reset_starts_afresh() {
    let mut pair = Pair::of(QpType::Rc);
    pair.a.engine.post_send(QP, SendRequest { signalled: false, ..request(1, SEND, &[]) }).unwrap();
    pair.a.post_recv(2, &[]);
    pair.a.modify(State::Error, Mask::empty()).unwrap();
    pair.a.post(3, SEND, &[]);
    pair.a.post_recv(4, &[]);
    assert_eq!(pair.a.outcomes(), [1, 2, 3, 4].map(|id| (id, Status::Flushed)));
    pair.a.post(5, SEND, &[]);
    pair.a.bring_to(State::Rts);
    pair.b.post_recv(7, &[]);
    pair.a.post(6, SEND, &[]);
    pair.settle();
    assert_eq!(pair.a.outcomes(), [(6, Status::Success)]);
}

#[test]
fn sqd_finishes_what_has_started_and_holds_the_rest() {
    let mut pair = Pair::of(QpType::Rc);
    let write = Opcode::Write { to: pair.b.remote(0), immediate: None };
    pair.a.post(1, write, &[pair.a.sge(0, 100_000)]);
    pair.a.post(2, write, &[]);
    pair.a.step();
    pair.a.modify(State::Sqd, Mask::SQD_NOTIFY).unwrap();
    assert!(pair.a.engine.qp(QP).unwrap().is_draining() && pair.a.events().is_empty());
    pair.settle();
    assert_eq!(
        (pair.a.outcomes(), pair.a.events()),
        (vec![(1, Status::Success)], vec![Event::SendQueueDrained])
    );
    pair.a.modify(State::Rts, Mask::empty()).unwrap();
    pair.settle();
    assert_eq!(pair.a.outcomes(), [(2, Status::Success)]);
}

#[test]
fn the_first_packet_in_rtr_establishes_communication() {
    let mut pair = Pair::of(QpType::Rc);
    pair.b.bring_to(State::Rtr);
    for id in 0..2 {
        pair.b.post_recv(id, &[]);
        pair.a.post(id, SEND, &[]);
    }
    pair.settle();
    assert_eq!(
        (pair.b.outcomes().len(), pair.b.events()),
        (2, vec![Event::CommunicationEstablished])
    );
}

#[test]
fn an_srq_reports_its_limit_once_and_keeps_its_requests_from_a_failed_qp() {
    let mut pair = Pair::new(Options { srq: true, ..Options::of(QpType::Rc) });
    let srq = pair.b.srq.clone().unwrap();
    for id in 0..4 {
        pair.b.post_recv(id, &[]);
    }
    srq.modify(None, Some(3)).unwrap();
    for expected in [vec![], vec![Event::SrqLimitReached], vec![]] {
        pair.a.post(0, SEND, &[]);
        pair.settle();
        assert_eq!(pair.b.events(), expected);
    }
    pair.b.modify(State::Error, Mask::empty()).unwrap();
    assert_eq!((pair.b.outcomes().len(), pair.b.events()), (3, vec![Event::LastWqeReached]));
}

#[test]
fn an_overrun_fails_the_cq_and_the_qp() {
    let mut pair = Pair::new(Options { cq_entries: 3, ..Options::of(QpType::Rc) });
    let write = Opcode::Write { to: pair.b.remote(0), immediate: None };
    for id in 0..5 {
        pair.a.post(id, write, &[]);
    }
    pair.settle();
    assert_eq!(pair.a.events(), [Event::CqError, Event::QpFatal]);
    assert_eq!((pair.a.outcomes().len(), pair.a.state()), (3, State::Error));
}

#[test]
fn solicited_notification_comes_once_and_only_when_solicited() {
    let mut pair = Pair::of(QpType::Rc);
    pair.b.cq.request(Notify::Solicited);
    for (solicited, expected) in [(false, vec![]), (true, vec![Event::Completion]), (true, vec![])]
    {
        pair.b.post_recv(0, &[]);
        pair.a.engine.post_send(QP, SendRequest { solicited, ..request(0, SEND, &[]) }).unwrap();
        pair.settle();
        assert_eq!(pair.b.events(), expected);
    }
}
