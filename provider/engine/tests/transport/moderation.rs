//! CQs that hold back their notifications.

use std::time::Duration;

use uhca_drivers::sim::Wire;
use uhca_engine::qp::{Mask, State};
use uhca_engine::{Event, Notify};
use uhca_wire::QpType;

use crate::pair::{Pair, SEND};

const PERIOD: u16 = 1000;

fn moderated(count: u16) -> Pair {
    let pair = Pair::of(QpType::Rc);
    pair.b.cq.moderate(count, PERIOD).unwrap();
    pair.b.cq.request(Notify::Any);
    pair
}

fn deliver(pair: &mut Pair) -> Vec<Event> {
    pair.b.post_recv(1, &[]);
    pair.a.post(2, SEND, &[]);
    pair.run_for(Wire::LATENCY * 3);
    pair.b.events()
}

#[test]
fn the_notification_comes_with_the_count_and_not_again_after_the_period() {
    let mut pair = moderated(3);
    let events = [(); 3].map(|()| deliver(&mut pair));
    assert_eq!(events, [vec![], vec![], vec![Event::Completion]]);
    pair.b.cq.request(Notify::Any);
    pair.settle();
    assert_eq!(pair.b.events(), []);
}

#[test]
fn too_few_completions_are_notified_after_the_period_unless_the_cq_goes() {
    for count in [0, 3] {
        let mut pair = moderated(count);
        assert_eq!((deliver(&mut pair), pair.b.cq.len()), (vec![], 1));
        let due = Wire::LATENCY + Duration::from_micros(PERIOD.into());
        assert_eq!(pair.b.engine.deadline(), Some(due));
        pair.settle();
        assert_eq!(pair.b.events(), [Event::Completion]);
        pair.b.cq.request(Notify::Any);
        deliver(&mut pair);
        pair.b.cq.cancel_request();
        pair.settle();
        assert_eq!(pair.b.events(), []);
    }
}

#[test]
fn an_error_is_notified_at_once() {
    let mut pair = moderated(3);
    pair.b.post_recv(1, &[]);
    pair.b.modify(State::Error, Mask::empty()).unwrap();
    assert_eq!(pair.b.events(), [Event::Completion]);
    assert!(pair.b.cq.moderate(1, 4096).is_err());
}
